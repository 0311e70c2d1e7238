"""Grammar rules that decide whether a word starts a new command.

`clause` is the words of the current command. `rest` is the candidate verb and the next two words, with `END`
in place of those after punctuation. `connectives` is the conjunctions and adverbs between them, and is empty
at a bare comma. A lead-in is a modifier that precedes its command, such as "when you reach the sink".
"""

from collections.abc import Iterable

from a2lctc.phrase_splitter import lexicon
from a2lctc.phrase_splitter.words import (
    COMMANDS,
    END,
    MIN_RUN_ON_PROBABILITY,
    VERBS,
    Word,
    Words,
    make_word_set,
)

ARTICLES = make_word_set("a an the your")
_DEFINITE_OBJECTS = make_word_set("it the them your")
_MEASURES = make_word_set("bit day evening few hour little month morning night over round time week year")
_CLOSED_CLASS_COMMANDS = {
    "back": make_word_set("away up"),
    "be": make_word_set("careful gentle patient ready sure"),
    "have": make_word_set("her him someone them"),
}
"""Closed-class words that are commands when one of the listed words follows."""
_INFINITIVE_VERBS = make_word_set("ask care careful how instruct remember sure teach tell try use using")
_MODALS = make_word_set("can may must not should will")
_INTRANSITIVE_VERBS = make_word_set(
    "blend boil chill coat combine cook cool dissolve drain dry mix rest set simmer taste"
)
_CAUSATIVE_VERBS = make_word_set("allow ensure feel have let sure watch")
_STATE_CHANGE_VERBS = make_word_set(
    """become begin bend boil break brown bubble burn clear close come cool crack curl darken die dissolve
    drip drop dry fade fall feel flash form glow go grow harden lock look melt move open reduce release rest
    rise settle shrink soften split start stay stick stop swell thicken turn warm wilt"""
)
"""Verbs that describe a change of state without an agent."""


_LEAD_INS = make_word_set(
    """after as at before carrying facing from holding if in on once to unless upon using when whenever while
    with"""
)
_DIRECTIONS = make_word_set("left right forward straight")

_PLACEMENT_VERBS = make_word_set("lay leave move place put set")
_BARE_INFINITIVE_VERBS = make_word_set("have help let letting make see watch")
_DURATIONS = make_word_set("a about an another approximately around at roughly")
_UNTIL = make_word_set("til till until")
_FINAL_WORDS = make_word_set("in inside it on outside them")
_RUN_ON_FOLLOWERS = make_word_set("across four in inside into on past three through to toward towards two")


_CONDITIONS = make_word_set("after if once when")
_LEAD_INS_AFTER_AND = make_word_set("at before holding keeping using while with")
_DEGREE_ADVERBS = make_word_set("even only still very")
_TIME_NOUNS = make_word_set("day days hour hours later minute minutes morning seconds time week weeks")


def starts_command(clause: Words, connectives: Words, rest: Words) -> bool | None:
    """Return whether `rest` starts a new command, or None if the rules cannot decide."""
    word, following = rest[0], rest[1]
    last = connectives[-1].text if connectives else ""
    if last == "then" and rest[word.text == "a"].text in _DIRECTIONS:
        return True  # "Turn left, then right" omits its second verb.
    if word.role != "content":
        return following.text in _CLOSED_CLASS_COMMANDS.get(word.text, ())
    if word.text == "face" or (word.text == "stand" and following.role != "object"):
        # "Walk over and face the desk" describes the final pose, and "face up" an object's orientation.
        is_orientation = word.text == "face" and following.text in ("up", "down") and rest[2].text != "to"
        return last != "and" and not (is_orientation and not connectives)
    if word.usage and following.text == "side" and rest[2].text in ("down", "facing", "out", "up"):
        return False  # "Cut side down"
    if _is_non_verbal_use(word, following) or (last == "not" and "do" not in _collect_texts(connectives)):
        return False
    if following.role == "object" and not _is_measure(following, rest[2]):
        # Only a verb takes an object, so this also detects verbs that the lexicon lacks.
        return bool(word.usage) or not word.text.endswith(("ing", "est"))
    if word.usage == "command" and clause[-1].text not in ARTICLES:
        return True
    if is_compound_verb(rest):
        return True
    if not word.usage:
        return False
    if any(other_word.text == "then" or other_word.role == "negation" for other_word in connectives):
        return True
    if word.usage == "unknown":  # Most unknown words are nouns.
        return is_manner(rest[1:])
    return False if following.text in ("are", "is") else None


def _collect_texts(words: Words) -> set[str]:
    return {word.text for word in words}


def _is_measure(first: Word, second: Word) -> bool:
    """Return whether the words are a measure such as "every month", which can also follow a noun."""
    return first.text in ("a", "all", "each", "every") and second.text in _MEASURES


def _is_non_verbal_use(word: Word, following: Word) -> bool:
    if word.text == "close":
        return following.text in ("by", "to")
    return following.text == "of" and word.text != "dispose"


def is_compound_verb(rest: Words) -> bool:
    """Return whether `rest` starts with a compound verb, as in "road test the car"."""
    return (
        rest[2].text in _DEFINITE_OBJECTS
        and rest[1].usage in VERBS
        and rest[0].role == "content"
        and rest[0].usage != "command"
        and not rest[0].text.endswith(("ing", "s", "ed"))
    )


def is_inner_conjunction(clause: Words, rest: Words) -> bool:
    """Return whether an "and" is inside a command, as in "use a fork to lift and turn the fish"."""
    end = len(clause) - 1 - (clause[-1].role == "particle")
    if end < 1 or clause[-1].text in _DIRECTIONS or rest[1].text in _DIRECTIONS:
        return False
    last, before = clause[end], clause[end - 1]
    if last.usage not in COMMANDS and last.text not in _STATE_CHANGE_VERBS:
        return False
    if before.text in _MODALS:
        return end > 2
    if before.text == "to":
        # But "stir to combine and add the rice" is two commands.
        return (
            last.usage in COMMANDS
            and last.text not in _INTRANSITIVE_VERBS
            and (
                not _INFINITIVE_VERBS.isdisjoint(_collect_texts(clause))
                or (end > 2 and last is clause[-1] and rest[1].text == "the" and last.usage == "command")
            )
        )
    if (
        rest[0].text not in _STATE_CHANGE_VERBS
        or rest[1].text in ("it", "off", "the", "them")
        or before.text in ARTICLES
    ):
        return False
    # "Until the onions soften and turn golden", or "let the sauce bubble and reduce"
    has_subject = before.text.endswith("s") or before.text == "they"
    return end > 1 and (
        not _CAUSATIVE_VERBS.isdisjoint(_collect_texts(clause[:2]))
        or (has_subject and any(other_word.role == "opener" for other_word in clause))
    )


def is_manner(words: Words) -> bool:
    """Return whether `words` start an adverbial of manner or duration, which modifies a verb."""
    first, second = words[0], words[1]
    is_duration = first.text == "for" and (second.role == "number" or second.text in _DURATIONS)
    return is_duration or first.text in _UNTIL | {"with"} or (first.role == "adverb" and second.text != "to")


def starts_run_on_command(clause: Words, rest: Words) -> bool:
    """Return whether `rest` starts a command with no separator, as in "turn left walk to the sink"."""
    word, following = rest[0], rest[1]
    if following.role not in ("object", "particle") and following.text not in _RUN_ON_FOLLOWERS:
        return False
    min_probability = MIN_RUN_ON_PROBABILITY
    if following.role != "object" and clause[-1].role == "content":
        # The two words may form a compound noun, as in "the nail polish on the shelf".
        is_locative = following.text in ("in", "inside", "on") or rest[2].text == "of"
        is_compound = lexicon.get_frequency(f"{clause[-1].text} {word.text}") > 0
        if is_compound or (is_locative and word.text not in _PLACEMENT_VERBS | {"turn"}):
            return False
        min_probability = 0.7
    return (
        word.verb_probability >= min_probability
        and (word.text, following.text) != ("close", "to")
        and _can_end_clause(clause)
        and not _is_subordinate(clause)
    )


def _can_end_clause(clause: Words) -> bool:
    end = len(clause)
    while end > 1 and clause[end - 1].role == "adverb":
        end -= 1
    last, before = clause[end - 1], clause[end - 2] if end > 1 else END
    if last.role == "content":  # Neither "go get the mug" nor "the yellow handle on the pan".
        return before is not END and not (
            last.is_adjective and last.verb_probability < 0 and before.role == "object"
        )
    if last.text in ("that", "this"):
        return before.text in ("after", "before")
    if last.text in ("left", "right"):  # "A sharp left turn"
        return not any(recent_word.text in ("a", "an", "another") for recent_word in clause[-3:])
    return last.role == "particle" or last.text in _FINAL_WORDS


def _is_subordinate(clause: Words) -> bool:
    """Return whether the next verb is in a subordinate clause, as after "let the dough"."""
    for index in range(len(clause) - 1, -1, -1):
        word, following = clause[index], clause[index + 1] if index + 1 < len(clause) else END
        if word.text in _BARE_INFINITIVE_VERBS:
            return following.text not in ("a", "another", "your") and len(clause) - index <= 4
        if word.role == "opener":
            return following.text in ("the", "your") and clause[-1].text.endswith("s")
    return False


def is_lead_in(clause: Words, next_word: Word) -> bool:
    """Return whether `clause`, at the start of a phrase, still lacks its command at `next_word`."""
    if clause[0].usage:
        return False
    for first in clause:
        if first.text in _LEAD_INS:
            return True
        if first.role not in ("adverb", "conjunction") and first.text not in _DEGREE_ADVERBS:
            break
    else:
        return True
    if first.usage or next_word.role == "conjunction":
        return False
    if first.text.endswith("ing"):
        # "Turning left" is a participle used as a command.
        return not any(word.text in _DIRECTIONS or word.text == "around" for word in clause)
    if first.role in ("object", "number"):
        return any(word.text in _TIME_NOUNS for word in clause)
    return first.role in ("preposition", "opener") or first.text == "over"


def is_lead_in_continued(clause: Words, gaps: Iterable[str]) -> bool:
    """Return whether a lead-in continues after "and", as in "slowly and carefully".

    `gaps` are the separators that follow.
    """
    if clause[-1].role == "adverb" and all(word.role == "adverb" for word in clause):
        return True
    return (
        (clause[0].text in _CONDITIONS or clause[0].text in ("before", "to"))
        and sum(word.usage in COMMANDS for word in clause) <= 1
        and any("," in gap for gap in gaps)
    )


def starts_lead_in(connectives: Words, first: Word) -> bool:
    """Return whether a lead-in starts mid-sentence, as in ", when you arrive" or "then at the door"."""
    texts = {word.text for word in connectives}
    if first.text in _CONDITIONS or "once" in texts:
        return True
    if "then" in texts:
        return first.text in _LEAD_INS and first.text != "to"
    return "and" in texts and first.text in _LEAD_INS_AFTER_AND

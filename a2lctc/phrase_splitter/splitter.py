"""The splitter's scan over a text. Rules decide clear boundaries, and a classifier the ambiguous ones.

`parts` holds the gaps and words alternately, so `parts[2 * i]` is the gap before `words[i]`. `words` ends
with `_PADDING`.
"""

from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from a2lctc.phrase_splitter.classifier import CandidateBoundary, extract_features, predict_command_start
from a2lctc.phrase_splitter.grammar import (
    is_compound_verb,
    is_inner_conjunction,
    is_lead_in,
    is_lead_in_continued,
    starts_command,
    starts_lead_in,
    starts_run_on_command,
)
from a2lctc.phrase_splitter.punctuation import (
    CLOSING_MARK,
    count_closing_marks,
    is_clause_end,
    is_other_script,
    is_sentence_end,
    mask_list_numbers,
    split_words,
)
from a2lctc.phrase_splitter.words import END, MIN_RUN_ON_PROBABILITY, VERBS, Word, lookup_word

BoundaryClassifier = Callable[[Iterable[str], int], bool]
"""Maps a candidate's features and word index to whether a command starts there."""

_DASHES = frozenset([" - ", " -- ", "--"])
_LIST_ITEM_ROLES = frozenset(["content", "number", "object"])
_LOOKAHEAD_LENGTH = 3
_PADDING = [END] * _LOOKAHEAD_LENGTH
_MAX_CLAUSE_LENGTH = 24
"""The maximum clause length that a rule sees, which keeps the time linear in unpunctuated text."""

_SEPARATOR_MARKS = frozenset(",&\n\r:\u2013\u2014\uff0c\u2028\u2029")
_PAUSE_MARKS = frozenset(",.;:!?\n")
_CONNECTIVES = frozenset(["and", "then", "next", "finally", "now", "lastly", "afterwards"])
_ENGLISH_MARKERS = frozenset(["and", "from", "into", "it", "the", "then", "with", "your"])


class _PhraseState(Struct, gc=False):
    """The state of the current phrase. Integers are word indices."""

    phrase_start: int
    verb: int
    """The start of its command, which is after `phrase_start` if there is a lead-in."""
    in_series: bool = False
    in_list: bool = False
    lead_in: int = 0
    """The possible start of the next command's lead-in, or 0."""


def find_phrase_ranges(
    text: str, classifier: BoundaryClassifier = lambda features, _: predict_command_start(features)
) -> list[tuple[int, int]]:
    """Return the character range of each phrase. Training passes a `classifier` that reads the labels."""
    parts = split_words(mask_list_numbers(text))
    words = [*map(lookup_word, parts[1::2]), *_PADDING]
    ranges = _build_character_ranges(_find_boundaries(words, parts, classifier), words, parts)
    if CLOSING_MARK.search(text):
        return [(start, end + count_closing_marks(text, start, end)) for start, end in ranges]
    return ranges


def _find_boundaries(words: list[Word], parts: list[str], classifier: BoundaryClassifier) -> Iterator[int]:
    """Yield the index of each word that starts a phrase."""
    phrase = _PhraseState(0, 0)
    for index, is_end in _iterate_candidates(words, parts):
        if is_end:
            phrase = _PhraseState(index, index)
            yield index
        if index <= phrase.verb:
            continue
        word, gap = words[index], parts[2 * index]
        clause = words[max(phrase.verb, index - _MAX_CLAUSE_LENGTH) : index]
        is_in_lead_in = phrase.verb == phrase.phrase_start and is_lead_in(
            words[phrase.verb : min(index, phrase.verb + _MAX_CLAUSE_LENGTH)], word
        )
        if word.role == "conjunction" or not _SEPARATOR_MARKS.isdisjoint(gap) or gap in _DASHES:
            verb = _find_verb_after_separator(words, parts, index, clause, phrase, is_in_lead_in, classifier)
        else:
            is_verb = word.verb_probability >= MIN_RUN_ON_PROBABILITY
            verb = (
                index if is_verb and starts_run_on_command(clause, _get_lookahead(words, parts, index)) else 0
            )
        if not verb:
            continue
        is_and = _is_and(word, gap)
        if is_in_lead_in and not is_and:
            phrase = _PhraseState(phrase.phrase_start, verb)
            continue
        # In "skim it, if need be, then strain it" the condition belongs to the command before it.
        has_lead_in = (
            phrase.lead_in
            and not is_and
            and (word.role != "conjunction" or words[phrase.lead_in].role == "conjunction")
        )
        phrase_start = phrase.lead_in if has_lead_in else index
        phrase = _PhraseState(phrase_start, verb, in_series=verb == phrase_start and "," in gap)
        yield phrase_start


def _find_verb_after_separator(
    words: list[Word],
    parts: list[str],
    index: int,
    clause: list[Word],
    phrase: _PhraseState,
    is_in_lead_in: bool,
    classifier: BoundaryClassifier,
) -> int:
    """Return the index of the next command's verb, or 0 after recording a lead-in or list in `phrase`.

    `is_in_lead_in` is whether the phrase so far is only a lead-in.
    """
    word, gap = words[index], parts[2 * index]
    verb_index = _skip_connectives(words, index)
    connectives, rest = words[index:verb_index], _get_lookahead(words, parts, verb_index)
    is_and = _is_and(word, gap)
    is_command = starts_command(clause, connectives, rest)
    if is_command is not False and is_and and "," not in gap and words[index + 1].text != "then":
        if is_inner_conjunction(clause, rest):
            return 0
        if is_in_lead_in and is_lead_in_continued(
            clause, parts[2 * index : 2 * (index + _MAX_CLAUSE_LENGTH) : 2]
        ):
            return 0
    if is_command is None and not is_and and (phrase.lead_in or is_in_lead_in):
        is_command = rest[0].usage in VERBS
    elif is_command is None:
        candidate = CandidateBoundary("and" if is_and else "comma", phrase.in_list, phrase.in_series)
        is_command = classifier(extract_features(clause, candidate, rest), verb_index)
    if is_command:
        return verb_index + is_compound_verb(rest)
    if not phrase.lead_in and starts_lead_in(connectives, rest[0]):
        phrase.lead_in = index
    phrase.in_list |= "," in gap and clause[-1].role == "content" and word.role in _LIST_ITEM_ROLES
    return 0


def _is_and(word: Word, gap: str) -> bool:
    return word.text in ("and", "but") or "&" in gap


def _build_character_ranges(
    boundaries: Iterable[int], words: list[Word], parts: list[str]
) -> list[tuple[int, int]]:
    """Convert `boundaries`, which are word indices, to character ranges that exclude connectives."""
    ranges = []
    first = consumed = end = 0  # The first `consumed` parts hold `end` characters.
    for boundary in (*boundaries, len(parts) // 2):
        last = boundary
        first += first > 0 and words[first].text == "but"
        while first < last and words[first].text in _CONNECTIVES and not _is_next_to(words, first):
            first += 1
        while first < last and words[last - 1].role == "conjunction":
            last -= 1
        if first < last:
            start = end + len("".join(parts[consumed : 2 * first + 1]))
            end, consumed = start + len("".join(parts[2 * first + 1 : 2 * last])), 2 * last
            ranges.append((start, end))
        first = boundary
    return ranges


def _is_next_to(words: list[Word], index: int) -> bool:
    return words[index].text == "next" and words[index + 1].text == "to"


def _iterate_candidates(words: list[Word], parts: list[str]) -> Iterator[tuple[int, bool]]:
    """Yield the index of each word that may start a phrase, and whether punctuation alone decides it."""
    is_english = None
    for index in range(1, len(parts) // 2):
        word, gap = words[index], parts[2 * index]
        if gap == " " and not word.may_start_phrase:
            continue
        is_end = False
        if gap != " " or not word.text.isascii():
            before, after = parts[2 * index - 1], parts[2 * index + 1]
            is_end = gap != ", " and is_sentence_end(before, gap, after, word)
            if not is_end and not is_english and (gap == ", " or is_clause_end(before, gap, after)):
                is_english = _is_english(words, parts) if is_english is None else is_english
                is_end = not is_english
        yield index, is_end


def _get_lookahead(words: list[Word], parts: list[str], index: int) -> list[Word]:
    """Return the word at `index` and the next two, with `END` in place of those after punctuation."""
    for count, gap in enumerate(parts[2 * index + 2 : 2 * index + 2 * _LOOKAHEAD_LENGTH : 2], start=1):
        if gap != " " and not _PAUSE_MARKS.isdisjoint(gap):
            return [*words[index : index + count], END, END]
    return words[index : index + _LOOKAHEAD_LENGTH]


def _skip_connectives(words: list[Word], start: int) -> int:
    """Return the index of the first word from `start` that is not a conjunction, adverb or negation."""
    for index in range(start, start + _MAX_CLAUSE_LENGTH):
        word = words[index]
        if not (
            word.role in ("conjunction", "adverb", "negation")
            or (word.text == "do" and words[index + 1].text == "not")
            or (word.text == "you" and words[index - 1].text == "then")
        ):
            break
    return index


def _is_english(words: list[Word], parts: list[str]) -> bool:
    if not _ENGLISH_MARKERS.isdisjoint(parts) and "".join(parts).isascii():
        return True  # Fast path for the common case.
    alphabetic_words = [word for word in words if word.role != "number" and word.text]
    texts = [word.text for word in alphabetic_words]
    if not "".join(texts).isascii() and 2 * sum(map(is_other_script, texts)) >= len(texts):
        return False
    known_count = sum(word.is_known for word in alphabetic_words)
    return not _ENGLISH_MARKERS.isdisjoint(texts) or 3 * known_count > 2 * len(texts)

"""The linear classifier for ambiguous candidate boundaries, as at "plate" in "wash the cup and plate".

A feature is a string, whose weight is in `weights.toml`. `clause` and `rest` are as in `grammar`.
"""

import tomllib
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from a2lctc.phrase_splitter import lexicon
from a2lctc.phrase_splitter.grammar import ARTICLES, is_manner
from a2lctc.phrase_splitter.words import COMMANDS, END, Word, Words, get_noun_categories, make_word_set

_VERBS_BY_CATEGORY = {
    "fetching": """bring buy carry choose collect fetch find gather get grab hand have lend locate need offer
        pack pass pick prepare provide retrieve select supply take unload unpack use wear""",
    "placing": """add apply attach connect fit give hang insert install keep lay leave load mount move place
        pour put return set slide store stow transfer""",
    "mixing": "beat blend combine compare cream join match mix separate stir swap toss whisk",
    "removing": """delete detach disable discard disconnect loosen remove replace throw tighten undo unplug
        unscrew""",
    "checking": """adjust calculate change check confirm count define describe determine enter estimate
        examine identify inspect list look measure monitor note observe read record review specify state test
        update verify watch weigh write""",
    "cleaning": """clean disinfect dry dust grease lubricate oil polish rinse sanitise sanitize scrub sharpen
        sterilise sterilize wash wipe""",
    "going": "come drive follow go head proceed run stop travel turn walk",
}
_VERB_CATEGORIES = {
    verb: category for category, verbs in _VERBS_BY_CATEGORY.items() for verb in verbs.split()
}
_LINKING_VERBS = make_word_set(
    "are be become becomes feel feels get gets is it's keep leave look looks stay till turn turns until"
)
_PHRASAL_VERBS = {
    "in": make_word_set("book clip colour color dial fill key log pencil phone plug screw sign tape type"),
    "on": make_word_set(
        "bolt brush buckle clip glue hook log nail paint power screw slip sponge strap switch tie"
    ),
}
"""Verbs after which the preposition is a particle, as in "plug in the lamp"."""
_PAIR_PREPOSITIONS = make_word_set("behind beside between near of past using with")
_DURATION_NOUNS = make_word_set("day hour hours min mins minute minutes second seconds times week")


class CandidateBoundary(NamedTuple):
    """The separator between a clause and the candidate verb."""

    separator: str
    """Either "comma" or "and"."""
    in_list: bool
    """Whether a previous comma of the clause separated two nouns."""
    in_series: bool
    """Whether the clause started at a comma, so that an "and" with the last command is expected."""


@cache
def _load_weights() -> dict[str, float]:
    return tomllib.loads(Path(__file__).with_name("weights.toml").read_text(encoding="utf-8"))


def predict_command_start(features: Iterable[str]) -> bool:
    weights = _load_weights()
    return sum(weights.get(feature, 0.0) for feature in features) > 0


def extract_features(clause: Words, candidate: CandidateBoundary, rest: Words) -> Iterator[str]:
    word, following = rest[0], _classify_next_word(rest)
    yield f"word is {word.usage}"
    yield f"{candidate.separator}, word, {following}"
    yield f"word, {following}"
    yield f"{'verb' if word.usage in COMMANDS else 'noun'}, {following}"
    if candidate.in_list:
        yield "in a list"
    if candidate.in_series:
        yield "in a series"
    yield from _extract_clause_features(clause, word, following)
    yield from _extract_lookahead_features(clause, rest, following)
    if len(clause) > 1 and word.is_adjective and clause[-1].is_adjective:
        yield from _extract_adjective_features(clause, following)


def _extract_clause_features(clause: Words, word: Word, following: str) -> Iterator[str]:
    before = clause[-1]
    if before.text in ARTICLES:
        yield "after an article"
    elif len(clause) == 1 or before.role != "content" or before.text in _DURATION_NOUNS:
        yield "after no thing"
        return
    if _is_plural(before):
        yield "after a plural"
    categories, previous_categories = get_noun_categories(word), get_noun_categories(before)
    if categories:
        yield (
            "things of one kind"
            if categories & previous_categories
            else "things of two kinds"
            if previous_categories
            else "thing"
        )
    preposition = next(
        (clause_word.text for clause_word in reversed(clause[2:]) if clause_word.role == "preposition"), ""
    )
    verb = _VERB_CATEGORIES.get(clause[0].text, "other")
    if preposition in _PAIR_PREPOSITIONS:
        yield "after a preposition of pairs"
    elif preposition:
        yield "after a goal" if verb == "going" else "after a place"
    else:
        yield f"verb of {verb}"
        if following in ("particle", "preposition") and verb in ("fetching", "mixing", "placing", "removing"):
            yield "verb awaits its place"


def _extract_lookahead_features(clause: Words, rest: Words, following: str) -> Iterator[str]:
    word, second, third = rest[:3]
    # An author who writes "peel onions" omits the next article too.
    style = (
        "with articles" if any(clause_word.role == "object" for clause_word in clause) else "without articles"
    )
    if second.role == "preposition":
        yield f"preposition, {third.role if third.role in ('object', 'number') else f'bare word {style}'}"
        if word.text in _PHRASAL_VERBS.get(second.text, ()):
            yield "phrasal verb"
    elif second.role == "content":
        yield f"{following} {style}"
        if lexicon.get_frequency(f"{word.text} {second.text}"):
            yield f"common pair {style}"
    elif second.text == "and":
        yield f"list goes on with a {'verb' if third.usage in COMMANDS else 'thing'}"
    elif second.role == "particle" and third.role == "object":
        yield "particle, object"


def _is_plural(word: Word) -> bool:
    return word.text.endswith("s") and not word.text.endswith("ss")


def _classify_next_word(rest: Words) -> str:
    word = rest[1]
    if word is END or word.role == "conjunction":
        return "nothing"
    if word.text in ("with", "until"):
        return word.text
    if is_manner(rest[1:]) or word.text in _DURATION_NOUNS:
        return "manner"
    if word.role == "content":
        if word.is_adjective and rest[2].role != "content":
            return "adjective"
        return "plural" if _is_plural(word) else "noun"
    if word.role == "opener" and word.text in ("that", "which", "who"):
        return "relative"
    return word.role


def _extract_adjective_features(clause: Words, following: str) -> Iterator[str]:
    head = next(
        (
            clause_word
            for clause_word in reversed(clause[:-1])
            if not clause_word.is_adjective and clause_word.role != "adverb"
        ),
        END,
    )
    yield "two adjectives"
    if following in ("noun", "plural", "adjective"):
        yield "two adjectives, then a noun"
    if head.text in _LINKING_VERBS or clause[0].text in _LINKING_VERBS:
        yield "two adjectives after a link"
    if head.text in ("a", "an") or head.role == "preposition":
        yield "two adjectives after an article"

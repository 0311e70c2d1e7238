"""Lexical attributes of a word: its closed class or, from the lexicon and word lists, its usage."""

import re
import tomllib
from collections import defaultdict
from collections.abc import Container, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from a2lctc.phrase_splitter import lexicon

Role = Literal[
    "conjunction",
    "negation",
    "object",
    "particle",
    "adverb",
    "preposition",
    "opener",
    "number",
    "grammar",
    "content",
]

_CLOSED_CLASSES: dict[Role, str] = {
    "conjunction": "and then but",
    "negation": "don't dont never not",
    "object": """a all an another any both each every everything her him his it its me my our some the their
        them these this those us your yourself""",
    "particle": """ahead anticlockwise apart around aside away back backward backwards clockwise
        counterclockwise down downstairs forward forwards here left off out over right sideways straight there
        together up upright upstairs downhill downstream east north south uphill upstream west""",
    "adverb": """afterward afterwards again also always first just later meanwhile next now once overnight
        please twice well daily hourly monthly nightly weekly yearly""",
    "preposition": """about above across against along alongside among at atop behind below beneath beside
        between beyond by during for from in inside into like near on onto opposite outside passed past per
        through throughout to toward towards under underneath upon using via with within without""",
    "opener": """after although as because before if so that though til till unless until whatever when
        whenever where wherever whether which whichever while whilst who""",
    "number": "one two three four five six seven eight nine ten twelve twenty thirty few half several",
    "grammar": """am are be been being can can't cannot could did does even far further had has have he how i
        i'm is it's last may might more most must no nor of only or other second shall she should still than
        that's there's they third too very was we were what will won't would you you'll you're you've""",
}
_ROLES = {word: role for role, words in _CLOSED_CLASSES.items() for word in words.split()}

MIN_RUN_ON_PROBABILITY = 0.5
"""The minimum verb probability for starting a command without a preceding comma or connective."""

# Overrides for verbs whose frequency in instructions differs from that in general text.
_PROBABILITY_OVERRIDES = {
    0.75: """chill clean close cook cool cut do drain dry empty exit head heat look open place press repeat
        return rinse set step stop warm""",
    0.55: "dice rest slice slide",
    0.3: "bowl drill handle paint pan roll screw sink stand switch watch",
}
_VERB_PROBABILITIES = {
    word: probability for probability, words in _PROBABILITY_OVERRIDES.items() for word in words.split()
}


COMMANDS = frozenset(["command", "action"])
VERBS = COMMANDS | {"either", "tool"}

_PREFIX = re.compile(r"(?:re|un|de|pre|over|under|dis)-?(?=.{3})")
_HYPHENS = str.maketrans("\u2010\u2011", "--")


class Word(Struct, gc=False):
    text: str
    """In lower case, without accents."""
    role: Role
    verb_probability: float = -1.0
    """From 0 to 1, or negative if the word is not the base form of a verb."""
    is_adjective: bool = False
    is_known: bool = True
    may_start_phrase: bool = False
    """Whether a phrase can start here after only a space. If false, the word is skipped early."""
    usage: str = ""
    """The name of its list in `usage.toml`, "unknown", or empty if it is not a verb."""

    def __post_init__(self) -> None:
        self.may_start_phrase = (
            self.role == "conjunction"
            or self.verb_probability >= MIN_RUN_ON_PROBABILITY
            or not self.text.isascii()
        )


END = Word("", "grammar")
Words = Sequence[Word]


def make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _lookup_in_lexicon(token: str) -> Word:
    text = token.lower()
    if not text.isascii():
        text = lexicon.remove_accents(text).replace("\u2019", "'")
    if text in _ROLES:
        return Word(text, _ROLES[text])
    if not text[:1].isalpha():
        return Word(text, "number") if token else END
    classes = lexicon.get_word_classes(text)
    if lexicon.is_verb(text):
        probability = _VERB_PROBABILITIES.get(text) or lexicon.estimate_verb_probability(text)
        return Word(text, "content", probability, "adj" in classes)
    if "noun" not in classes and _is_adverb(text, classes):
        return Word(text, "adverb")
    is_adjective = "adj" in classes or text.endswith("ed")
    return Word(
        text, "content", is_adjective=is_adjective, is_known=bool(classes or lexicon.get_frequency(text))
    )


def _is_adverb(text: str, classes: Container[str]) -> bool:
    """Return whether `text` is an adverb. An adjective also needs an adverbial affix, as in "ashore"."""
    if "adv" in classes:
        return "adj" not in classes or text.startswith("a") or text.endswith(("ly", "ward", "wise"))
    return (
        text.endswith(("ly", "wards", "wise")) and "adj" not in classes and bool(lexicon.get_frequency(text))
    )


@cache
def _load_word_lists(name: str) -> dict[str, list[str]]:
    list_names = defaultdict(list)
    for title, entries in tomllib.loads(Path(__file__).with_name(name).read_text(encoding="utf-8")).items():
        for word in entries.split():
            list_names[word].append(title)
    return dict(list_names)


def get_noun_categories(word: Word) -> set[str]:
    """Return the categories of `word` in `noun_categories.toml`, which lists singular forms."""
    lists, text = _load_word_lists("noun_categories.toml"), word.text
    stems = (text, text[:-1], text[:-2], text[:-3] + "y") if text.endswith("s") else (text,)
    return next((set(lists[stem]) for stem in stems if stem in lists), set())


@lru_cache(maxsize=1 << 16)
def lookup_word(token: str) -> Word:
    """Describe `token`, including its `usage` in instructions.

    General counts do not give the usage: in instructions "bolt" is a noun, and "rinse" a command.
    """
    word = _lookup_in_lexicon(token.translate(_HYPHENS))
    if word.role != "content":
        return word
    usage = _get_listed_usage(word.text) or _infer_usage(word)
    probability = (
        word.verb_probability if usage in COMMANDS else min(word.verb_probability, MIN_RUN_ON_PROBABILITY / 2)
    )
    # The lexicon also lists nouns such as "salt" and "cloth" as adjectives.
    is_adjective = usage == "quality" or (
        word.is_adjective and (usage == "action" or not get_noun_categories(word))
    )
    return replace(word, usage=usage, verb_probability=probability, is_adjective=is_adjective)


def _get_listed_usage(text: str) -> str:
    return _load_word_lists("usage.toml").get(text, [""])[0]


def _infer_usage(word: Word) -> str:
    classes, prefix = lexicon.get_word_classes(word.text), _PREFIX.match(word.text)
    if "-" in word.text and not prefix:  # "Stir-fry", but not "skin-side".
        return "action" if lookup_word(word.text.rpartition("-")[2]).usage in COMMANDS else ""
    if word.verb_probability >= 0.6:
        return "action" if "noun" in classes else "command"
    if (
        prefix
        and _get_listed_usage(word.text[prefix.end() :]) in VERBS
        and ("verb" in classes or not classes)
    ):
        return "action"  # "Deburr"
    if word.verb_probability >= 0:
        return "either" if word.verb_probability >= 0.35 else "thing"
    return "" if word.is_known or word.text.endswith(("s", "ed", "ing")) else "unknown"

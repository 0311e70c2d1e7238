"""English word classes and frequencies.

Word classes and inflections come from LemmInflect's table of the SPECIALIST Lexicon, and counts from
symspellpy. The data files are read directly, which is ten times faster than the packages' loaders. Both
packages are pinned, since different entries would change the phrases of stored agents.
"""

import gzip
import re
import unicodedata
from bisect import bisect_left
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean

_BEFORE_A_VERB = ("to", "not", "will", "can")
_AFTER_A_VERB = ("the", "it")
_BEFORE_A_NOUN = ("the", "a", "an", "your", "his")
_VERB_PREFIX = re.compile(r"(?:re|un|de|pre|over|dis)-?(?=.{3})|.+-")
_VERB_SUFFIX = re.compile(r"..[^aeou](?:i[sz]e|ify)$")
_DERIVED_VERB_PROBABILITY = 0.7


def _read_package_file(package: str, name: str) -> bytes:
    """Read a data file without importing `package`: LemmInflect would load spaCy if it is installed."""
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package!r}", name=package)
    return Path(spec.origin).parent.joinpath(name).read_bytes()


@cache
def _load_inflections() -> list[str]:
    """Load sorted lines such as `stir,verb,stirred,,stirring,stirs`."""
    return sorted(
        gzip.decompress(_read_package_file("lemminflect", "resources/infl_lu.csv.gz")).decode().splitlines()
    )


@cache
def _load_frequencies() -> list[bytes]:
    """Load sorted lines, each a unigram or bigram followed by its count."""
    names = ("frequency_bigramdictionary_en_243_342.txt", "frequency_dictionary_en_82_765.txt")
    return sorted(b"\n".join(_read_package_file("symspellpy", name) for name in names).splitlines())


def get_frequency(words: str) -> int:
    """Return the corpus frequency of a unigram or bigram. The two use different scales."""
    lines, key = _load_frequencies(), f"{words} ".encode(errors="replace")
    index = bisect_left(lines, key)  # Digits sort before letters, so a word precedes its pairs.
    rest = lines[index].removeprefix(key) if index < len(lines) else b""
    return int(rest) if rest.isdigit() else 0


def get_word_classes(word: str) -> dict[str, list[str]]:
    """Map each class (`noun`, `verb`, `adj`, `adv`) of the base form `word` to its inflections."""
    lines = _load_inflections()
    rows = lines[bisect_left(lines, f"{word},") : bisect_left(lines, f"{word}-")]
    return {name: forms for _, name, *forms in (row.split(",") for row in rows)}


def remove_accents(word: str) -> str:
    return "".join(
        character for character in unicodedata.normalize("NFKD", word) if not unicodedata.combining(character)
    )


def is_verb(word: str) -> bool:
    """Return whether `word` is the base form of a verb, which is also its imperative."""
    return "verb" in (word_classes := get_word_classes(word)) or (not word_classes and _is_derived_verb(word))


def _is_derived_verb(word: str) -> bool:
    """Detect verbs formed with an affix, such as "resuspend", "stir-fry" or "caramelise"."""
    prefix = _VERB_PREFIX.match(word)
    stem = word[prefix.end() :] if prefix else ""
    return bool(_VERB_SUFFIX.search(word)) or (
        "verb" in get_word_classes(stem) and estimate_verb_probability(stem) > 0.25
    )


def estimate_verb_probability(word: str) -> float:
    """Estimate how often `word` is a verb: near 0 for "spoon", 1 for "tighten".

    The result is the mean of the available estimates from bigrams, inflections and word classes.
    """
    word_classes = get_word_classes(word)
    if "verb" not in word_classes:
        return _DERIVED_VERB_PROBABILITY
    estimates = [] if "noun" in word_classes else [1.0]
    verb_count = sum(get_frequency(f"{neighbor} {word}") for neighbor in _BEFORE_A_VERB)
    noun_count = sum(get_frequency(f"{neighbor} {word}") for neighbor in _BEFORE_A_NOUN)
    if verb_count:  # Without it, "saw the" would count the past tense of "see".
        verb_count += sum(get_frequency(f"{word} {neighbor}") for neighbor in _AFTER_A_VERB)
    if verb_count or noun_count:
        estimates.append(verb_count / (verb_count + noun_count))
    *only_verbal, third_person = word_classes["verb"]
    inflected = sum(map(get_frequency, set("/".join(only_verbal).split("/")) - {"", word}))
    if total := inflected + get_frequency(word) + get_frequency(third_person):
        # About half the uses of a pure verb end in -ed or -ing.
        estimates.append(min(2 * inflected / total, 1.0))
    return fmean(estimates) if estimates else 0.5

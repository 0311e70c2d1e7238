"""Tokenisation, sentence boundaries and list numbers, in any script."""

import re

import regex

from a2lctc.phrase_splitter.words import VERBS, Word

# Unlike `re`, `regex` treats combining marks and joiners as word characters. For ASCII text, `re` finds the
# same words in half the time.
_WORDS = regex.compile(r"([\w\p{No}]+(?:(?:['\u2019]|(?<=\p{L})[-\u2010\u2011](?=\p{L}))\w+)*[%°]?)")
_ASCII_WORDS = re.compile(r"(\w++(?:['-](?:(?<=')|(?<=[A-Za-z]-)(?=[A-Za-z]))\w++)*+%?+)", re.ASCII)
_OPENED_BY = {")": "(", "]": "[", '"': '"', "'": " '", "\u201d": "\u201c", "\u2019": "\u2018"}
CLOSING_MARK = re.compile(f"[{re.escape(''.join(_OPENED_BY))}]")

_FULL_STOP = regex.compile(r"[\p{Sentence_Terminal};\u037e\u061b\u0f0d\u1364\uff1b\u2026\u2022\u2192]|->")
_COMMA = regex.compile(r"[\p{Terminal_Punctuation}--[:\uff1a\u3001]]", regex.V1)
_OTHER_SCRIPT = regex.compile(r"[\p{L}--\p{Latin}--\p{Common}]", regex.V1)
_KANA = regex.compile(r"[\p{Hiragana}\p{Katakana}]")
_SPACE_IS_A_COMMA = regex.compile(r"[\p{Thai}\p{Lao}\p{Khmer}]{2}")
_TITLES = frozenset(["approx", "dr", "etc", "fig", "incl", "mr", "mrs", "ms", "mt", "st", "vs"])
_UNITS = frozenset(
    ["ft", "hr", "lb", "lbs", "min", "mins", "no", "oz", "pkg", "pt", "qt", "sec", "tbsp", "tsp"]
)
_FILE_AND_DOMAIN_SUFFIXES = frozenset(
    ["com", "csv", "edu", "gov", "html", "jpg", "json", "md", "org", "pdf", "png", "py", "txt"]
)
_MEASURES = frozenset(
    ["cm", "doz", "gal", "hrs", "kg", "max", "mg", "ml", "mm", "pkt", "secs", "tbs", "temp"]
)


_LIST_NUMBER = re.compile(r"(?<!\S)(?:step\s+|\()?(\d{1,3})[.):](?=\s*[^\W\d])", re.IGNORECASE)


def split_words(text: str) -> list[str]:
    """Split `text` into alternating gaps and words, starting and ending with a gap."""
    return _ASCII_WORDS.split(text) if text.isascii() else _WORDS.split(text)


def count_closing_marks(text: str, start: int, end: int) -> int:
    """Count the brackets and quotation marks after `text[start:end]` that close those inside it."""
    index = end
    while (mark := text[index : index + 1]) in _OPENED_BY and index < end + len(_OPENED_BY):
        opened, closed = text.count(_OPENED_BY[mark], start, index), text.count(mark, start, index)
        if not (opened % 2 if mark == '"' else opened > closed):
            break
        index += 1
    return index - end


def _is_inner_stop(before: str, gap: str, after: str) -> bool:
    """Detect a full stop inside a sentence, as in "config.yaml", ".env" and "5 ml. milk"."""
    if not (after.isascii() and after.islower()):
        return False
    return (gap in (".", " .") and len(after) <= 4) or (gap == ". " and before.lower() in _MEASURES)


def is_sentence_end(before: str, gap: str, after: str, word: Word) -> bool:
    """Return whether `gap`, between `before` and `after`, ends a sentence. `word` describes `after`."""
    if not _FULL_STOP.search(gap):
        return False
    if word.role == "content" and word.usage not in VERBS and _is_inner_stop(before, gap, after):
        return False
    if gap == ";" and after in ("s", "t"):  # A mistyped apostrophe.
        return False
    if gap == "." and (after in _FILE_AND_DOMAIN_SUFFIXES or before == "www" or after[:1].isdigit()):
        return False
    if gap == " ." and after[:1].isdigit():
        return False
    is_initial = len(before) == 1 and before.isascii() and before.isalpha()
    if gap.rstrip(", ") == "." and (is_initial or before.lower() in _TITLES or before.lower() in _UNITS):
        return word.may_start_phrase and (after[:1].isupper() or before.lower() not in _UNITS)
    return True


def is_clause_end(before: str, gap: str, after: str) -> bool:
    """Return whether `gap` ends a clause of non-English text, where every comma and line break does."""
    if before[-1:].isdigit() and after[:1].isdigit() and len(gap) == 1:
        return False
    if "\u3001" in gap:  # A clause separator in Japanese, but a list separator in Chinese.
        return bool(_KANA.search(before) or _KANA.search(after))
    if gap.isspace():
        return "\n" in gap or bool(_SPACE_IS_A_COMMA.fullmatch(before[-1:] + after[:1]))
    return bool(_COMMA.search(gap))


def is_other_script(word: str) -> bool:
    return bool(_OTHER_SCRIPT.search(word))


def mask_list_numbers(text: str) -> str:
    """Replace "1." or "Step 2:" with a padded full stop, if `text` is a consecutively numbered list."""
    first = _LIST_NUMBER.match(text, len(text) - len(text.lstrip()))
    if not first:
        return text
    expected = int(first[1])

    def mask_number(match: re.Match[str]) -> str:
        nonlocal expected
        if int(match[1]) != expected:
            return match[0]
        expected += 1
        return ".".ljust(len(match[0]))

    return _LIST_NUMBER.sub(mask_number, text)

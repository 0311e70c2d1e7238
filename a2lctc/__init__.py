"""Unsupervised alignment of an action sequence with the phrases of its instruction."""

from typing import TYPE_CHECKING, Any

from a2lctc.errors import AlignmentError
from a2lctc.phrases import SPLITTER, make_episode, split_instruction
from a2lctc.records import Episode, Explanation, Phrase, Subtask
from a2lctc.settings import PlusSettings, PublishedSettings, Settings

if TYPE_CHECKING:
    from a2lctc.aligner import Aligner, align

__all__ = [
    "SPLITTER",
    "Aligner",
    "AlignmentError",
    "Episode",
    "Explanation",
    "Phrase",
    "PlusSettings",
    "PublishedSettings",
    "Settings",
    "Subtask",
    "align",
    "make_episode",
    "split_instruction",
]


def __getattr__(name: str) -> Any:
    # Imported lazily: they load numba, which `--help` and readers of stored annotations do not need.
    if name in ("Aligner", "align"):
        from a2lctc import aligner

        return getattr(aligner, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

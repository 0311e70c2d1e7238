"""Construction of phrases and episodes from instruction text."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache

from a2lctc.errors import AlignmentError
from a2lctc.records import Episode, Phrase

SPLITTER = 3
"""The splitter version recorded in stored sub-tasks. Increment it when the output changes."""


def split_instruction(instruction: str | Sequence[str]) -> tuple[Phrase, ...]:
    """Split one text, or a list of steps, into phrases. A step with no words has no phrase.

    An instruction with no words becomes one empty phrase, so that its actions can be assigned.
    """
    steps = [instruction] if isinstance(instruction, str) else instruction
    find_phrase_ranges = _load_splitter()
    phrases = [
        Phrase(text[start:end], step, (start, end))
        for step, text in enumerate(steps)
        for start, end in find_phrase_ranges(text)
    ]
    return tuple(phrases) or (Phrase("", 0, (0, 0)),)


def make_episode(
    instruction: str | Sequence[str] | None = None,
    actions: Sequence[str | int] = (),
    *,
    phrases: Sequence[str] | None = None,
    objects: Sequence[str | None] = (),
    id: str = "",
) -> Episode:
    """Build an episode from an `instruction`, which is split, or from `phrases`, which are not."""
    if isinstance(actions, str) or isinstance(phrases, str):
        raise AlignmentError(f"actions={actions!r}, phrases={phrases!r}: expected lists, not a string")
    if instruction is not None and phrases is None:
        episode_phrases = split_instruction(instruction)
    elif phrases is not None and instruction is None:
        episode_phrases = tuple(Phrase(text, step, (0, len(text))) for step, text in enumerate(phrases))
    else:
        raise AlignmentError("expected exactly one of `instruction` and `phrases`")
    return Episode(
        episode_phrases,
        tuple(str(action).strip() for action in actions),
        tuple(name or "" for name in objects),
        str(id),
    )


@cache
def _load_splitter() -> Callable[[str], Iterable[tuple[int, int]]]:
    """Import the splitter on first use, since readers of stored annotations do not need it."""
    from a2lctc.phrase_splitter.splitter import find_phrase_ranges

    return find_phrase_ranges

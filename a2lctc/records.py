"""The input and output types of an aligner."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from a2lctc.errors import AlignmentError

MAX_CELLS = 10_000_000
"""The maximum of actions x phrases per episode. Time and memory are proportional to this product."""


class Phrase(Struct, frozen=True, gc=False):
    """One command of an instruction. `text` equals `steps[step][chars[0]:chars[1]]`."""

    text: str
    step: int
    chars: tuple[int, int]


class Subtask(Phrase, frozen=True, gc=False):
    """A phrase with its half-open action span `start:end`, which may be empty.

    `confidence` is the estimated probability of this span, or None for methods without probabilities.
    """

    start: int
    end: int
    confidence: float | None = None


class Episode(Struct, frozen=True, gc=False):
    """An instruction's phrases and its actions. `objects` optionally names each action's target."""

    phrases: tuple[Phrase, ...]
    actions: tuple[str, ...]
    objects: tuple[str, ...] = ()
    id: str = ""

    def __post_init__(self) -> None:
        if not self.phrases:
            raise AlignmentError(f"{self.label} has no phrases")
        if self.objects and len(self.objects) != len(self.actions):
            raise AlignmentError(
                f"{self.label} has {len(self.actions)} actions but {len(self.objects)} objects"
            )
        if len(self.phrases) * len(self.actions) > MAX_CELLS:
            raise AlignmentError(
                f"{self.label} has {len(self.actions):,} actions and {len(self.phrases):,} phrases; "
                f"their product must be at most {MAX_CELLS:,}. Split the episode"
            )

    def merge_steps(self) -> "Episode":
        """Return a copy with every phrase in step 0, which hides the step boundaries."""
        return replace(self, phrases=tuple(replace(phrase, step=0) for phrase in self.phrases))

    @property
    def label(self) -> str:
        return f"episode {self.id}" if self.id else "the episode"


class Explanation(Struct, frozen=True, gc=False):
    """An episode's sub-tasks and its `fit`, which only a2lctc-plus computes.

    `fit` is the log-likelihood ratio of the actions with and without the text, in nats per action.
    """

    subtasks: list[Subtask]
    fit: float | None


Span = tuple[int, int]
Alignment = Sequence[Subtask]

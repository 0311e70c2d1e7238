"""Methods and their settings. Importing this module does not load numba."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from a2lctc.errors import AlignmentError

Method = Literal["a2lctc-plus", "a2lctc", "uniform", "bpe", "kind"]
METHODS: tuple[Method, ...] = get_args(Method)

TRAINING = 4
"""The version of a2lctc-plus training. Increment it when the same inputs give different weights."""

Count = Annotated[int, Meta(ge=1, le=100_000)]
Size = Annotated[int, Meta(ge=1, le=1024)]
LearningRate = Annotated[float, Meta(gt=0, le=1)]
Nats = Annotated[float, Meta(ge=0, le=50)]


class PlusSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """a2lctc-plus"""

    size: Size = 32
    """Dimension of the phrase embedding."""
    max_features: Count = 6000
    """Number of most frequent words and word pairs that get an embedding."""
    passes: Annotated[float, Meta(gt=0, le=1000)] = 1.5
    """Number of epochs. An epoch samples at most 10,000 episodes."""
    min_steps: Count = 240
    """Minimum number of optimiser steps; a small corpus gets extra epochs to reach it."""
    rate: LearningRate = 0.04
    """Initial learning rate of Adam, which decays to zero."""
    shrinkage: Annotated[float, Meta(ge=0, le=1e4)] = 3.0
    """Precision of the Gaussian prior on the weights, which regularises rare words."""
    word_dropout: Annotated[float, Meta(ge=0, lt=1)] = 0.2
    """Dropout probability of a phrase's words and word pairs."""
    details: bool = True
    """Also predict the run length or the target object of a phrase's action."""
    empty_penalty: Nats = 6.0
    """Cost, in nats, of a phrase that names no action."""


class PublishedSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """a2lctc, as published"""

    encoder: Literal["mean", "sum", "lstm"] = "mean"
    """How word embeddings are pooled into a phrase embedding."""
    glove: str | None = None
    """A GloVe text file, or `download` for gensim's glove-wiki-gigaword-50."""
    pretrained_words: bool = True
    """Initialise word embeddings from GloVe or, without --glove, from a skip-gram model."""
    freeze_words: bool = True
    """Do not train the word embeddings."""
    curriculum: bool = True
    """Raise the maximum episode length from 20 to 60 merged actions over 30 epochs."""
    action_skip_gram: bool = True
    """Initialise action embeddings from a skip-gram model of the training sequences."""
    memoryless_start: bool = True
    """Initialise the action LSTM with closed forget gates and no recurrence. Not in the paper."""
    max_epochs: Count = 60
    """Maximum number of epochs."""
    check_every: Annotated[int, Meta(ge=0)] = 15
    """Optimiser steps between evaluations of validation F1; 0 evaluates after each epoch."""
    patience: Count = 5
    """Number of evaluations without a better validation F1 before training stops."""


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The segmenter"""

    method: Method = "a2lctc-plus"
    """Alignment method."""
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    """Seed of the learned methods."""
    kind_penalty: Nats | None = None
    """Fixed cost, in nats, of an action category change in a phrase. Default: learned; 0 for a2lctc."""
    merge_runs: bool | None = None
    """Never split a run of one action between phrases. Default: on ALFRED; elsewhere by model selection."""
    plus: PlusSettings = PlusSettings()
    published: PublishedSettings = PublishedSettings()

    @property
    def learns(self) -> bool:
        return self.method in ("a2lctc-plus", "a2lctc")

    @property
    def category_penalty(self) -> float | None:
        """The cost of a category change in nats, or None if it is learned."""
        return self.kind_penalty if self.method == "a2lctc-plus" else self.kind_penalty or 0.0

    def validate(self) -> "Settings":
        """Return a copy with checked field types and ranges; msgspec checks them only when decoding."""
        try:
            return msgspec.convert(msgspec.to_builtins(self, enc_hook=str), Settings)
        except msgspec.ValidationError as error:
            raise AlignmentError(f"invalid settings: {error}") from error

    def get_effective_values(self) -> dict[str, Any]:
        """Return the settings that affect this method's result, with directories removed from paths."""
        if not self.learns:
            return {"merge_runs": self.merge_runs}
        values = msgspec.structs.asdict(self.plus if self.method == "a2lctc-plus" else self.published)
        if values.get("glove"):
            values["glove"] = Path(values["glove"]).name
        if self.method == "a2lctc-plus":
            values["training"] = TRAINING
        penalty = "learned" if self.category_penalty is None else self.category_penalty
        return {"kind_penalty": penalty, "merge_runs": self.merge_runs, **values}

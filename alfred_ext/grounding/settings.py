"""Word-learning hyperparameters. The command line imports this module, so it has no heavy imports."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

NegativeSelector = Literal["graded", "all", "random", "paragraph-vectors"]
NEGATIVE_SELECTORS: tuple[NegativeSelector, ...] = get_args(NegativeSelector)

NO_RESNET = "none"


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Selection of words, positives, negatives and the classifier."""

    negatives: NegativeSelector = "graded"
    """graded: every object, with its mention rate as the target. all: every non-positive. random: a sample
    of the non-positives. paragraph-vectors: the objects least similar to the positives, as published."""
    classifier: Literal["kernel", "logistic"] = "kernel"
    """kernel: kernel regression that blends the percept types. logistic: the best type, as published."""
    min_tfidf: Annotated[float, Meta(ge=0)] | None = None
    """Learn the words whose tf-idf exceeds this for some object. The authors use 50, for about 84
    descriptions per object. Default: the descriptions per object divided by 20, ignoring rare mentions."""
    positives: Literal["rate", "tfidf"] = "rate"
    """rate: objects with at least a third of the word's typical mention rate. tfidf: above --min-tfidf."""
    part_words: tuple[str, ...] = ("slice", "sliced", "piece", "chunk", "half", "semi")
    """A word adjacent to one of these, such as "apple" in "slice of apple", has mention weight 0.1."""
    words: tuple[str, ...] = ()
    """Restrict training to these words."""
    negative_share: Annotated[float, Meta(gt=0, le=1)] = 0.25
    """Negatives for random and paragraph-vectors, as a fraction of the objects without the word."""
    vector_size: Annotated[int, Meta(ge=2, le=10_000)] = 2000
    """Dimensions of a paragraph vector."""
    vector_epochs: Annotated[int, Meta(ge=1, le=10_000)] = 100
    """Training epochs for the paragraph vectors."""
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    """Random seed."""


PUBLISHED = Settings(negatives="paragraph-vectors", classifier="logistic", min_tfidf=50, positives="tfidf")

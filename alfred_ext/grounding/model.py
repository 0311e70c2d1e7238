"""Train a word model from described objects, and apply it to new images."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path

import numpy as np
from boltons.iterutils import chunked_iter
from msgspec import Struct
from numpy.typing import NDArray
from scipy.special import expit
from sklearn.metrics import average_precision_score

from alfred_ext.core.errors import UserError
from alfred_ext.grounding.classifiers import CLASSIFIERS, Parameters, TrainingSet
from alfred_ext.grounding.images import read_views, warn_unsegmented_images
from alfred_ext.grounding.objects import DescribedObject, merge_objects, stack_views
from alfred_ext.grounding.percepts import Perceiver, Percepts
from alfred_ext.grounding.settings import Settings
from alfred_ext.grounding.words import build_documents, select_negatives, select_words
from alfred_ext.perception.extractor import IMAGENET

_PREDICTION_BATCH_SIZE = 64


class Word(Struct, frozen=True, rename={"percept_type": "kind"}):
    """A learned word. `positives` and `negatives` are indices into the model's objects."""

    text: str
    tfidf: float
    percept_type: str
    positives: list[int]
    negatives: list[int]
    agreement: float
    """Held-out average precision on the positives, in percent. It is low for non-visual words."""


@dataclass(frozen=True, eq=False)
class WordModel:
    settings: Settings
    objects: list[DescribedObject]
    words: list[Word]
    words_without_negatives: list[str]
    """Words that were skipped because they have no negative example."""
    parameters: Parameters
    held_out_probabilities: NDArray[np.float32]
    """[objects, words]: the mean over an object's views, from classifiers trained without that object."""
    resnet: str | None = None
    """The weights that computed the percepts, or None for ImageNet's."""
    resnet_sha256: str | None = None

    @property
    def vocabulary(self) -> list[str]:
        return [word.text for word in self.words]

    def create_perceiver(self, resnet: str | None = None) -> Perceiver:
        """Return the perceiver used in training. `resnet` overrides the location of its weights."""
        default_sha256 = IMAGENET.sha256 if self.resnet is None else None
        return Perceiver(
            self.objects[0].percepts, resnet or self.resnet, self.resnet_sha256 or default_sha256
        )

    def compute_probabilities(self, percepts: Percepts) -> NDArray[np.float32]:
        """Return [views, words]. A word applies to a view if its probability exceeds 0.5."""
        return expit(CLASSIFIERS[self.settings.classifier].compute_logits(self.parameters, percepts))

    def predict(
        self,
        images: Iterable[Path],
        resnet: str | None = None,
        on_progress: Callable[[int], None] = lambda _: None,
    ) -> NDArray[np.float32]:
        """Return probabilities, [images, words]. Call `on_progress` with the size of each finished batch."""
        perceiver, batches = self.create_perceiver(resnet), [np.zeros((0, len(self.words)), np.float32)]
        unsegmented_paths: list[Path] = []
        for paths in chunked_iter(images, _PREDICTION_BATCH_SIZE):
            batches.append(self.compute_probabilities(perceiver(read_views(paths, unsegmented_paths))))
            on_progress(len(paths))
        warn_unsegmented_images(unsegmented_paths)
        return np.concatenate(batches)

    def extended(self, objects: Sequence[DescribedObject], settings: Settings | None = None) -> "WordModel":
        """Return a model retrained on this model's objects merged with `objects`."""
        model = learn_words(merge_objects(self.objects, objects), settings or self.settings, self.resnet)
        return replace(model, resnet_sha256=self.resnet_sha256)


def learn_words(
    objects: Sequence[DescribedObject], settings: Settings | None = None, resnet: str | None = None
) -> WordModel:
    """Train a classifier per word. `resnet` records non-default weights that computed the percepts."""
    settings = settings or Settings()
    if len(objects) < 2:
        raise UserError(f"{len(objects)} object(s) described, expected at least 2 for negative examples")
    documents = build_documents([item.descriptions for item in objects])
    candidates, skipped_words = select_words(documents, settings)
    negative_masks = select_negatives(candidates, documents, settings)
    has_negatives = [mask.any() for mask in negative_masks]
    skipped_words += [
        word.text for word, is_kept in zip(candidates, has_negatives, strict=True) if not is_kept
    ]
    if not any(has_negatives):
        hint = (
            format_skipped_words(skipped_words) if skipped_words else "Add descriptions or lower --min-tfidf."
        )
        raise UserError(f"no word can be learned. {hint}")

    candidates = list(compress(candidates, has_negatives))
    is_positive = np.column_stack([word.is_positive for word in candidates])
    is_negative = np.column_stack(negative_masks)[:, has_negatives]
    if settings.negatives == "graded":
        targets = np.column_stack([word.strength for word in candidates])
    else:
        targets = np.where(is_positive | is_negative, is_positive, np.nan)
    percepts, object_indices = stack_views(objects)
    description_counts = np.array([len(document) for document in documents])
    training_set = TrainingSet(
        percepts, object_indices, description_counts, targets.astype(np.float32), is_positive
    )
    parameters, logits, percept_types = CLASSIFIERS[settings.classifier].fit(training_set, settings.seed)

    held_out_probabilities = np.zeros(is_positive.shape, np.float32)
    np.add.at(
        held_out_probabilities,
        object_indices,
        expit(logits) / np.bincount(object_indices)[object_indices, None],
    )
    words = [
        Word(
            word.text,
            word.tfidf,
            percept_types[index],
            np.flatnonzero(word.is_positive).tolist(),
            np.flatnonzero(is_negative[:, index]).tolist(),
            100 * float(average_precision_score(word.is_positive, held_out_probabilities[:, index])),
        )
        for index, word in enumerate(candidates)
    ]
    return WordModel(
        settings, list(objects), words, skipped_words, parameters, held_out_probabilities, resnet
    )


def format_skipped_words(words: Sequence[str]) -> str:
    suffix = f" and {len(words) - 12:,} more" if len(words) > 12 else ""
    return f"Applied to every object, so with no possible negative example: {', '.join(words[:12])}{suffix}."

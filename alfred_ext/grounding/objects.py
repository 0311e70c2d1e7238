"""Described objects, which both sources produce and training consumes, and per-class means over them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from alfred_ext.core.errors import UserError
from alfred_ext.core.provenance import hash_json
from alfred_ext.core.tables import write_csv
from alfred_ext.grounding.percepts import COLOUR, SILHOUETTE, Percepts, concatenate_percepts, select_views

CLASS_TABLE_FILE = "word_by_class.csv"


@dataclass(frozen=True, eq=False)
class DescribedObject:
    name: str
    descriptions: tuple[str, ...]
    percepts: Percepts
    thumbnail: NDArray[np.uint8]
    classes: tuple[str, ...] = ()
    """Ground-truth labels, with the category first. Only evaluation and tables read them."""

    @property
    def view_count(self) -> int:
        return len(self.percepts[SILHOUETTE])


def stack_views(objects: Sequence[DescribedObject]) -> tuple[Percepts, NDArray[np.intp]]:
    """Return the percepts of all views of `objects`, and the object index of each view."""
    object_indices = np.repeat(np.arange(len(objects)), [item.view_count for item in objects])
    return concatenate_percepts([item.percepts for item in objects]), object_indices


def merge_objects(
    existing_objects: Sequence[DescribedObject], new_objects: Iterable[DescribedObject]
) -> list[DescribedObject]:
    """Merge objects by name, appending all new descriptions and the views that are not duplicates."""
    objects_by_name = {item.name: item for item in existing_objects}
    for item in new_objects:
        if existing_objects and item.percepts.keys() != existing_objects[0].percepts.keys():
            raise UserError(
                f"{item.name} has the percepts {', '.join(sorted(item.percepts))}, expected the model's "
                f"{', '.join(sorted(existing_objects[0].percepts))}"
            )
        if existing_object := objects_by_name.get(item.name):
            existing_keys = set(_list_view_keys(existing_object))
            is_new_view = np.array([key not in existing_keys for key in _list_view_keys(item)], bool)
            item = replace(
                existing_object,
                descriptions=existing_object.descriptions + item.descriptions,
                percepts=concatenate_percepts(
                    [existing_object.percepts, select_views(item.percepts, is_new_view)]
                ),
                classes=item.classes or existing_object.classes,
            )
        objects_by_name[item.name] = item
    return list(objects_by_name.values())


def fingerprint_objects(objects: Sequence[DescribedObject]) -> str:
    """Hash the names, descriptions, classes and views of `objects`."""
    return hash_json(
        [(item.name, item.descriptions, item.classes, _list_view_keys(item)) for item in objects]
    )


def _list_view_keys(item: DescribedObject) -> list[bytes]:
    # ResNet blocks are excluded because their rounding depends on the batch.
    blocks = [item.percepts[block] for block in (SILHOUETTE, COLOUR) if block in item.percepts]
    return [b"".join(row.tobytes() for row in rows) for rows in zip(*blocks, strict=True)]


def average_by_class(objects: Sequence[DescribedObject], probabilities: NDArray) -> tuple[list[str], NDArray]:
    """Return the class names and the mean, [words, classes], of `probabilities`, [objects, words].

    NaN entries are ignored. An unlabelled object's class is its name without a numeric suffix.
    """
    object_labels = [
        item.classes or (re.sub(r"(?<=\D)[\s_-]*\d+$", "", item.name).rstrip("_- "),) for item in objects
    ]
    categories = {labels[0] for labels in object_labels}
    classes = sorted(categories) + sorted(set().union(*object_labels) - categories)
    membership = np.array([[name in labels for name in classes] for labels in object_labels], float)
    counts = ~np.isnan(probabilities).T @ membership
    return classes, np.nan_to_num(probabilities).T @ membership / np.maximum(counts, 1)


def write_class_table(
    directory: Path, words: Sequence[str], objects: Sequence[DescribedObject], probabilities: NDArray
) -> None:
    """Write the result of `average_by_class` as a CSV file with a row per word."""
    classes, means = average_by_class(objects, probabilities)
    rows = ([word, *row] for word, row in zip(words, means.round(3).tolist(), strict=True))
    write_csv(directory / CLASS_TABLE_FILE, ["word", *classes], rows)

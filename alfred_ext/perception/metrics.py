"""Metrics that compare predicted classes and depth with the ground truth."""

import numpy as np
from numpy.typing import NDArray

from alfred_ext.data.classes import CLASSES
from alfred_ext.navigation.class_properties import IS_ITEM

_MIN_AREA, _MAX_AREA, _MIN_IOU = 4, 100, 0.25
"""A small object covers this many of the 10,000 blocks, and is detected with at least this IoU."""


def compute_class_agreement(predicted: NDArray[np.uint8], expected: NDArray[np.uint8]) -> float:
    """Return the fraction of equal classes among the pixels that either array assigns to an object."""
    return float((predicted == expected)[(predicted > 0) | (expected > 0)].mean())


def compute_perception_metrics(
    classes: NDArray[np.uint8], depth: np.ndarray, true_classes: NDArray[np.uint8], true_depth: np.ndarray
) -> dict[str, float]:
    """Each argument is [frames, 100, 100]. Small objects are counted once for each frame and class."""

    def count_areas(images: np.ndarray) -> np.ndarray:
        return np.array([np.bincount(image.ravel(), minlength=len(CLASSES)) for image in images])

    areas, true_areas, overlaps = map(
        count_areas, (classes, true_classes, classes * (classes == true_classes))
    )
    is_detected = overlaps >= _MIN_IOU * (areas + true_areas - overlaps)

    def compute_detected_fraction(counts: np.ndarray) -> float:
        is_small = IS_ITEM & (counts >= _MIN_AREA) & (counts <= _MAX_AREA)
        return float(is_detected[is_small].sum() / max(is_small.sum(), 1))

    return {
        "class_agreement": compute_class_agreement(classes, true_classes),
        "small_object_recall": compute_detected_fraction(true_areas),
        "small_object_precision": compute_detected_fraction(areas),
        "relative_depth_error": float(abs(depth / true_depth.astype(np.float32) - 1).mean()),
    }

"""Removes the predicted regions in which no pixel is confident."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage


def remove_unconfident_regions(
    classes: NDArray[np.uint8], is_confident: NDArray[np.bool_]
) -> NDArray[np.uint8]:
    """Return `classes`, with 0 in each 4-connected region of one class that has no `is_confident` pixel."""
    # Pixels have even indices in `grid`. The cell between two pixels joins them if their classes are equal.
    grid = np.zeros(2 * np.array(classes.shape) - 1, np.bool_)
    grid[::2, ::2] = True
    grid[1::2, ::2], grid[::2, 1::2] = classes[1:] == classes[:-1], classes[:, 1:] == classes[:, :-1]
    labels, region_count = ndimage.label(grid)
    regions, is_kept = labels[::2, ::2], np.zeros(region_count + 1, np.bool_)
    is_kept[regions[is_confident]] = True
    return classes * is_kept[regions]

"""Fixed-length colour and shape descriptors of a segmented object."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from scipy.spatial import ConvexHull

from alfred_ext.grounding.images import crop_to_mask

_COLOUR_QUANTILES = (0.25, 0.5, 0.75)
_HUE_BIN_CENTRES = np.linspace(0, 2 * np.pi, 18, endpoint=False)
_PIXEL_CORNERS = np.array([(-0.5, -0.5), (-0.5, 0.5), (0.5, -0.5), (0.5, 0.5)])
_WIDTH_BIN_COUNT = 10
_DIRECTION_BIN_COUNT = 16


def compute_colour_descriptor(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Map RGB `pixels`, [pixels, 3], to brightness and chromaticity quantiles and a hue histogram."""
    rgb = pixels.astype(np.float32) / 255
    brightness = rgb.max(axis=1)
    red, green, blue = rgb.T / (brightness + 0.02)
    chroma = (red - (green + blue) / 2) + 1j * (green - blue) * np.sqrt(3) / 2
    bin_weights = np.exp(20 * (np.cos(np.angle(chroma)[:, None] - _HUE_BIN_CENTRES) - 1))
    # Weighting by saturation suppresses shadows and highlights.
    hue_histogram = np.abs(chroma) @ bin_weights / len(rgb)
    quantiles = np.quantile([brightness, red, green, blue, np.abs(chroma)], _COLOUR_QUANTILES, axis=1)
    return np.concatenate([quantiles.ravel(), np.sqrt(hue_histogram)], dtype=np.float32)


def compute_shape_descriptor(mask: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Map a non-empty `mask` to 57 features that are invariant to translation and mirroring."""
    mask = crop_to_mask(mask, mask)
    points = np.argwhere(mask).astype(float)
    points -= points.mean(axis=0)
    if (points[:, 0] * points[:, 1]).sum() < 0:
        mask = mask[:, ::-1]
        points[:, 1] *= -1
    variances, axes = np.linalg.eigh(points.T @ points / len(points) + np.eye(2) / 12)
    whitened_points = points @ axes / np.sqrt(variances)
    whitened_points *= np.where((whitened_points**3).sum(axis=0) < 0, -1, 1)
    width_profile = np.histogram(whitened_points[:, 1], _WIDTH_BIN_COUNT)[0] / len(points)
    features = (
        _measure_proportions(mask, variances, axes),
        _compute_moments(whitened_points),
        np.sqrt(width_profile),
        _compute_gradient_histogram(mask),
    )
    return np.concatenate(features, dtype=np.float32)


def _measure_proportions(mask: NDArray[np.bool_], variances: NDArray, axes: NDArray) -> NDArray:
    area, (height, width) = mask.sum(), mask.shape
    contour = np.argwhere(mask & ~ndimage.binary_erosion(mask))
    hull = ConvexHull((contour[:, None] + _PIXEL_CORNERS).reshape(-1, 2))
    thickness, length = np.ptp(hull.points[hull.vertices] @ axes, axis=0)
    inradius = ndimage.distance_transform_edt(np.pad(mask, 1)).max()
    hole_ratio = ndimage.binary_fill_holes(mask).sum() / area - 1
    return np.array(
        [
            *np.log([area, height, width, length, thickness, inradius]),
            *np.log([height / width, variances[1] / variances[0], length / thickness]),
            *np.log([len(contour) ** 2 / area, inradius**2 / area]),
            np.log(1.005 - hull.volume * 4 * np.pi / hull.area**2),
            np.log(1.01 - area / hull.volume),
            np.log(1.002 - area / (4 * np.pi * np.sqrt(variances.prod()))),
            np.log(hole_ratio + 0.002),
            np.log(ndimage.label(mask)[1]),
            area / mask.size,
            area / (length * thickness),
            hull.volume / (length * thickness),
            abs(axes[0, 1]),
            np.argwhere(mask)[:, 0].mean() / height,
        ]
    )


def _compute_moments(whitened_points: NDArray) -> NDArray:
    """Return circular harmonics and radius quantiles. Whitening makes them invariant to foreshortening."""
    complex_points = whitened_points @ np.array([1, 1j])
    radii = np.abs(complex_points)
    phases = complex_points / np.maximum(radii, 1e-9)
    harmonics = [abs((radii**3 * phases**order).mean()) for order in range(1, 7)]
    return np.concatenate([np.sqrt(harmonics), np.quantile(radii, [0.1, 0.5, 0.9, 1])])


def _compute_gradient_histogram(mask: NDArray[np.bool_]) -> NDArray:
    gradient_y, gradient_x = np.gradient(ndimage.gaussian_filter(np.pad(mask, 3).astype(np.float32), 1))
    angles, magnitudes = np.arctan2(gradient_y, gradient_x), np.hypot(gradient_y, gradient_x)
    bins = np.rint(angles / (2 * np.pi) * _DIRECTION_BIN_COUNT).astype(int) % _DIRECTION_BIN_COUNT
    histogram = np.bincount(bins.ravel(), magnitudes.ravel(), _DIRECTION_BIN_COUNT)
    return np.sqrt(histogram / histogram.sum())

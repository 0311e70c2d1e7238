"""Thumbnails of a policy's observations, which reports show for failed episodes."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.worlds.contract import Decision, Observation
from alfred_ext.worlds.replica.catalogue import CLASS_COLORS
from alfred_ext.worlds.sensors import resize_nearest

_THUMBNAIL_SIZE, _JPEG_QUALITY = FRAME_SIZE // 2, 60
_MASK_COLOR = (0, 229, 255)


def encode_view(observation: Observation, decision: Decision) -> bytes | None:
    """Return a JPEG of the frame or else of the class image, with the outline of the decision's mask."""
    if np.shape(observation.get("frame", ()))[2:] == (3,):  # A world may not render.
        image = Image.fromarray(observation["frame"])
        pixels = np.array(image.resize((_THUMBNAIL_SIZE, _THUMBNAIL_SIZE), Image.Resampling.BOX))
    elif "classes" in observation:
        pixels = CLASS_COLORS[resize_nearest(observation["classes"], _THUMBNAIL_SIZE)].astype(np.uint8)
    else:
        return None
    if decision.mask is not None and np.size(decision.mask) == FRAME_SIZE**2:
        mask = np.asarray(decision.mask, bool).reshape(FRAME_SIZE, FRAME_SIZE)
        pixels[_find_outline(resize_nearest(mask, _THUMBNAIL_SIZE))] = _MASK_COLOR
    content = io.BytesIO()
    Image.fromarray(pixels).save(content, "JPEG", quality=_JPEG_QUALITY, optimize=True)
    return content.getvalue()


def _find_outline(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    return ndimage.binary_dilation(mask, iterations=2) & ~mask

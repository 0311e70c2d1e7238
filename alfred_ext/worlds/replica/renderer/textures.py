"""Mipmapped RGBA textures in one array of texels."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alfred_ext.worlds.replica.kernels import Index, inline_kernel

Texels = NDArray[np.uint32]
"""Red is the lowest byte. A texture is square with a side that is a power of two, bottom row first, and is
followed by its levels of half the side."""


def build_mipmaps(image: Image.Image, side: int) -> Texels:
    # Each channel is resized alone: the alpha of an opaque material must not weight its colour.
    bands = [band.resize((side, side), Image.Resampling.LANCZOS) for band in image.convert("RGBA").split()]
    levels = [
        np.dstack([np.asarray(band.reduce(2**level)) for band in bands]) for level in range(side.bit_length())
    ]
    return np.concatenate([level[::-1].reshape(-1, 4) for level in levels]).view(np.uint32).ravel()


@inline_kernel
def select_mipmap(offset: int, side: int, area: np.float32) -> tuple[Index, Index]:
    """Return the offset and side of the first level where the fraction `area` covers at most two texels."""
    level_offset, level_side = np.int64(offset), np.int64(side)
    while level_side > 1 and area * np.float32(level_side * level_side) > 2:
        level_offset += level_side * level_side
        level_side >>= 1
    return level_offset, level_side


@inline_kernel
def _interpolate(first_texel: np.uint64, second_texel: np.uint64, weight: np.uint64) -> np.uint64:
    interpolated_texel = first_texel * (np.uint64(256) - weight) + second_texel * weight
    return interpolated_texel >> np.uint64(8) & np.uint64(0x00FF00FF00FF00FF)


@inline_kernel
def _load_texel(texels: Texels, index: Index) -> np.uint64:
    """Unpack red, blue, green and alpha to 16 bits each, so that one multiplication weights all four."""
    texel = np.uint64(texels[np.uint64(index)])
    return (texel | texel << np.uint64(24)) & np.uint64(0x00FF00FF00FF00FF)


@inline_kernel
def sample_texture(
    texels: Texels, offset: Index, side: Index, u: np.float32, v: np.float32
) -> tuple[np.float32, np.float32, np.float32, np.float32]:
    """Sample RGBA, from 0 to 1, bilinearly from the level at `offset`. Coordinates wrap."""
    x, y = int(np.floor(u * np.float32(256 * side))) - 128, int(np.floor(v * np.float32(256 * side))) - 128
    left, right = x >> 8 & side - 1, (x >> 8) + 1 & side - 1
    lower_row, upper_row = offset + (y >> 8 & side - 1) * side, offset + ((y >> 8) + 1 & side - 1) * side
    weight = np.uint64(x & 255)
    interpolated_texel = _interpolate(
        _interpolate(_load_texel(texels, lower_row + left), _load_texel(texels, lower_row + right), weight),
        _interpolate(_load_texel(texels, upper_row + left), _load_texel(texels, upper_row + right), weight),
        np.uint64(y & 255),
    )
    scale, channels = np.float32(1 / 255), np.int64(interpolated_texel)
    return (
        np.float32(channels & 255) * scale,
        np.float32(channels >> 32 & 255) * scale,
        np.float32(channels >> 16 & 255) * scale,
        np.float32(channels >> 48) * scale,
    )

"""Approximate a triangle surface by a few axis-aligned boxes."""

import numpy as np
from numpy.typing import NDArray

from alfred_ext.worlds.replica.geometry import FloatArray, create_box
from alfred_ext.worlds.replica.kernels import compile_kernel

_MAX_VOXEL_SIZE, _MIN_VOXEL_SIZE, _VOXELS_ALONG_OBJECT = 0.05, 0.012, 28
_MIN_THICKNESS = 0.004
_MIN_NEW_VOXEL_COUNT = 3
_EMPTY_EXTENT = 1e9


def cover_with_boxes(
    triangles: FloatArray, max_box_count: int, bounds: tuple[FloatArray, FloatArray] | None = None
) -> FloatArray:
    """Cover `triangles`, [triangles, 3, 3], within the corners `bounds`. Return [boxes, 4, 4].

    The surface is voxelized, and covered greedily by maximal blocks of voxels. Each face of a block then
    moves to the surface's median extent in the voxels along it, so that flat surfaces are exact.
    """
    if not len(triangles):
        return np.empty((0, 4, 4))
    low, high = triangles.min((0, 1)), triangles.max((0, 1))
    if bounds:
        low, high = np.clip([low, high], *bounds)
    voxel_size = float(np.clip((high - low).max() / _VOXELS_ALONG_OBJECT, _MIN_VOXEL_SIZE, _MAX_VOXEL_SIZE))
    origin = low - 0.37 * voxel_size  # Keeps the outermost planes off the voxels' boundaries.
    extents = _compute_voxel_extents(
        (triangles - origin) / voxel_size, tuple(((high - origin) // voxel_size + 1).astype(int))
    )
    blocks = _find_blocks(extents[..., 0] < _EMPTY_EXTENT)
    blocks = blocks[np.argsort(-blocks[:, 6], kind="stable")[:max_box_count]]
    boxes: list[FloatArray] = []
    for *corners, new_voxel_count in blocks.tolist():
        if new_voxel_count >= _MIN_NEW_VOXEL_COUNT or not boxes:
            block = extents[tuple(slice(corners[axis], corners[axis + 3]) for axis in range(3))]
            faces = [np.median(block[..., side].take(-(side // 3), side % 3)) for side in range(6)]
            start, end = origin + voxel_size * np.reshape(faces, (2, 3)) * [[1], [-1]]
            padding = np.maximum(_MIN_THICKNESS - (end - start), 0) / 2
            boxes.append(create_box(start - padding, end + padding))
    return np.reshape(boxes, (-1, 4, 4))


@compile_kernel
def _compute_voxel_extents(triangles: FloatArray, shape: tuple[int, int, int]) -> NDArray[np.float32]:
    """Return [x, y, z, 6]: the minima of the surface's coordinates in each voxel, then of their negatives."""
    extents, point = np.full((*shape, 6), _EMPTY_EXTENT, np.float32), np.empty(3)
    for corners in triangles:
        a, b, c = corners[0], corners[1], corners[2]
        row_count = int(3 * max(np.abs(b - a).max(), np.abs(c - a).max())) + 1
        width = 3 * np.abs(c - b).max()
        for row in range(row_count + 1):
            u = row / row_count
            column_count = int(width * u) + 1
            for column in range(column_count + 1):
                is_inside = True
                for axis in range(3):
                    point[axis] = a[axis] + u * (
                        b[axis] - a[axis] + column / column_count * (c[axis] - b[axis])
                    )
                    is_inside &= 0 <= point[axis] < shape[axis]
                if is_inside:
                    x, y, z = int(point[0]), int(point[1]), int(point[2])
                    for axis in range(3):
                        extents[x, y, z, axis] = min(extents[x, y, z, axis], point[axis])
                        extents[x, y, z, axis + 3] = min(extents[x, y, z, axis + 3], -point[axis])
    return extents


@compile_kernel
def _find_blocks(is_occupied: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return [blocks, 7]: the start and end voxel, and the number of voxels that no previous block covers."""
    is_uncovered, seeds = is_occupied.copy(), np.argwhere(is_occupied)
    blocks, block_count = np.empty((len(seeds), 7), np.int64), 0
    for index in range(len(seeds)):
        seed = seeds[index * 1_000_003 % len(seeds)]  # Scattered seeds mostly fall inside large surfaces.
        if not is_uncovered[seed[0], seed[1], seed[2]]:
            continue
        block, can_grow = blocks[block_count], np.ones(6, np.bool_)
        block[:3], block[3:6] = seed, seed + 1
        while can_grow.any():
            for side in np.flatnonzero(can_grow):
                axis, slab = side % 3, block.copy()
                slab[axis] = block[axis] - 1 if side < 3 else block[side]
                slab[axis + 3] = slab[axis] + 1
                can_grow[side] = (
                    0 <= slab[axis] < is_occupied.shape[axis]
                    and is_occupied[slab[0] : slab[3], slab[1] : slab[4], slab[2] : slab[5]].all()
                )
                block[side] += can_grow[side] * (-1 if side < 3 else 1)
        uncovered_slice = is_uncovered[block[0] : block[3], block[1] : block[4], block[2] : block[5]]
        block[6], block_count = uncovered_slice.sum(), block_count + 1
        uncovered_slice[:] = False
    return blocks[:block_count]

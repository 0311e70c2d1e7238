"""Triangle meshes, and the packed arrays that the rasterizer reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from alfred_ext.worlds.replica.geometry import Float32Array

Int32Array = NDArray[np.int32]

CLUSTER_TRIANGLE_COUNT = 48
_MORTON_BITS = 10


@dataclass(frozen=True, eq=False)
class Mesh:
    """The cross product of a triangle's first two edges points to its visible side."""

    positions: Float32Array
    """[vertices, 3]."""
    attributes: Float32Array
    """[vertices, 5]: the normal and the texture coordinates."""
    triangles: Int32Array
    """[triangles, 3] vertex indices."""


class MeshLibrary(NamedTuple):
    """Meshes split into clusters of adjacent triangles, which are culled as units."""

    positions: Float32Array
    attributes: Float32Array
    triangles: Int32Array
    cluster_ranges: Int32Array
    """[clusters, 4]: start and end of the vertices, then of the triangles."""
    cluster_spheres: Float32Array
    """[clusters, 4]: centre and radius."""
    mesh_ranges: Int32Array
    """[meshes, 2]: start and end of the clusters."""
    mesh_spheres: Float32Array


def pack_meshes(meshes: Sequence[Mesh]) -> MeshLibrary:
    columns: list[list[np.ndarray]] = [[] for _ in MeshLibrary._fields]
    vertex_count = triangle_count = cluster_count = 0
    for mesh in meshes:
        triangles = mesh.triangles[_sort_spatially(mesh.positions[mesh.triangles].mean(1))]
        cluster_indices = np.arange(len(triangles)) // CLUSTER_TRIANGLE_COUNT
        keys, corners = np.unique(
            cluster_indices[:, None] * len(mesh.positions) + triangles, return_inverse=True
        )
        vertex_clusters, vertices = np.divmod(keys, len(mesh.positions))
        cluster_boundaries = np.arange(cluster_indices[-1] + 2)
        vertex_offsets = np.searchsorted(vertex_clusters, cluster_boundaries)
        triangle_offsets = np.searchsorted(cluster_indices, cluster_boundaries) + triangle_count
        positions = mesh.positions[vertices]
        ranges = vertex_offsets[:-1] + vertex_count, vertex_offsets[1:] + vertex_count
        rows: tuple[np.ndarray, ...] = (
            positions,
            mesh.attributes[vertices],
            corners.reshape(-1, 3) + vertex_count,
            np.column_stack([*ranges, triangle_offsets[:-1], triangle_offsets[1:]]),
            _compute_spheres(positions, vertex_offsets),
            np.array([[cluster_count, cluster_count + cluster_boundaries[-1]]]),
            _compute_spheres(positions, vertex_offsets[[0, -1]]),
        )
        for column, row in zip(columns, rows, strict=True):
            column.append(row.astype(np.int32 if row.dtype.kind == "i" else np.float32))
        vertex_count, triangle_count = vertex_count + len(vertices), triangle_offsets[-1]
        cluster_count += cluster_boundaries[-1]
    return MeshLibrary(*map(np.concatenate, columns))


def _sort_spatially(points: Float32Array) -> NDArray[np.intp]:
    """Return the indices that sort `points` along a Morton curve."""
    extent = np.ptp(points, axis=0).max() or 1
    cells = ((points - points.min(0)) / extent * (2**_MORTON_BITS - 1)).astype(np.int64)
    codes = sum((cells >> bit & 1) << 3 * bit for bit in range(_MORTON_BITS)) @ np.array([1, 2, 4])
    return np.argsort(codes, kind="stable")


def _compute_spheres(positions: Float32Array, offsets: NDArray[np.intp]) -> Float32Array:
    starts = offsets[:-1]
    centres = (np.minimum.reduceat(positions, starts) + np.maximum.reduceat(positions, starts)) / 2
    distances = np.linalg.norm(positions - centres.repeat(np.diff(offsets), 0), axis=1)
    return np.column_stack([centres, np.maximum.reduceat(distances, starts)])


def create_quad_mesh(centres: np.ndarray, u_axes: np.ndarray, v_axes: np.ndarray) -> Mesh:
    """Create rectangles from [quads, 3] centres and half edges. Each normal is `v_axis` x `u_axis`."""
    corners = np.array([(-1, -1), (-1, 1), (1, 1), (1, -1)])
    positions = centres[:, None] + corners @ np.stack([u_axes, v_axes], 1)
    normals = np.cross(v_axes, u_axes)
    normals = normals / np.linalg.norm(normals, axis=1, keepdims=True)
    attributes = np.column_stack([normals.repeat(4, 0), np.tile((corners + 1) / 2, (len(centres), 1))])
    triangles = 4 * np.arange(len(centres))[:, None, None] + np.array([(0, 1, 2), (0, 2, 3)])
    return Mesh(
        positions.reshape(-1, 3).astype(np.float32),
        attributes.astype(np.float32),
        triangles.reshape(-1, 3).astype(np.int32),
    )


@cache
def create_cube_mesh(half_size: float) -> Mesh:
    normals = np.concatenate([np.eye(3), -np.eye(3)])
    v_axes = np.where(normals[:, 1:2], (0, 0, 1), (0, 1, 0))
    return create_quad_mesh(half_size * normals, half_size * np.cross(normals, v_axes), half_size * v_axes)

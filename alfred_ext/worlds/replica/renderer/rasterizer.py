"""Rasterize meshes into a buffer of inverse depths and a buffer of triangle ids.

A projection is a [3, 4] matrix from world coordinates to (column * w, row * w, w), where w is the depth
and pixel centres have integer coordinates. Edge functions are evaluated in these homogeneous
coordinates, so triangles that cross the camera's plane need no clipping.

In the kernels, `q` is the projection times a draw's matrix. Each row of `v` is a projected vertex:
(column * w, row * w, w, column, row).
"""

import math

import numpy as np

from alfred_ext.worlds.replica.geometry import Float32Array, FloatArray
from alfred_ext.worlds.replica.kernels import Index, compile_kernel, inline_kernel
from alfred_ext.worlds.replica.renderer.meshes import CLUSTER_TRIANGLE_COUNT, Int32Array, MeshLibrary

TRIANGLE_BITS = 18
"""A triangle id is the draw's index, shifted by this, plus the triangle's index in its mesh."""
BACKGROUND = -1
MESH, MATERIAL, INSTANCE, FLAGS = range(4)
"""The columns of `draws`."""
OPAQUE, TRANSPARENT, LABEL, CASTS_SHADOW, MOVABLE = 1, 2, 4, 8, 16
"""The bits of the `FLAGS` column. Opaque draws appear in every image, transparent ones in the colour image,
and labels in the instance image. A draw that is only a label does not hide a movable one."""

_MIN_DEPTH = 1e-3
_EDGE_TOLERANCE = 1e-5
"""In pixels. A pixel centre on a shared edge is covered by both triangles, never by neither."""


@compile_kernel
def create_projection(eye: FloatArray, axes: FloatArray, focal_length: float, size: int) -> FloatArray:
    """Return the projection for the right, up and forward columns `axes` and `focal_length` in widths."""
    focal_pixels, centre, projection = focal_length * size, (size - 1) / 2, np.zeros((3, 4))
    for i in range(3):
        right, up, forward = axes[i, 0], axes[i, 1], axes[i, 2]
        for row, value in enumerate(
            (focal_pixels * right + centre * forward, centre * forward - focal_pixels * up, forward)
        ):
            projection[row, i] = value
            projection[row, 3] -= value * eye[i]
    return projection


@inline_kernel
def _compute_norm(q: FloatArray, row: int, offset: float) -> float:
    x, y, z = q[row, 0] - offset * q[2, 0], q[row, 1] - offset * q[2, 1], q[row, 2] - offset * q[2, 2]
    return math.sqrt(x * x + y * y + z * z)


@inline_kernel
def _transform_point(q: FloatArray, row: int, points: Float32Array, index: Index) -> float:
    return (
        q[row, 0] * points[index, 0] + q[row, 1] * points[index, 1] + q[row, 2] * points[index, 2] + q[row, 3]
    )


@inline_kernel
def _is_sphere_visible(
    q: FloatArray, spheres: Float32Array, index: int, inverse_depths: Float32Array
) -> bool:
    """Return False if the sphere is outside the frustum, covers no pixel centre or is occluded."""
    size, radius = len(inverse_depths), spheres[index, 3]
    x, y = _transform_point(q, 0, spheres, index), _transform_point(q, 1, spheres, index)
    w = _transform_point(q, 2, spheres, index)
    depth_radius = radius * _compute_norm(q, 2, 0.0)
    if w + depth_radius < _MIN_DEPTH:
        return False
    if w - depth_radius < _MIN_DEPTH:
        return (
            x > -radius * _compute_norm(q, 0, 0.0)
            and y > -radius * _compute_norm(q, 1, 0.0)
            and x - size * w < radius * _compute_norm(q, 0, size)
            and y - size * w < radius * _compute_norm(q, 1, size)
        )
    max_inverse_depth = 1 / (w - depth_radius)
    x, y = x / w, y / w
    half_width = radius * max_inverse_depth * _compute_norm(q, 0, x)
    half_height = radius * max_inverse_depth * _compute_norm(q, 1, y)
    left, right = _find_pixel_range(x - half_width, x + half_width, size)
    top, bottom = _find_pixel_range(y - half_height, y + half_height, size)
    if left < right:
        for row in range(top, bottom):
            visible_count = 0
            for column in range(np.uint32(left), np.uint32(right)):
                visible_count += inverse_depths[row, column] < np.float32(max_inverse_depth)
            if visible_count:
                return True
    return False


@inline_kernel
def _find_pixel_range(low: float, high: float, size: int) -> tuple[int, int]:
    start = math.ceil(min(max(low - _EDGE_TOLERANCE, 0.0), size))
    return start, int(min(max(high + _EDGE_TOLERANCE + 1, 0.0), size))


@inline_kernel
def _find_clipped_extent(v: FloatArray, a: Index, b: Index, c: Index, axis: int) -> tuple[float, float]:
    """Return the column or row range of the part of a triangle that is in front of the camera."""
    low, high = 1e30, -1e30
    for i, j in ((a, b), (b, c), (c, a)):
        if v[i, 2] > _MIN_DEPTH:
            low, high = min(low, v[i, 3 + axis]), max(high, v[i, 3 + axis])
        if (v[i, 2] > _MIN_DEPTH) != (v[j, 2] > _MIN_DEPTH):
            fraction = (_MIN_DEPTH - v[i, 2]) / (v[j, 2] - v[i, 2])
            intersection = (v[i, axis] + fraction * (v[j, axis] - v[i, axis])) / _MIN_DEPTH
            low, high = min(low, intersection), max(high, intersection)
    return low, high


@inline_kernel
def _cross_rows(v: FloatArray, i: Index, j: Index, sign: float) -> tuple[float, float, float]:
    return (
        sign * (v[i, 1] * v[j, 2] - v[i, 2] * v[j, 1]),
        sign * (v[i, 2] * v[j, 0] - v[i, 0] * v[j, 2]),
        sign * (v[i, 0] * v[j, 1] - v[i, 1] * v[j, 0]),
    )


@inline_kernel
def _solve_edge(edge: tuple[float, float, float]) -> tuple[float, float, bool]:
    """Return the edge's column as slope and intercept in the row, and whether it is a left edge."""
    scale = -1 / (edge[0] if abs(edge[0]) > 1e-30 else 1e-30)
    return edge[1] * scale, (edge[2] + _EDGE_TOLERANCE * abs(edge[1])) * scale, scale < 0


@compile_kernel
def rasterize(
    library: MeshLibrary,
    matrices: FloatArray,
    draws: Int32Array,
    flag_mask: int,
    projection: FloatArray,
    near_plane: FloatArray,
    inverse_depths: Float32Array,
    triangle_ids: Int32Array,
) -> None:
    """Add the draws that have a bit of `flag_mask` to two [size, size] buffers. Back faces are culled.

    `near_plane` holds the inverse depth of the clipping plane as coefficients of (column, row, 1).
    """
    size = len(inverse_depths)
    positions, triangles, cluster_ranges = library.positions, library.triangles, library.cluster_ranges
    q, v = np.empty((3, 4)), np.empty((3 * CLUSTER_TRIANGLE_COUNT, 5))
    near_slope = np.float32(near_plane[0])
    for draw in range(len(draws)):
        if not draws[draw, FLAGS] & flag_mask:
            continue
        for i in range(3):
            for j in range(4):
                q[i, j] = projection[i, 3] if j == 3 else 0.0
                for k in range(3):
                    q[i, j] += projection[i, k] * matrices[draw, k, j]
        mesh = draws[draw, MESH]
        if not _is_sphere_visible(q, library.mesh_spheres, mesh, inverse_depths):
            continue
        normal = _cross_rows(q, 1, 2, 1.0)
        sign = -1.0 if q[0, 0] * normal[0] + q[0, 1] * normal[1] + q[0, 2] * normal[2] > 0 else 1.0
        first_cluster, end_cluster = library.mesh_ranges[mesh, 0], library.mesh_ranges[mesh, 1]
        id_offset = (draw << TRIANGLE_BITS) - cluster_ranges[first_cluster, 2]
        for cluster in range(first_cluster, end_cluster):
            if end_cluster - first_cluster > 1 and not _is_sphere_visible(
                q, library.cluster_spheres, cluster, inverse_depths
            ):
                continue
            first_vertex = cluster_ranges[cluster, 0]
            for i in range(cluster_ranges[cluster, 1] - first_vertex):
                vertex = np.uint32(first_vertex + i)
                x, y = _transform_point(q, 0, positions, vertex), _transform_point(q, 1, positions, vertex)
                w = _transform_point(q, 2, positions, vertex)
                scale = 1 / max(w, _MIN_DEPTH)
                v[i, 0], v[i, 1], v[i, 2], v[i, 3], v[i, 4] = x, y, w, x * scale, y * scale
            for triangle in range(
                np.uint32(cluster_ranges[cluster, 2]), np.uint32(cluster_ranges[cluster, 3])
            ):
                a = np.uint32(triangles[triangle, 0] - first_vertex)
                b = np.uint32(triangles[triangle, 1] - first_vertex)
                c = np.uint32(triangles[triangle, 2] - first_vertex)
                if min(v[a, 2], v[b, 2], v[c, 2]) > _MIN_DEPTH:
                    low_x, high_x = min(v[a, 3], v[b, 3], v[c, 3]), max(v[a, 3], v[b, 3], v[c, 3])
                    low_y, high_y = min(v[a, 4], v[b, 4], v[c, 4]), max(v[a, 4], v[b, 4], v[c, 4])
                elif max(v[a, 2], v[b, 2], v[c, 2]) > _MIN_DEPTH:
                    low_x, high_x = _find_clipped_extent(v, a, b, c, 0)
                    low_y, high_y = _find_clipped_extent(v, a, b, c, 1)
                else:
                    continue
                left, right = _find_pixel_range(low_x, high_x, size)
                top, bottom = _find_pixel_range(low_y, high_y, size)
                if (left >= right) | (top >= bottom):
                    continue
                e0 = _cross_rows(v, b, c, sign)
                determinant = v[a, 0] * e0[0] + v[a, 1] * e0[1] + v[a, 2] * e0[2]
                if determinant <= 1e-14:
                    continue
                e1, e2 = _cross_rows(v, c, a, sign), _cross_rows(v, a, b, sign)
                scale = 1 / determinant
                slope = (e0[0] + e1[0] + e2[0]) * scale
                row_slope, intercept = (e0[1] + e1[1] + e2[1]) * scale, (e0[2] + e1[2] + e2[2]) * scale
                edges = (_solve_edge(e0), _solve_edge(e1), _solve_edge(e2))
                triangle_id, slope32 = np.int32(id_offset + np.int64(triangle)), np.float32(slope)
                for row in range(top, bottom):
                    low, high = 0.0, float(size)
                    for edge_slope, edge_intercept, is_left in edges:
                        x = edge_slope * row + edge_intercept
                        low, high = (max(low, x), high) if is_left else (low, min(high, x))
                    left, right = _find_pixel_range(low, high, size)
                    start_inverse_depth = np.float32(slope * left + row_slope * row + intercept)
                    near_plane_start = np.float32(near_plane[0] * left + near_plane[1] * row + near_plane[2])
                    for i in range(right - left):
                        index = np.uint32(row), np.uint64(left + i)
                        inverse_depth = start_inverse_depth + slope32 * np.float32(np.int32(i))
                        max_inverse_depth = near_plane_start + near_slope * np.float32(np.int32(i))
                        if (inverse_depth > inverse_depths[index]) & (inverse_depth < max_inverse_depth):
                            inverse_depths[index], triangle_ids[index] = inverse_depth, triangle_id

"""Ray, distance and overlap queries against oriented boxes, which are [boxes, 4, 4] as in `geometry`."""

import math

import numpy as np
from numpy.typing import NDArray

from alfred_ext.worlds.replica.geometry import FOCAL_LENGTH, FloatArray
from alfred_ext.worlds.replica.kernels import (
    Vector,
    compile_kernel,
    cross,
    dot,
    get_column,
    inline_kernel,
    subtract,
)

NO_HIT = 1e9
_EPSILON = 1e-12


@compile_kernel
def intersect_ray(boxes: FloatArray, index: int, origin: Vector, direction: Vector) -> float:
    """Return the multiple of `direction` at which the ray enters the box. A ray from inside misses."""
    offset, entry_distance, exit_distance = subtract(origin, get_column(boxes, index, 3)), -NO_HIT, NO_HIT
    for column in range(3):
        axis = get_column(boxes, index, column)
        slope = dot(direction, axis)
        inverse_slope = 1 / (slope if abs(slope) > _EPSILON else _EPSILON)
        slab_centre, slab_half_width = (
            -dot(offset, axis) * inverse_slope,
            dot(axis, axis) * abs(inverse_slope),
        )
        entry_distance, exit_distance = (
            max(entry_distance, slab_centre - slab_half_width),
            min(exit_distance, slab_centre + slab_half_width),
        )
    return entry_distance if 0 <= entry_distance <= exit_distance else NO_HIT


@compile_kernel
def cast_ray(boxes: FloatArray, start: int, end: int, origin: Vector, direction: Vector) -> float:
    """Return the nearest hit among `boxes[start:end]`, or `NO_HIT`."""
    nearest_hit = NO_HIT
    for index in range(start, end):
        nearest_hit = min(nearest_hit, intersect_ray(boxes, index, origin, direction))
    return nearest_hit


@compile_kernel
def measure_distance(boxes: FloatArray, index: int, point: Vector) -> float:
    """Return the distance from `point` to `boxes[index]`, which is 0 inside it."""
    offset, squared_distance = subtract(point, get_column(boxes, index, 3)), 0.0
    for column in range(3):
        axis = get_column(boxes, index, column)
        length = math.sqrt(dot(axis, axis)) + _EPSILON
        squared_distance += max(abs(dot(offset, axis)) / length - length, 0.0) ** 2
    return math.sqrt(squared_distance)


@compile_kernel
def measure_distances(boxes: FloatArray, points: FloatArray) -> FloatArray:
    """Return the distance matrix, [points, boxes]."""
    distances = np.empty((len(points), len(boxes)))
    for row, point in enumerate(points):
        for index in range(len(boxes)):
            distances[row, index] = measure_distance(boxes, index, (point[0], point[1], point[2]))
    return distances


@compile_kernel
def measure_axis_distance(boxes: FloatArray, x: float, z: float, bottom: float, top: float) -> float:
    """Return the distance from a vertical segment to the nearest box. It is exact for upright boxes."""
    min_distance = NO_HIT
    for index in range(len(boxes)):
        y = min(max(boxes[index, 1, 3], bottom), top)
        min_distance = min(min_distance, measure_distance(boxes, index, (x, y, z)))
    return min_distance


@inline_kernel
def _measure_radius(boxes: FloatArray, index: int, axis: Vector) -> float:
    radius = 0.0
    for column in range(3):
        radius += abs(dot(get_column(boxes, index, column), axis))
    return radius


@compile_kernel
def are_boxes_overlapping(
    first_boxes: FloatArray, i: int, second_boxes: FloatArray, j: int, tolerance: float
) -> bool:
    """Return whether boxes `i` and `j` penetrate by more than `tolerance` (separating axis test)."""
    offset = subtract(get_column(first_boxes, i, 3), get_column(second_boxes, j, 3))
    for axis_index in range(15):
        if axis_index < 3:
            axis = get_column(first_boxes, i, axis_index)
        elif axis_index < 6:
            axis = get_column(second_boxes, j, axis_index - 3)
        else:
            axis = cross(
                get_column(first_boxes, i, axis_index % 3), get_column(second_boxes, j, axis_index // 3 - 2)
            )
        length = math.sqrt(dot(axis, axis))
        radius_sum = _measure_radius(first_boxes, i, axis) + _measure_radius(second_boxes, j, axis)
        if length > _EPSILON and abs(dot(offset, axis)) > radius_sum - tolerance * length:
            return False
    return True


@compile_kernel
def find_overlaps(queries: FloatArray, boxes: FloatArray, tolerance: float) -> NDArray[np.bool_]:
    """Return a mask of the `boxes` that overlap any of `queries`."""
    overlaps = np.zeros(len(boxes), np.bool_)
    for i in range(len(queries)):
        for j in range(len(boxes)):
            overlaps[j] = overlaps[j] or are_boxes_overlapping(queries, i, boxes, j, tolerance)
    return overlaps


@compile_kernel
def is_in_view(camera: FloatArray, point: Vector) -> bool:
    """Return whether `point` is inside the view frustum of the pose `camera`."""
    offset = subtract(point, (camera[0, 3], camera[1, 3], camera[2, 3]))
    right = dot(offset, (camera[0, 0], camera[1, 0], camera[2, 0]))
    up = dot(offset, (camera[0, 1], camera[1, 1], camera[2, 1]))
    forward = dot(offset, (camera[0, 2], camera[1, 2], camera[2, 2]))
    return 2 * FOCAL_LENGTH * max(abs(right), abs(up)) < forward


@compile_kernel
def is_any_point_visible(
    camera: FloatArray,
    points: FloatArray,
    colliders: FloatArray,
    start: int,
    end: int,
    volumes: FloatArray,
    tolerance: float,
) -> bool:
    """Return whether a ray to a point in view reaches it, `colliders[start:end]` or `volumes` unoccluded.

    Another collider occludes a ray only if it is hit more than `tolerance` earlier.
    """
    eye = camera[0, 3], camera[1, 3], camera[2, 3]
    for row in points:
        point = row[0], row[1], row[2]
        if is_in_view(camera, point):
            ray = subtract(point, eye)
            target_hit = min(
                cast_ray(colliders, start, end, eye, ray), cast_ray(volumes, 0, len(volumes), eye, ray), 1.0
            )
            occluder_hit = min(
                cast_ray(colliders, 0, start, eye, ray), cast_ray(colliders, end, len(colliders), eye, ray)
            )
            if occluder_hit > target_hit - tolerance / math.sqrt(dot(ray, ray)):
                return True
    return False

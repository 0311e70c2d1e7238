"""Add the surfaces on which items are placed to receptacles.

In 1.0.1 many counters, shelves and cabinet floors are static geometry, not meshes of the receptacle.
ALFRED's version draws an invisible surface over them, so that they have the receptacle's instance id.
"""

import numpy as np

from alfred_ext.worlds.replica.catalogue import OPENABLE_FURNITURE
from alfred_ext.worlds.replica.geometry import FloatArray, compute_bounds, transform_points
from alfred_ext.worlds.replica.kernels import compile_kernel
from alfred_ext.worlds.replica.renderer.meshes import Mesh
from alfred_ext.worlds.replica.renderer.rasterizer import FLAGS, LABEL, MESH, OPAQUE
from alfred_ext.worlds.replica.rooms import Placement, Shape
from alfred_ext.worlds.replica.scene_import.assets import AssetLibrary
from alfred_ext.worlds.replica.scene_import.box_cover import cover_with_boxes
from alfred_ext.worlds.replica.scene_import.models import collect_triangles

_MIN_NORMAL_Y = 0.7
_SLAB_HALF_HEIGHT = 0.07
"""The maximum distance between a receptacle's surface and the bottom of its box, in metres."""
_SLAB_MARGIN, _COUNTER_MARGIN, _INTERIOR_MARGIN = 0.06, 0.15, 0.06
"""The distance by which a surface extends beyond the sides of its box, in metres."""
_SURFACE_OFFSET = 0.002
_MAX_OWN_AREA_RATIO = 0.5
_BOX_COUNT = 10


def add_receptacle_surfaces(structure: Shape, furniture: list[Placement], assets: AssetLibrary) -> None:
    """Add to each receptacle a label-only copy of the other objects' surface under its boxes."""
    static_triangles = _collect_opaque_triangles(np.eye(4), structure, assets)
    triangles_by_object = {
        placement: _collect_opaque_triangles(placement.pose, placement.model.shapes[0], assets)
        for placement in furniture
    }
    for placement in furniture:
        if not placement.model.is_receptacle or placement.model.attachment:
            continue
        # A counter's surface does not cover the sink that is set into it, nor a cabinet's the drawers.
        supporting_triangles = [
            triangles_by_object[other_placement]
            for other_placement in furniture
            if other_placement is not placement
            and placement.type != "CounterTop"
            and other_placement.type not in OPENABLE_FURNITURE
        ]
        surface = _select_surface(placement, np.concatenate([static_triangles, *supporting_triangles]))
        own_area = _compute_area(_select_surface(placement, triangles_by_object[placement]))
        if own_area < _MAX_OWN_AREA_RATIO * _compute_area(surface):
            _add_surface(placement, surface, assets)


def _select_surface(receptacle: Placement, triangles: FloatArray) -> FloatArray:
    """Return the parts of `triangles` that form a cabinet's interior, or any other receptacle's floor."""
    parts = [triangles[:0]]
    for box in receptacle.pose @ receptacle.model.shapes[0].receptacle_boxes:
        half_sizes, region = np.linalg.norm(box[:3, :3], axis=0), box.copy()
        if receptacle.type == "Cabinet":
            region[:3, :3] *= 1 + _INTERIOR_MARGIN / half_sizes
            part = _clip_to_box(triangles, region)
            parts.append(part[(_compute_normals(part) * (box[:3, 3] - part[:, 0])).sum(1) > 0])
        else:
            margin = _COUNTER_MARGIN if receptacle.type == "CounterTop" else _SLAB_MARGIN
            region[:3, 3] -= box[:3, 1]
            region[:3, :3] *= (half_sizes * (1, 0, 1) + (margin, _SLAB_HALF_HEIGHT, margin)) / half_sizes
            part = _clip_to_box(triangles, region)
            parts.append(part[_compute_normals(part)[:, 1] > _MIN_NORMAL_Y])
    return np.concatenate(parts)


def _add_surface(receptacle: Placement, surface: FloatArray, assets: AssetLibrary) -> None:
    surface = transform_points(
        np.linalg.inv(receptacle.pose), surface + _SURFACE_OFFSET * _compute_normals(surface)[:, None]
    )
    positions = surface.reshape(-1, 3).astype(np.float32)
    triangles = np.arange(len(positions), dtype=np.int32).reshape(-1, 3)
    mesh = assets.add_mesh(Mesh(positions, np.zeros((len(positions), 5), np.float32), triangles))
    boxes = cover_with_boxes(surface, _BOX_COUNT)
    for shape in set(receptacle.model.shapes.values()):
        shape.draws = np.concatenate([shape.draws, np.array([[mesh, 0, 0, LABEL]], np.int32)])
        shape.draw_matrices = np.concatenate([shape.draw_matrices, np.eye(4)[None]])
        shape.label_boxes = np.concatenate([shape.label_boxes, boxes])


def _compute_cross_products(triangles: FloatArray) -> FloatArray:
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])


def _compute_normals(triangles: FloatArray) -> FloatArray:
    products = _compute_cross_products(triangles)
    return products / (np.linalg.norm(products, axis=1, keepdims=True) + 1e-20)


def _compute_area(triangles: FloatArray) -> float:
    return np.linalg.norm(_compute_cross_products(triangles), axis=1).sum() / 2


def _collect_opaque_triangles(pose: FloatArray, shape: Shape, assets: AssetLibrary) -> FloatArray:
    is_opaque = shape.draws[:, FLAGS] & OPAQUE > 0
    return collect_triangles(assets, pose @ shape.draw_matrices[is_opaque], shape.draws[is_opaque, MESH])


def _clip_to_box(triangles: FloatArray, box: FloatArray) -> FloatArray:
    local_triangles = transform_points(
        np.linalg.inv(box), triangles[_find_near_triangles(triangles, *compute_bounds(box[None]))]
    )
    for normal in (*np.eye(3), *-np.eye(3)) if len(local_triangles) else ():
        local_triangles = _clip_triangles(local_triangles, 1 - local_triangles @ normal)
    return transform_points(box, local_triangles)


@compile_kernel
def _find_near_triangles(triangles: FloatArray, low: FloatArray, high: FloatArray) -> np.ndarray:
    """Return whether each triangle's bounds intersect the bounds `low` and `high`."""
    is_near = np.ones(len(triangles), np.bool_)
    for index in range(len(triangles)):
        for axis in range(3):
            values = triangles[index, 0, axis], triangles[index, 1, axis], triangles[index, 2, axis]
            is_near[index] &= (min(values) < high[axis]) & (max(values) > low[axis])
    return is_near


def _clip_triangles(triangles: FloatArray, distances: FloatArray) -> FloatArray:
    """Return the parts of `triangles` where `distances`, [triangles, 3], interpolate to a positive value."""
    inside_counts = (distances > 0).sum(1)
    parts = [triangles[inside_counts == 3]]
    for inside_count in (1, 2):
        rows = np.flatnonzero(inside_counts == inside_count)[:, None]
        # Rotate each triangle so that its first corner is the only one on its side of the plane.
        isolated_corners = ((distances[rows[:, 0]] > 0) == (inside_count == 1)).argmax(1)
        order = rows, (isolated_corners[:, None] + np.arange(3)) % 3
        (a, b, c), (distance_a, distance_b, distance_c) = (
            triangles[order].swapaxes(0, 1),
            distances[order].T[..., None],
        )
        point_ab, point_ac = (
            a + (b - a) * distance_a / (distance_a - distance_b),
            a + (c - a) * distance_a / (distance_a - distance_c),
        )
        corners = (
            [(a, point_ab, point_ac)] if inside_count == 1 else [(point_ab, b, c), (point_ab, c, point_ac)]
        )
        parts += [np.stack(triangle, 1) for triangle in corners]
    return np.concatenate(parts)

"""Extract faucets, which are static geometry or part of a sink in 1.0.1 but separate objects in ALFRED."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from alfred_ext.worlds.replica.catalogue import BASINS
from alfred_ext.worlds.replica.geometry import (
    FloatArray,
    compute_bounds,
    create_box,
    create_matrix,
    transform_points,
)
from alfred_ext.worlds.replica.objects import format_object_id, parse_object_position
from alfred_ext.worlds.replica.renderer.meshes import Mesh
from alfred_ext.worlds.replica.renderer.rasterizer import MESH
from alfred_ext.worlds.replica.rooms import ON, Model, Placement, Shape
from alfred_ext.worlds.replica.scene_import.assets import AssetLibrary
from alfred_ext.worlds.replica.scene_import.box_cover import cover_with_boxes
from alfred_ext.worlds.replica.scene_import.models import collect_triangles
from alfred_ext.worlds.replica.scene_import.scene_graph import SceneGraph

_FAUCET_REGION = np.array([(-0.3, -0.3, -0.3), (0.3, 0.45, 0.3)])
"""The bounds of all parts of a faucet, relative to its position."""
_BASIN_REGION = _FAUCET_REGION * (1.7, 1, 1.7)
"""The search bounds relative to the top of a basin, if its faucet's position is unknown."""
_SAME_FAUCET_DISTANCE, _BASIN_DISTANCE = 0.45, 0.8
_MIN_TOP_HEIGHT = 0.1
"""The minimum height of a part's top above the basin's floor. A lower part is the drain."""
_BOX_COUNT = 12
_HOST_TYPES = ("Sink", "Bathtub", "CounterTop")
_FAUCET_NAME_PATTERN = re.compile(r"faucet|(?<![a-z])taps?(?![a-z])|sinktap", re.IGNORECASE)


def extract_faucets(
    graph: SceneGraph, known_ids: set[str], structure: Shape, furniture: list[Placement], assets: AssetLibrary
) -> list[Placement]:
    """Move each faucet's connected parts from `structure` and `furniture` into a model of their own.

    A faucet is found by ALFRED's id, else by a game object's name, else above a sink's basin.
    """
    basins = {
        placement: compute_bounds(placement.pose @ boxes)
        for placement in furniture
        if placement.type in BASINS and len(boxes := placement.model.shapes[0].receptacle_boxes)
    }
    regions = {
        object_id: _FAUCET_REGION for object_id in sorted(known_ids) if object_id.startswith("Faucet|")
    }
    nodes = (node for node in graph.root.iterate_active() if _FAUCET_NAME_PATTERN.search(node.name))
    candidates = [(node.matrix[:3, 3], _FAUCET_REGION, _SAME_FAUCET_DISTANCE) for node in nodes] + [
        (np.insert((low + high)[::2] / 2, 1, high[1]), _BASIN_REGION, _BASIN_DISTANCE)
        for basin, (low, high) in basins.items()
        if basin.type == "SinkBasin"
    ]
    for position, region, distance in candidates:
        if all(np.linalg.norm(parse_object_position(other_id) - position) > distance for other_id in regions):
            regions[format_object_id("Faucet", position)] = region
    sources = [(np.eye(4), structure)]
    sources += [
        (placement.pose, placement.model.shapes[0])
        for placement in furniture
        if placement.type in _HOST_TYPES
    ]
    faucets = []
    for faucet_id, region in regions.items():
        position = parse_object_position(faucet_id)
        nearest_basin = min(
            basins.values(), key=lambda box: np.linalg.norm(position.clip(*box) - position), default=None
        )
        min_top = nearest_basin[0][1] + _MIN_TOP_HEIGHT - position[1] if nearest_basin else 0
        local_sources = [(create_matrix(-position) @ pose, shape) for pose, shape in sources]
        model = _create_model(_extract_parts(local_sources, region, min_top, assets), assets)
        # A faucet that only ALFRED has gets its model from `fit_models`.
        if len(model.shapes[0].draws) or faucet_id in known_ids:
            faucets.append(Placement(faucet_id, model, create_matrix(position)))
    return faucets


def _extract_parts(
    sources: Sequence[tuple[FloatArray, Shape]], region: FloatArray, min_top: float, assets: AssetLibrary
) -> Shape:
    matrices, draws = [], []
    for pose, shape in sources:
        is_kept = np.ones(len(shape.draws), bool)
        for index, draw in enumerate(shape.draws):
            matrix, mesh = pose @ shape.draw_matrices[index], assets.meshes[draw[MESH]]
            is_faucet = _select_triangles(mesh, matrix, region, min_top)
            if is_faucet.any():
                matrices.append(matrix)
                draws.append([assets.add_mesh(replace(mesh, triangles=mesh.triangles[is_faucet])), *draw[1:]])
                is_kept[index] = not is_faucet.all()
                if is_kept[index]:
                    draw[MESH] = assets.add_mesh(replace(mesh, triangles=mesh.triangles[~is_faucet]))
        shape.draws, shape.draw_matrices = shape.draws[is_kept], shape.draw_matrices[is_kept]
    return Shape(
        draw_matrices=np.reshape(matrices, (-1, 4, 4)), draws=np.array(draws, np.int32).reshape(-1, 4)
    )


def _create_model(shape: Shape, assets: AssetLibrary) -> Model:
    triangles = collect_triangles(assets, shape.draw_matrices, shape.draws[:, MESH])
    shape.colliders = cover_with_boxes(triangles, _BOX_COUNT)
    shape.visibility_points = shape.colliders[:, :3, 3]
    bounding_box = create_box(*compute_bounds(shape.colliders)) if len(triangles) else np.zeros((4, 4))
    return Model({0: shape, ON: shape}, bounding_box)


def _select_triangles(mesh: Mesh, matrix: FloatArray, region: FloatArray, min_top: float) -> np.ndarray:
    """Return a mask of the triangles of connected parts that are within `region` and exceed `min_top`."""
    points = transform_points(matrix, mesh.positions)
    is_inside = ((points > region[0]) & (points < region[1])).all(1)
    if not is_inside.any():
        return np.zeros(len(mesh.triangles), bool)
    _, welded_indices = np.unique(points.round(4), axis=0, return_inverse=True)
    corners = welded_indices[mesh.triangles]
    edges = coo_array(
        (np.ones(corners.size), (corners.ravel(), np.roll(corners, 1, 1).ravel())), (len(points),) * 2
    )
    labels = connected_components(edges, directed=False)[1][welded_indices]
    selected_labels = np.setdiff1d(labels[points[:, 1] > min_top], labels[~is_inside])
    return np.isin(labels[mesh.triangles[:, 0]], selected_labels)

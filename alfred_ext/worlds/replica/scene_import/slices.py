"""The slices of the five sliceable foods. 1.0.1 has their meshes, but assembles only the apple's."""

import re
from functools import cached_property

import numpy as np

from alfred_ext.core.console import log_message
from alfred_ext.worlds.replica.geometry import FloatArray, create_box, create_matrix, create_visibility_points
from alfred_ext.worlds.replica.renderer.rasterizer import CASTS_SHADOW, MATERIAL, MESH, OPAQUE
from alfred_ext.worlds.replica.rooms import Model, Placement, Shape
from alfred_ext.worlds.replica.scene_import.assets import AssetLibrary
from alfred_ext.worlds.replica.scene_import.models import ModelBuilder, collect_triangles
from alfred_ext.worlds.replica.scene_import.scene_graph import Node
from alfred_ext.worlds.replica.scene_import.serialization import Fields

_SLICE_GAP, _BOUNDING_MARGIN = 0.0022, 0.0014
"""The gap between slices and the margin around each, in metres: the means in later versions of AI2-THOR."""
_PREFAB_DIRECTORY = "unity/Assets/Physics/SimObjsPhysics/Kitchen Objects"
_APPLE_PREFAB_PATTERN = re.compile(rf"{_PREFAB_DIRECTORY}/Apple/Prefabs/Apple\d+\.prefab")
_SLICE_PREFAB_PATTERN = re.compile(rf"{_PREFAB_DIRECTORY}/(?!Apple)\w+/SourcePrefabs/\w+_slice_\d+\.prefab")

MeshKey = tuple[str, int]


class SliceBuilder:
    def __init__(self, assets: AssetLibrary) -> None:
        self._assets, self._project = assets, assets.project

    def build_slices(self, unsliced_node: Node, model: Model) -> list[Placement]:
        """Build the slices of `unsliced_node`, named as in ALFRED's ids: `TomatoSliced_0` and so on."""
        food_type = unsliced_node.object_type
        parts = (
            self._load_apple(unsliced_node)
            if food_type == "Apple"
            else self._stack_slices(unsliced_node, model.shapes[0])
        )
        return [Placement(f"{food_type}Sliced_{index}", *part) for index, part in enumerate(parts)]

    @cached_property
    def _sliced_apple_paths(self) -> dict[MeshKey, str]:
        """The path of each sliced apple's prefab, by the unsliced apple's mesh."""
        return {
            mesh: path.replace("Prefabs/Apple", "Prefabs/AppleSliced")
            for path in filter(_APPLE_PREFAB_PATTERN.fullmatch, self._project.entries)
            for mesh in self._project.load_graph(path).root.list_meshes()
        }

    @cached_property
    def _slice_materials(self) -> dict[MeshKey, list[Fields]]:
        """The materials by slice mesh. No scene uses these prefabs, so a partial checkout may lack them."""
        paths = list(filter(_SLICE_PREFAB_PATTERN.fullmatch, self._project.entries))
        if missing_paths := [path for path in paths if not (self._project.root / path).exists()]:
            log_message(
                f"{len(missing_paths)} prefabs of slices are missing, "
                f"such as {self._project.root / missing_paths[0]}. "
                "Those slices get the material of the whole food."
            )
        return {
            node.list_meshes()[0]: renderer["m_Materials"]
            for path in sorted(set(paths) - set(missing_paths))
            for node in self._project.load_graph(path).root.iterate_active()
            if (renderer := node.get_component("MeshRenderer"))
        }

    def _load_apple(self, unsliced_node: Node) -> list[tuple[Model, FloatArray]]:
        graph = self._project.load_graph(self._sliced_apple_paths[unsliced_node.list_meshes()[0]])
        (root,), builder = graph.root.children, ModelBuilder(graph, self._assets)
        nodes = sorted(root.children, key=lambda node: node.name)
        return [(builder.build_model(node), np.linalg.inv(root.pose) @ node.pose) for node in nodes]

    def _stack_slices(self, unsliced_node: Node, unsliced_shape: Shape) -> list[tuple[Model, FloatArray]]:
        """Arrange the slices along the z axis of `unsliced_node`, starting at its positive end."""
        guid, file_id = unsliced_node.list_meshes()[0]
        names = self._assets.read_mesh_names(guid)
        stem = re.escape(names[file_id].removesuffix("_mesh"))
        matches = {key: re.fullmatch(rf"{stem}_slice_(\d+)(_mesh)?", name) for key, name in names.items()}
        low, high = self._measure_shape(unsliced_shape)
        parts, end = [], high[2]
        for _, slice_id in sorted((int(match[1]), key) for key, match in matches.items() if match):
            shape = self._create_slice_shape((guid, slice_id), unsliced_shape)
            slice_low, slice_high = self._measure_shape(shape)
            half_size = (slice_high - slice_low) / 2
            shape.draw_matrices = create_matrix(-slice_low - half_size) @ shape.draw_matrices
            shape.colliders = create_box(-half_size, half_size)[None]
            shape.visibility_points = create_visibility_points(shape.colliders[0])
            bounding_box = create_box(-half_size - _BOUNDING_MARGIN, half_size + _BOUNDING_MARGIN)
            position = *((low + high) / 2)[:2], end - half_size[2]
            parts.append((Model({0: shape}, bounding_box), create_matrix(position)))
            end -= 2 * half_size[2] + _SLICE_GAP
        return parts

    def _create_slice_shape(self, key: MeshKey, unsliced_shape: Shape) -> Shape:
        meshes = self._assets.load_mesh({"guid": key[0], "fileID": key[1]})
        materials = list(map(self._assets.load_material, self._slice_materials.get(key, ())))
        materials += [unsliced_shape.draws[0, MATERIAL]] * len(meshes)
        draws = [(*pair, 0, OPAQUE | CASTS_SHADOW) for pair in zip(meshes, materials, strict=False)]
        return Shape(draw_matrices=np.tile(np.eye(4), (len(draws), 1, 1)), draws=np.array(draws, np.int32))

    def _measure_shape(self, shape: Shape) -> tuple[FloatArray, FloatArray]:
        triangles = collect_triangles(self._assets, shape.draw_matrices, shape.draws[:, MESH])
        return triangles.min((0, 1)), triangles.max((0, 1))

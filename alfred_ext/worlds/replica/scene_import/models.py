"""Convert the game objects of a scene graph into shapes and models."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from alfred_ext.worlds.replica.catalogue import BASINS, OPENABLE_FURNITURE
from alfred_ext.worlds.replica.geometry import (
    FloatArray,
    compute_bounds,
    create_box,
    create_matrix,
    create_rotation,
    transform_points,
)
from alfred_ext.worlds.replica.renderer.rasterizer import CASTS_SHADOW, LABEL, MESH, OPAQUE, TRANSPARENT
from alfred_ext.worlds.replica.renderer.shader import CUTOUT_MODE, FADE_MODE, MIRROR_MODE, OPAQUE_MODE
from alfred_ext.worlds.replica.rooms import LIGHT_COLUMN_COUNT, ON, OPEN, Attachment, Model, Shape
from alfred_ext.worlds.replica.scene_import.assets import AssetLibrary
from alfred_ext.worlds.replica.scene_import.box_cover import cover_with_boxes
from alfred_ext.worlds.replica.scene_import.scene_graph import (
    ATTACHMENT_SCRIPT,
    DOOR_SCRIPT,
    OBJECT_TYPES,
    SIMULATED_OBJECT_SCRIPT,
    SWITCH_SCRIPT,
    Node,
    SceneGraph,
)
from alfred_ext.worlds.replica.scene_import.serialization import Fields, read_integers, read_vector

_SIMULATED_LAYER, _AGENT_LAYER = 8, 10
_RECEPTACLE_PROPERTY = 7
_SLIDE_MOVEMENT = 0
_TOGGLEABLE_TYPES = frozenset({"DeskLamp", "FloorLamp", "Microwave"})
"""The types that ALFRED toggles, although not all of them have a switch in 1.0.1."""
_SHADOWS_ONLY = 3
_LABEL_BOX_COUNT, _COLLIDER_BOX_COUNT, _STRUCTURE_BOX_COUNT = 24, 64, 200
_ROUND_COLLIDER_SCALE = 0.85
"""A sphere or capsule becomes a box of about its volume."""


class _StateOverrides(NamedTuple):
    """How a state differs from the saved scene."""

    local_matrices: Mapping[Node, FloatArray]
    materials: Mapping[Node, list[Fields]]
    is_active: Mapping[Node, bool]


def collect_triangles(assets: AssetLibrary, matrices: FloatArray, mesh_indices: np.ndarray) -> FloatArray:
    """Return the triangles of the meshes transformed by `matrices`, as [triangles, 3, 3]."""
    meshes = (assets.meshes[index] for index in mesh_indices)
    parts = (
        transform_points(matrix, mesh.positions)[mesh.triangles[:, :: -1 if np.linalg.det(matrix) < 0 else 1]]
        for matrix, mesh in zip(matrices, meshes, strict=True)
    )
    return np.concatenate([np.empty((0, 3, 3)), *parts])


class ModelBuilder:
    def __init__(self, graph: SceneGraph, assets: AssetLibrary) -> None:
        self._graph, self._assets = graph, assets

    def build_structure(self, bounds: tuple[FloatArray, FloatArray]) -> Shape:
        """Build the shape of all static geometry. Mesh colliders outside `bounds` are omitted."""
        switched_lights = {
            light
            for node in self._graph.root.iterate_active()
            if (switch := node.get_component(SWITCH_SCRIPT))
            for light in self._graph.get_nodes(switch.get("LightSources"))
        }
        state = _StateOverrides({}, {}, dict.fromkeys(switched_lights, False))
        shape = self._build_shape(self._graph.root, np.eye(4), state, [])
        triangles = self._collect_collision_triangles(self._graph.root, np.eye(4), state)
        cover_boxes = cover_with_boxes(triangles, _STRUCTURE_BOX_COUNT, bounds)
        shape.colliders = np.concatenate([shape.colliders, cover_boxes])
        return shape

    def build_model(self, node: Node) -> Model:
        """Build the model of a simulated object, in the frame of `node.pose`."""
        fields, to_local = node.get_component(SIMULATED_OBJECT_SCRIPT) or {}, np.linalg.inv(node.pose)
        door, switch = node.get_component(DOOR_SCRIPT), node.get_component(SWITCH_SCRIPT)
        shapes = {}
        for state_bits in range((OPEN | ON) + 1):
            if (door or not state_bits & OPEN) and (switch or not state_bits & ON):
                state = self._create_state(node, state_bits)
                shapes[state_bits] = self._build_object_shape(node, to_local, state)
        if node.object_type in _TOGGLEABLE_TYPES and not switch:
            shapes |= {state_bits | ON: shape for state_bits, shape in shapes.items()}
        initial_state = OPEN * int(door["isOpen"] if door else 0) | ON * int(switch["isOn"] if switch else 0)
        if node.object_type == "Box":  # ALFRED can close a box's flaps, which 1.0.1 does not have.
            shapes[OPEN], initial_state = shapes[0], OPEN
        if node.object_type in OPENABLE_FURNITURE:  # A few were saved open, and all start closed in ALFRED.
            initial_state = 0
        boxes = self._collect_boxes(self._graph.get_nodes([fields["BoundingBox"]]), to_local, {})
        if not len(boxes):
            shape = shapes[initial_state]
            boxes = np.concatenate([shape.colliders, shape.label_boxes])
            boxes = boxes if len(boxes) else shape.receptacle_boxes
            boxes = create_box(*compute_bounds(boxes))[None] if len(boxes) else np.zeros((1, 4, 4))
        attachment = None
        script = node.get_component(ATTACHMENT_SCRIPT)
        if script and (point := self._graph.get_node(script["attachPoint"])):
            type_numbers = read_integers(script["SpecificTypes"])
            types = [OBJECT_TYPES[type_number] for type_number in type_numbers if type_number in OBJECT_TYPES]
            attachment = Attachment(to_local @ point.pose, types)
        is_receptacle = _RECEPTACLE_PROPERTY in read_integers(fields["SecondaryProperties"])
        return Model(shapes, boxes[0], initial_state, is_receptacle, attachment)

    def _create_state(self, node: Node, state_bits: int) -> _StateOverrides:
        local_matrices: dict[Node, FloatArray] = {}
        materials, is_active = {}, {}
        if (door := node.get_component(DOOR_SCRIPT)) and bool(state_bits & OPEN) != bool(int(door["isOpen"])):
            values_key = "openPositions" if state_bits & OPEN else "closedPositions"
            local_matrices |= self._move_parts(door, values_key)
        if switch := node.get_component(SWITCH_SCRIPT):
            prefix = "On" if state_bits & ON else "Off"
            local_matrices |= self._move_parts(switch, f"{prefix}Positions")
            lights = self._graph.get_nodes(switch.get("LightSources"))
            is_active = dict.fromkeys(lights, bool(state_bits & ON))
            for swap in switch.get("MaterialSwapObjects") or ():
                if target := self._graph.get_node(swap.get("MyObject")):
                    materials[target] = swap.get(f"{prefix}Materials") or []
        return _StateOverrides(local_matrices, materials, is_active)

    def _move_parts(self, script: Fields, values_key: str) -> dict[Node, FloatArray]:
        matrices = {}
        for reference, value in zip(script["MovingParts"] or (), script[values_key] or (), strict=False):
            if part := self._graph.get_node(reference):
                x, y, z = (float(value.get(axis, 0)) for axis in "xyz")
                if int(script["movementType"]) == _SLIDE_MOVEMENT:
                    matrices[part] = part.compose_local_matrix(position=np.array([x, y, z]))
                else:
                    matrices[part] = part.compose_local_matrix(rotation=create_rotation(y, x, z))
        return matrices

    def _build_object_shape(self, node: Node, to_local: FloatArray, state: _StateOverrides) -> Shape:
        fields, local_overrides = node.get_component(SIMULATED_OBJECT_SCRIPT) or {}, state.local_matrices
        # A light switch also controls the room's lights, which are not among its descendants.
        lights = [
            light for light, is_on in state.is_active.items() if is_on and not _find_object_ancestor(light)
        ]
        shape = self._build_shape(node, to_local, state, lights)
        triangles = self._collect_collision_triangles(node, to_local, state)
        shape.colliders = np.concatenate([shape.colliders, cover_with_boxes(triangles, _COLLIDER_BOX_COUNT)])
        if not len(shape.colliders):  # The structure's colliders cover it.
            triangles = collect_triangles(self._assets, shape.draw_matrices, shape.draws[:, MESH])
            shape.label_boxes = cover_with_boxes(triangles, _LABEL_BOX_COUNT)
        if node.object_type in BASINS:
            self._add_basin_label(node, to_local, shape)
        points = [
            (to_local @ point.compute_matrix(local_overrides))[:3, 3]
            for point in self._graph.get_nodes(fields["VisibilityPoints"])
        ]
        shape.visibility_points = np.reshape(points, (-1, 3))
        triggers = self._graph.get_nodes(fields["ReceptacleTriggerBoxes"])
        shape.receptacle_boxes = self._collect_boxes(triggers, to_local, local_overrides)
        return shape

    def _add_basin_label(self, basin: Node, to_local: FloatArray, shape: Shape) -> None:
        """Add the basin's flat box to `shape`. It is visible only in instance images."""
        for node in basin.iterate_active():
            if mesh_filter := node.get_component("MeshFilter"):
                for mesh in self._assets.load_mesh(mesh_filter["m_Mesh"]):
                    shape.draws = np.concatenate([shape.draws, np.array([[mesh, 0, 0, LABEL]], np.int32)])
                    shape.draw_matrices = np.concatenate([shape.draw_matrices, [to_local @ node.matrix]])

    def _iterate_components(
        self, object_node: Node, state: _StateOverrides, extra_roots: list[Node]
    ) -> Iterator[tuple[Node, str, Fields]]:
        """Yield the enabled components of active nodes under `object_node`, except nested objects."""
        pending_nodes = [object_node, *extra_roots]
        for node in pending_nodes:
            for name, fields in node.components:
                if int(fields.get("m_Enabled", 1)):
                    yield node, name, fields
            pending_nodes += [
                child
                for child in node.children
                if state.is_active.get(child, child.is_active)
                and child.layer != _AGENT_LAYER
                and child.object_type is None
            ]

    def _build_shape(
        self, object_node: Node, to_local: FloatArray, state: _StateOverrides, extra_roots: list[Node]
    ) -> Shape:
        colliders, matrices, draws, lights = [], [], [], []
        for node, name, fields in self._iterate_components(object_node, state, extra_roots):
            is_simulated = node.layer == _SIMULATED_LAYER or object_node is self._graph.root
            if name in _COLLIDER_READERS and is_simulated and not int(fields["m_IsTrigger"]):
                colliders.append(to_local @ _compute_collider_box(node, name, fields, state.local_matrices))
            elif name == "MeshRenderer":
                materials = state.materials.get(node) or fields["m_Materials"]
                for draw in self._list_draws(node, fields, materials):
                    matrices.append(to_local @ node.compute_matrix(state.local_matrices))
                    draws.append(draw)
            elif name == "Light":
                lights.append(_convert_light(fields, to_local @ node.pose))
        return Shape(
            colliders=np.reshape(colliders, (-1, 4, 4)),
            draw_matrices=np.reshape(matrices, (-1, 4, 4)),
            draws=np.reshape(draws, (-1, 4)).astype(np.int32),
            lights=np.reshape(lights, (-1, LIGHT_COLUMN_COUNT)),
        )

    def _list_draws(
        self, node: Node, renderer: Fields, materials: list[Fields] | None
    ) -> Iterator[list[int]]:
        if mesh_filter := node.get_component("MeshFilter"):
            meshes = self._assets.load_mesh(mesh_filter["m_Mesh"])
            for mesh, reference in zip(meshes, materials or (), strict=False):
                material = self._assets.load_material(reference)
                mode, shadows = self._assets.materials[material]["mode"], int(renderer["m_CastShadows"])
                flags = OPAQUE if mode in (OPAQUE_MODE, MIRROR_MODE) else TRANSPARENT | LABEL
                if mode == FADE_MODE and not _find_object_ancestor(node):  # Such as a sunbeam, or a stain.
                    flags = TRANSPARENT
                is_solid = bool(flags & OPAQUE) or mode == CUTOUT_MODE
                flags = flags * (shadows != _SHADOWS_ONLY) | CASTS_SHADOW * (is_solid and shadows > 0)
                yield [mesh, material, 0, flags]

    def _collect_collision_triangles(
        self, object_node: Node, to_local: FloatArray, state: _StateOverrides
    ) -> FloatArray:
        matrices, meshes = [], []
        for node, name, fields in self._iterate_components(object_node, state, []):
            if name == "MeshCollider" and not int(fields["m_IsTrigger"]):
                for mesh in self._assets.load_mesh(fields["m_Mesh"]):
                    matrices.append(to_local @ node.compute_matrix(state.local_matrices))
                    meshes.append(mesh)
        return collect_triangles(self._assets, np.array(matrices), np.array(meshes))

    def _collect_boxes(
        self, nodes: list[Node], to_local: FloatArray, local_overrides: Mapping[Node, FloatArray]
    ) -> FloatArray:
        colliders = ((node, node.get_component("BoxCollider")) for node in nodes)
        boxes = [
            to_local @ _compute_collider_box(node, "BoxCollider", fields, local_overrides)
            for node, fields in colliders
            if fields
        ]
        return np.reshape(boxes, (-1, 4, 4))


def _find_object_ancestor(node: Node | None) -> Node | None:
    while node and node.object_type is None:
        node = node.parent
    return node


def _read_capsule_size(fields: Fields) -> FloatArray:
    size = np.full(3, 2 * float(fields["m_Radius"]))
    size[int(fields["m_Direction"])] = max(float(fields["m_Height"]), size[0])
    return _ROUND_COLLIDER_SCALE * size


_COLLIDER_READERS = {
    "BoxCollider": lambda fields: np.array(read_vector(fields["m_Size"])),
    "SphereCollider": lambda fields: np.full(3, 2 * _ROUND_COLLIDER_SCALE * float(fields["m_Radius"])),
    "CapsuleCollider": _read_capsule_size,
}


def _compute_collider_box(
    node: Node, name: str, fields: Fields, local_overrides: Mapping[Node, FloatArray]
) -> FloatArray:
    """Return the collider's box. Like Unity, ignore shear from a non-uniformly scaled ancestor."""
    matrix, axes, ancestor = node.compute_matrix(local_overrides), np.eye(3), node
    while ancestor.parent:
        axes = (
            local_overrides[ancestor][:3, :3] / ancestor.scale
            if ancestor in local_overrides
            else ancestor.rotation
        ) @ axes
        ancestor = ancestor.parent
    half_size = abs(np.diag(axes.T @ matrix[:3, :3]) * _COLLIDER_READERS[name](fields)) / 2
    centre = transform_points(matrix, np.array([read_vector(fields["m_Center"])]))[0]
    return create_matrix(centre, axes * np.maximum(half_size, 0.001))


def _convert_light(fields: Fields, pose: FloatArray) -> list[float]:
    color = float(fields["m_Intensity"]) * np.array(read_vector(fields["m_Color"], "rgb"))
    shadows = fields["m_Shadows"]
    return [
        int(fields["m_Type"]),
        *pose[:3, 3],
        *pose[:3, 2],
        *color,
        float(fields["m_Range"]),
        np.tan(np.radians(float(fields["m_SpotAngle"]) / 2)),
        float(shadows["m_Strength"]) * bool(int(shadows["m_Type"])),
    ]

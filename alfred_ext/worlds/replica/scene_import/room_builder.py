"""Build one room from its scene and its ALFRED metadata."""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

from alfred_ext.data.classes import parse_object_type
from alfred_ext.worlds.grid import CELL_METRES, Cell
from alfred_ext.worlds.replica.catalogue import BASINS, SLICEABLE_TYPES
from alfred_ext.worlds.replica.collision import NO_HIT, cast_ray, measure_axis_distance
from alfred_ext.worlds.replica.geometry import AGENT_ABOVE_FLOOR, AGENT_RADIUS, FloatArray, create_matrix
from alfred_ext.worlds.replica.objects import format_object_id, parse_object_position
from alfred_ext.worlds.replica.rooms import Environment, Model, Placement, Room, Shape
from alfred_ext.worlds.replica.scene_import.assets import AssetLibrary
from alfred_ext.worlds.replica.scene_import.faucets import extract_faucets
from alfred_ext.worlds.replica.scene_import.models import ModelBuilder
from alfred_ext.worlds.replica.scene_import.room_metadata import RoomMetadata
from alfred_ext.worlds.replica.scene_import.scene_graph import Node, SceneGraph
from alfred_ext.worlds.replica.scene_import.serialization import read_vector
from alfred_ext.worlds.replica.scene_import.slices import SliceBuilder
from alfred_ext.worlds.replica.scene_import.surfaces import add_receptacle_surfaces

_TABLE_TYPES = frozenset(
    "CoffeeTable CounterTop Desk DiningTable Dresser NightStand SideTable TableTop TVStand".split()  # noqa: SIM905
)
"""Version 2.1.0 changed the type of some tables to another type in this set."""
_RENAMED_TYPES = {"NightStand": "SideTable", "TableTop": "SideTable"}
_CHANGED_PIVOT_TYPES = frozenset({"Bed", *BASINS})
"""The types whose pivot changed. An object of any other type is translated to the position in its id."""
_MAX_ID_DISTANCE, _ID_PRECISION = 0.75, 0.015
_STATIC_RECEPTACLES, _MISSING_BOX_SIZE = ("CounterTop", "Shelf", "SinkBasin"), 0.15
_RETYPING_COST = 0.01
"""An object of any type can take an id at its exact position, since 2.1.0 corrected some types."""
_INACTIVE_ITEM_TYPES = ("Book", "Bowl", "Box")
_ROOM_MARGIN = 2.5
"""The distance beyond the floor layout within which colliders are built, in metres."""
_AGENT_CLEARANCE = 0.001
_GRADIENT_AMBIENT = 1


def build_room(
    graph: SceneGraph, metadata: RoomMetadata, assets: AssetLibrary, slice_builder: SliceBuilder
) -> Room:
    builder = ModelBuilder(graph, assets)
    nodes = [node for node in graph.root.iterate_active() if node.object_type is not None]
    centres = np.array(sorted(metadata.cells)) * CELL_METRES
    structure = builder.build_structure(_compute_room_bounds(centres, _ROOM_MARGIN, -0.5, 3.6))

    items: list[Placement] = []
    for node in (node for node in nodes if node.is_pickupable):
        model, name = builder.build_model(node), node.object_type
        if name in SLICEABLE_TYPES:
            model.slices = slice_builder.build_slices(node, model)
        items.append(Placement(f"{name}_{len(items)}", model, node.pose))

    furniture_nodes = [node for node in nodes if not node.is_pickupable]
    known_ids, furniture = _match_ids(furniture_nodes, metadata.furniture_ids), []
    for node in furniture_nodes:
        pose = node.pose
        object_id = known_ids.get(node) or _create_id(node)
        if node not in known_ids and node.object_type not in metadata.types | _TABLE_TYPES | BASINS:
            continue  # ALFRED's version of the room no longer has it.
        shift = parse_object_position(object_id) - pose[:3, 3]
        if parse_object_type(object_id) not in _CHANGED_PIVOT_TYPES and abs(shift).max() > _ID_PRECISION:
            pose[:3, 3] += shift * (abs(shift) > _ID_PRECISION / 2)
        furniture.append(Placement(object_id, builder.build_model(node), pose))
    furniture += extract_faucets(graph, metadata.furniture_ids, structure, furniture, assets)
    absent_ids = metadata.furniture_ids - {placement.name for placement in furniture}
    absent_ids = {
        object_id for object_id in absent_ids if parse_object_type(object_id) in _STATIC_RECEPTACLES
    }
    furniture += _create_missing_receptacles(absent_ids, structure)
    add_receptacle_surfaces(structure, furniture, assets)

    colliders = np.concatenate(
        [structure.colliders, *(placement.posed_shapes[0].colliders for placement in furniture)]
    )
    floor_height = float(np.median([_find_floor_height(colliders, x, z) for x, z in centres.tolist()]))
    agent_height = round(floor_height + AGENT_ABOVE_FLOOR + _AGENT_CLEARANCE, 4)
    walkable = _find_walkable_cells(colliders, metadata.cells, agent_height)
    environment = _read_environment(graph, walkable, floor_height)
    return Room(agent_height, walkable, structure, furniture, items, environment=environment)


def collect_inactive_items(
    graph: SceneGraph, assets: AssetLibrary, inactive_items: dict[object, Placement]
) -> None:
    """Add the scene's inactive bowls, books and boxes, by their meshes. ALFRED's rooms use these models."""
    for node in graph.root.iterate_all():
        name = node.object_type
        if name in _INACTIVE_ITEM_TYPES and (key := tuple(node.list_meshes())) not in inactive_items:
            inactive_items[key] = Placement(name, ModelBuilder(graph, assets).build_model(node), np.eye(4))


def _match_ids(nodes: list[Node], object_ids: set[str]) -> dict[Node, str]:
    """Pair ALFRED's ids with the nearest objects of compatible types."""
    ids = sorted(object_ids)
    costs = np.full((len(nodes), len(ids)), NO_HIT)
    for row, node in enumerate(nodes):
        scene_type, position = node.object_type, _get_id_position(node)
        for column, object_id in enumerate(ids):
            types = {scene_type, parse_object_type(object_id)}
            distance = np.linalg.norm(parse_object_position(object_id) - position)
            if len(types) == 1 or ("TableTop" in types and types <= _TABLE_TYPES):
                costs[row, column] = distance**2 if distance < _MAX_ID_DISTANCE else NO_HIT
            elif distance < _ID_PRECISION and (scene_type in BASINS) == (
                parse_object_type(object_id) in BASINS
            ):
                costs[row, column] = _RETYPING_COST
    pairs = zip(*linear_sum_assignment(np.minimum(costs, 1)), strict=True)
    return {nodes[row]: ids[column] for row, column in pairs if costs[row, column] < NO_HIT}


def _get_id_position(node: Node) -> FloatArray:
    """Return the position in the object's id, which for a basin is that of its parent."""
    return (node.parent if node.parent and node.object_type in BASINS else node).matrix[:3, 3]


def _create_id(node: Node) -> str:
    name = node.object_type or "Undefined"
    if name in BASINS:
        return f"{format_object_id(name.removesuffix('Basin'), _get_id_position(node))}|{name}"
    return format_object_id(_RENAMED_TYPES.get(name, name), _get_id_position(node))


def _create_missing_receptacles(object_ids: set[str], structure: Shape) -> Iterator[Placement]:
    """Yield a box on `structure` for each receptacle that only ALFRED's version has."""
    for object_id in sorted(object_ids):
        position, colliders = parse_object_position(object_id), structure.colliders
        start = position + np.array([0, _MISSING_BOX_SIZE, 0])
        hit_distance = cast_ray(colliders, 0, len(colliders), tuple(start), (0.0, -1.0, 0.0))
        if hit_distance < 3 * _MISSING_BOX_SIZE:
            box = create_matrix(
                (0, 1.5 * _MISSING_BOX_SIZE - hit_distance, 0), np.diag([1, 0.5, 1]) * _MISSING_BOX_SIZE
            )
            shape = Shape(receptacle_boxes=box[None])
            yield Placement(object_id, Model({0: shape}, box, is_receptacle=True), create_matrix(position))


def _compute_room_bounds(
    centres: FloatArray, margin: float, bottom: float, top: float
) -> tuple[FloatArray, FloatArray]:
    return np.insert(centres.min(0) - margin, 1, bottom), np.insert(centres.max(0) + margin, 1, top)


def _find_floor_height(colliders: FloatArray, x: float, z: float) -> float:
    return 1 - cast_ray(colliders, 0, len(colliders), (x, 1.0, z), (0.0, -1.0, 0.0))


def _find_walkable_cells(
    colliders: FloatArray, known_cells: set[Cell], agent_height: float
) -> frozenset[Cell]:
    """Return the cells that have a floor, clear the agent's capsule, and are connected to `known_cells`."""
    cells = np.array(sorted(known_cells))
    corner = cells.min(0) - round(_ROOM_MARGIN / CELL_METRES)
    is_free = np.zeros(cells.max(0) + cells.min(0) - 2 * corner + 1, bool)
    for index in np.ndindex(is_free.shape):
        x, z = ((corner + index) * CELL_METRES).tolist()
        is_free[index] = (
            abs(_find_floor_height(colliders, x, z) + AGENT_ABOVE_FLOOR - agent_height) < 0.1
            and measure_axis_distance(colliders, x, z, agent_height - 0.6, agent_height + 0.7) >= AGENT_RADIUS
        )
    is_free[*(cells - corner).T] = True
    labels, _ = ndimage.label(is_free)
    is_connected = np.isin(labels, labels[*(cells - corner).T])
    return frozenset((x, z) for x, z in (np.argwhere(is_connected) + corner).tolist())


def _read_environment(graph: SceneGraph, walkable: frozenset[Cell], floor_height: float) -> Environment:
    settings = graph.render_settings
    names = (
        ("Ground", "Equator", "Sky") if int(settings["m_AmbientMode"]) == _GRADIENT_AMBIENT else ("Sky",) * 3
    )
    keys = [*(f"m_Ambient{name}Color" for name in names), "m_IndirectSpecularColor"]
    ambient = np.array([read_vector(settings[key], "rgb") for key in keys])
    centres = np.array(sorted(walkable)) * CELL_METRES
    low, high = _compute_room_bounds(centres, 1, floor_height, floor_height + 2.7)
    central_point = centres[np.linalg.norm(centres - centres.mean(0), axis=1).argmin()]
    probes = [np.array([np.insert(central_point, 1, floor_height + 1.5), low, high])]
    for node in graph.root.iterate_active():
        if (probe := node.get_component("ReflectionProbe")) and int(probe["m_Enabled"]):
            position, half_size = node.matrix[:3, 3], np.array(read_vector(probe["m_BoxSize"])) / 2
            centre = position + read_vector(probe["m_BoxOffset"])
            probes.append(np.array([position, centre - half_size, centre + half_size]))
    probe_box = max(probes[1:] or probes, key=lambda box: np.prod(box[2] - box[1]))
    return Environment(ambient, probe_box, np.array([low, high]))

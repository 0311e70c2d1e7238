"""AI2-THOR's rule for placing an item in a receptacle.

Each receptacle box has a 9 x 9 grid of points, tried in order of distance from the agent. At each point, the
item's quarter-turn rotations are tried until one is collision-free. The item must then also fit the box.
"""

import math

import numpy as np

from alfred_ext.worlds.replica.collision import (
    NO_HIT,
    are_boxes_overlapping,
    cast_ray,
    find_overlaps,
    is_in_view,
)
from alfred_ext.worlds.replica.event import MAX_INTERACTION_DISTANCE, ReplicaEvent
from alfred_ext.worlds.replica.geometry import (
    AGENT_RADIUS,
    CAMERA_ABOVE_AGENT,
    CUBE_CORNERS,
    FloatArray,
    create_box,
    create_matrix,
    create_rotation,
    transform_points,
)
from alfred_ext.worlds.replica.kernels import compile_kernel, dot, get_column, subtract
from alfred_ext.worlds.replica.objects import ReplicaObject

_ENCLOSING_TYPES = frozenset({"Cabinet", "Drawer", "Fridge", "LaundryHamper", "Microwave"})
"""All eight corners of the item must lie in the receptacle box."""
_SUPPORTING_TYPES = frozenset(
    "ArmChair Bathtub BathtubBasin Bowl Box CoffeeTable CounterTop Cup DiningTable Dresser GarbageCan "  # noqa: SIM905
    "Ottoman Pan Plate Pot Shelf SideTable Sink Sofa TVStand".split()
)
"""Four corners of the item must lie in the receptacle box."""
_VISIBILITY_EXEMPT_TYPES = frozenset(
    {"Bowl", "Box", "Cup", "Drawer", "GarbageCan", "Mug", "Pan", "Plate", "Pot"}
)
"""Their points need not be in view, and are tried in the grid's order."""
_UPRIGHT_TYPES = frozenset(
    "AlarmClock Bowl Box Bread CD Candle CreditCard Cup Glassbottle Kettle KeyChain Laptop Mug Pan "  # noqa: SIM905
    "PepperShaker Plate Pot RemoteControl SaltShaker SoapBottle SprayBottle Statue Vase".split()
)
_GRID = np.array([(x, 1, z) for x in np.linspace(1, -1, 9) for z in np.linspace(1, -1, 9)])
_CLEARANCE = 0.005
"""The item is placed this far above the point."""
_BOX_SCALES = (1.0, 0.9, 0.75)
"""An item that fits nowhere is retried with a smaller box. The imported boxes are older than ALFRED's, and at
their exact size they would reject 5% of the puts that Unity accepted."""
_OCCLUSION_MARGIN = 0.02
_RAISED_POINT_HEIGHT = 0.05
"""A surface at or above the camera is not visible, so a point this far above it is tested."""
_UPRIGHT_ROTATIONS = [create_rotation(90 * quarters) for quarters in range(4)]
_ALL_ROTATIONS = np.array(
    _UPRIGHT_ROTATIONS
    + [
        create_rotation(90 * yaw)
        @ create_rotation(0, *(90 * quarters * (axis == index) for index in range(2)))
        for yaw in (3, 0, 1, 2)
        for axis in range(2)
        for quarters in (1, 2, 3)
    ]
).round()


def find_placement(
    item: ReplicaObject, receptacle: ReplicaObject, event: ReplicaEvent, exact_size: bool = False
) -> FloatArray | None:
    """Return a pose for the held `item` in `receptacle`, or None if it does not fit.

    `exact_size` disables the retries with a smaller box.
    """
    volumes = receptacle.shape.receptacle_boxes
    if not len(volumes):
        return None
    boxes = event.snapshot.colliders.boxes
    surfaces = np.concatenate(
        [receptacle.shape.colliders, receptacle.pose @ receptacle.shape.local.label_boxes]
    )
    points, volume_indices = _list_candidate_points(transform_points(volumes, _GRID), volumes, surfaces)
    agent = event.eye - (0, CAMERA_ABOVE_AGENT, 0)
    if receptacle.type not in _VISIBILITY_EXEMPT_TYPES:
        order = np.argsort(np.square(points - agent).sum(1), kind="stable")
        ends = np.vstack([points, event.eye])
        occluders = _select_nearby(event.obstacles, ends, _RAISED_POINT_HEIGHT)
        order = order[_find_visible_points(event.camera, points[order], occluders)]
        points, volume_indices = points[order], volume_indices[order]
    rotations = _ALL_ROTATIONS[: 4 if item.type in _UPRIGHT_TYPES else None]
    corner_count = (
        8 if receptacle.type in _ENCLOSING_TYPES else 4 if receptacle.type in _SUPPORTING_TYPES else 0
    )
    local_box = item.model.bounding_box
    margin = 2 * float(np.linalg.norm(local_box[:3, :3]))
    axes = volumes[:, :3, :3] / np.linalg.norm(volumes[:, :3, :3], axis=1, keepdims=True)
    poses = np.tile(np.eye(4), (len(volumes), len(rotations), 1, 1))
    poses[..., :3, :3] = axes[:, None] @ rotations
    heights = _CLEARANCE - (transform_points(local_box, CUBE_CORNERS) @ rotations[:, 1].T).min(0)
    poses[..., :3, 3] = heights[:, None] * axes[:, None, :, 1]
    if not len(points):
        return None
    nearby = _select_nearby(boxes, points, margin)
    agent_box = create_matrix(agent, np.diag([0.8 * AGENT_RADIUS, 0.9, 0.8 * AGENT_RADIUS]))
    obstacles = np.concatenate([nearby, agent_box[None]])
    # Unity tests every rotation for collisions with the axes of the last one that it generated.
    probe_rotation_index = 3 if item.type in _UPRIGHT_TYPES else 2
    for scale in _BOX_SCALES[: 1 if exact_size else None]:
        item_boxes = poses @ local_box * (scale, scale, scale, 1)
        probes = item_boxes.copy()
        if scale > _BOX_SCALES[-1]:
            probes[..., :3] = item_boxes[:, probe_rotation_index, None, :, :3]
        point, rotation_index = _find_first_fit(
            points, volume_indices, volumes, item_boxes, probes, obstacles, corner_count
        )
        if point >= 0:
            return create_matrix(points[point]) @ poses[volume_indices[point], rotation_index]
    return None


def _select_nearby(boxes: FloatArray, points: FloatArray, margin: float) -> FloatArray:
    return boxes[find_overlaps(create_box(points.min(0) - margin, points.max(0) + margin)[None], boxes, 0.0)]


@compile_kernel
def _list_candidate_points(
    grids: FloatArray, volumes: FloatArray, surfaces: FloatArray
) -> tuple[FloatArray, np.ndarray]:
    """Project each point of `grids` down onto `surfaces`, if hit, and onto its volume's bottom."""
    points, volume_indices, count = np.empty((grids.size, 3)), np.empty(grids.size, np.int64), 0
    for index, grid in enumerate(grids):
        x, y, z = get_column(volumes, index, 1)
        down = -2 * x, -2 * y, -2 * z
        for top in grid:
            hit = cast_ray(surfaces, 0, len(surfaces), (top[0], top[1], top[2]), down)
            for fraction in (hit if hit < 1 else NO_HIT, 1.0):
                if fraction < NO_HIT:
                    for axis in range(3):
                        points[count, axis] = top[axis] + fraction * down[axis]
                    volume_indices[count], count = index, count + 1
    return points[:count], volume_indices[:count]


@compile_kernel
def _find_visible_points(camera: FloatArray, points: FloatArray, colliders: FloatArray) -> np.ndarray:
    eye, is_visible = (camera[0, 3], camera[1, 3], camera[2, 3]), np.zeros(len(points), np.bool_)
    for index, (x, y, z) in enumerate(points):
        point = x, y + _RAISED_POINT_HEIGHT * (y >= eye[1] - _RAISED_POINT_HEIGHT), z
        ray = subtract(point, eye)
        if math.hypot(ray[0], ray[2]) < MAX_INTERACTION_DISTANCE and is_in_view(camera, point):
            limit = 1 - _OCCLUSION_MARGIN / math.sqrt(dot(ray, ray))
            is_visible[index] = cast_ray(colliders, 0, len(colliders), eye, ray) > limit
    return is_visible


@compile_kernel
def _find_first_fit(
    points: FloatArray,
    volume_indices: np.ndarray,
    volumes: FloatArray,
    item_boxes: FloatArray,
    probes: FloatArray,
    obstacles: FloatArray,
    corner_count: int,
) -> tuple[int, int]:
    """Return the indices of the first point and rotation that fit, or (-1, -1).

    `item_boxes` must fit the volume, and `probes` must be collision-free. Both are [volumes, rotations, 4,
    4], at the origin.
    """
    box = np.empty((1, 4, 4))
    for index, point in enumerate(points):
        volume = volume_indices[index]
        for rotation_index in range(item_boxes.shape[1]):
            for row in range(3):
                for column in range(4):
                    box[0, row, column] = (
                        probes[volume, rotation_index, row, column] + (column == 3) * point[row]
                    )
            for obstacle in range(len(obstacles)):
                if are_boxes_overlapping(box, 0, obstacles, obstacle, 0.0):
                    break
            else:
                box[0, :3, :3] = item_boxes[volume, rotation_index, :3, :3]
                if _count_corners_inside(box, volumes, volume) >= corner_count:
                    return index, rotation_index
                break
    return -1, -1


@compile_kernel
def _count_corners_inside(box: FloatArray, volumes: FloatArray, index: int) -> int:
    """Count the corners of `box[0]` inside `volumes[index]`. Return -1 if one is outside its footprint."""
    count, offset = 0, subtract(get_column(box, 0, 3), get_column(volumes, index, 3))
    for corner in CUBE_CORNERS:
        for column in range(3):
            axis = get_column(volumes, index, column)
            coordinate = dot(offset, axis)
            for edge in range(3):
                coordinate += corner[edge] * dot(get_column(box, 0, edge), axis)
            is_inside = abs(coordinate) < dot(axis, axis)
            if column == 1:
                count += is_inside
            elif not is_inside:
                return -1
    return count

"""A small synthetic room, and a reference ray caster that shares no code with the replica."""

import numpy as np
from scipy.spatial.transform import Rotation

from alfred_ext.data.schema import Scene
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.replica.geometry import create_box, create_matrix, create_rotation, transform_points
from alfred_ext.worlds.replica.room_geometry import RoomGeometry
from alfred_ext.worlds.replica.rooms import OPEN, Model, Placement, Room, Shape

TABLE_ID, FRIDGE_ID, SHELF_ID = (
    "SideTable|+00.00|00.00|+01.00",
    "Fridge|+01.25|00.00|00.00",
    "Shelf|-00.75|+00.90|00.00",
)
EYE_HEIGHT = 1.575


def create_boxes(*ranges):
    """Create a box from each triple of x, y and z ranges."""
    return np.reshape([create_box(*np.transpose(box)) for box in ranges], (-1, 4, 4))


def create_shape(colliders, receptacle_boxes=()):
    """Create a shape with visibility points just below each collider's top, at the centre and corners."""
    boxes = create_boxes(*colliders)
    local_points = np.array([(0, 0.9, 0), *((x, 0.9, z) for x in (-0.6, 0.6) for z in (-0.6, 0.6))])
    return Shape(boxes, transform_points(boxes, local_points).reshape(-1, 3), create_boxes(*receptacle_boxes))


def create_model(collider, receptacle_box=None, **fields):
    shape = create_shape([collider], [receptacle_box] if receptacle_box else [])
    return Model({0: shape}, shape.colliders[0], is_receptacle=bool(receptacle_box), **fields)


def create_fridge():
    """Create a fridge with a shelf at a height of 1 m, and a door that opens along local +z."""
    body = [((-0.35, 0.35), (0, 1.8), (-0.3, -0.25)), ((-0.35, 0.35), (0, 1), (-0.25, 0.25))]
    doors = {0: ((-0.35, 0.35), (0, 1.8), (0.25, 0.3)), OPEN: ((-0.35, -0.2), (0, 1.8), (0.3, 0.8))}
    interior_boxes = [((-0.3, 0.3), (1, 1.4), (-0.25, 0.25))]
    shapes = {state: create_shape([*body, door], interior_boxes) for state, door in doors.items()}
    for shape in shapes.values():
        shape.visibility_points = np.array([(0, 1, 0.2), (-0.3, 1.2, 0.3)])
    return Model(shapes, create_box((-0.35, 0, -0.3), (0.35, 1.8, 0.3)), is_receptacle=True)


def create_room():
    """Create a room where cell (0, 0) has a table ahead, a fridge to the right and a small shelf left."""
    table = create_model(((-0.4, 0.4), (0, 0.8), (-0.3, 0.3)), ((-0.36, 0.36), (0.8, 0.9), (-0.24, 0.24)))
    shelf = create_model(((-0.1, 0.1), (-0.04, 0), (-0.1, 0.1)), ((-0.085, 0.085), (0, 0.1), (-0.085, 0.085)))
    furniture = [
        Placement(TABLE_ID, table, create_matrix((0, 0, 1))),
        Placement(FRIDGE_ID, create_fridge(), create_matrix((1.25, 0, 0), create_rotation(270))),
        Placement(SHELF_ID, shelf, create_matrix((-0.75, 0.9, 0))),
    ]
    slice_model = create_model(((-0.05, 0.05), (0, 0.1), (-0.006, 0.006)))
    slices = [
        Placement(f"AppleSliced_{i}", slice_model, create_matrix((0, 0, 0.044 - i / 80))) for i in range(8)
    ]
    models = {
        "Apple": create_model(((-0.05, 0.05), (0, 0.1), (-0.05, 0.05)), slices=slices),
        "Bowl": create_model(
            ((-0.08, 0.08), (0, 0.02), (-0.08, 0.08)), ((-0.06, 0.06), (0.02, 0.08), (-0.06, 0.06))
        ),
        "Knife": create_model(((-0.01, 0.01), (0, 0.02), (-0.14, 0.14))),
        "Pillow": create_model(((-0.3, 0.3), (-0.1, 0.1), (-0.3, 0.3))),
    }
    items = [Placement(f"{name}_0", model, np.eye(4)) for name, model in models.items()]
    walkable = frozenset((x, z) for x in range(-1, 3) for z in range(-6, 2))
    return Room(0.9, walkable, create_shape([((-3, 3), (-0.1, 0), (-3, 3))]), furniture, items)


def create_world(room=None):
    return Replica(RoomGeometry({1: room or create_room()}))


def create_scene(*items, cell=(0, 0), yaw=0, horizon=30, number=1):
    """Create a scene from `items`, each a type and an x, y and z."""
    zero_rotation = dict.fromkeys("xyz", 0)
    poses = [
        {
            "objectName": f"{name}_a",
            "position": dict(zip("xyz", position, strict=True)),
            "rotation": zero_rotation,
        }
        for name, *position in items
    ]
    start_pose = {"x": cell[0] / 4, "y": 0.9, "z": cell[1] / 4, "rotation": yaw, "horizon": horizon}
    return Scene(f"FloorPlan{number}", number, {"action": "TeleportFull", **start_pose}, poses, [], False)


def compute_pixel_rays(yaw, horizon, size):
    """Return [size, size, 3] rays of unit depth, for a field of view of 60 degrees."""
    offsets = (2 * (np.arange(size) + 0.5) / size - 1) * np.tan(np.pi / 6)
    rays = np.stack([*np.meshgrid(offsets, -offsets), np.ones((size, size))], -1)
    return rays @ Rotation.from_euler("YX", [yaw, horizon], degrees=True).as_matrix().T


def compute_box_depth(eye, rays, min_corner, max_corner):
    """Intersect `rays` with each face's plane. The depth is infinite where a ray misses."""
    depth = np.full(rays.shape[:2], np.inf)
    for axis in range(3):
        for plane in (min_corner[axis], max_corner[axis]):
            hit_depth = (plane - eye[axis]) / rays[..., axis]
            points = eye + hit_depth[..., None] * rays
            is_inside = ((points > np.add(min_corner, -1e-9)) & (points < np.add(max_corner, 1e-9))).all(-1)
            depth = np.where(is_inside & (hit_depth > 0), np.minimum(depth, hit_depth), depth)
    return depth

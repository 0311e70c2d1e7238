"""Labelled frames for the perception network, rendered in randomized copies of ALFRED's scenes."""

import copy
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alfred_ext.data.actions import INTERACTIONS
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.data.trajectory import Trajectory
from alfred_ext.navigation.camera import EYE_HEIGHT
from alfred_ext.perception.segmentation_network import MAX_DEPTH, OUTPUT_SIZE, OUTPUT_STRIDE
from alfred_ext.worlds.grid import CELL_METRES, HORIZON_STEP, MAX_PITCH, MIN_PITCH, Pose
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.replica.catalogue import get_affordances
from alfred_ext.worlds.replica.event import ReplicaEvent
from alfred_ext.worlds.replica.geometry import compute_camera_pose, create_matrix, create_rotation
from alfred_ext.worlds.replica.objects import ReplicaObject, create_item, create_slices
from alfred_ext.worlds.replica.renderer.rasterizer import MATERIAL
from alfred_ext.worlds.replica.renderer.shader import OPAQUE_MODE, Lighting, MaterialLibrary
from alfred_ext.worlds.replica.room_geometry import RoomGeometry
from alfred_ext.worlds.replica.snapshot import SceneSnapshot
from alfred_ext.worlds.simulation import Simulation

FRAMES_PER_SCENE = 32
_DEMONSTRATION_FRAME_COUNT, _FRAMES_PER_SNAPSHOT = 8, 12
_PITCHES = np.arange(MIN_PITCH, MAX_PITCH + 1, HORIZON_STEP)
_PITCH_PROBABILITIES = np.array([1, 2, 6, 9, 10, 10, 6]) / 44
_SCATTERED_ITEM_DENSITY, _MAX_SCATTERED_ITEM_COUNT = 60, 320
"""The density is the maximum number of placement attempts for each square metre of furniture."""
_SMALL_ITEM_EXTENT = 0.09
_TEXTURE_FIELDS = ("texture_offset", "texture_side")


class LabelledFrame(NamedTuple):
    frame: NDArray[np.uint8]
    """[300, 300, 3]."""
    classes: NDArray[np.uint8]
    """[100, 100]. A block of 3 x 3 pixels has the class of its centre, or of a small object within it."""
    depth: NDArray[np.float16]
    """[100, 100], in metres."""
    areas: NDArray[np.int16]
    """[100, 100]: the number of blocks that the block's object covers."""
    pitch: np.int8
    """The camera's angle below the horizon, in degrees."""


def render_scene_frames(
    trajectory: Trajectory, seed: Sequence[int], source_rooms: Sequence[int] = ()
) -> list[LabelledFrame]:
    """Render `FRAMES_PER_SCENE` frames: some of the demonstration, and the others from random poses.

    With `source_rooms`, some items get those rooms' models, and materials and lights are randomized.
    """
    rng, world = np.random.default_rng(seed), Replica("mesh")
    events = list(_sample_demonstration(world, trajectory, rng))
    while len(events) < FRAMES_PER_SCENE:
        objects, held_object = _randomize_objects(world, source_rooms, rng)
        snapshot = SceneSnapshot(
            world.geometry, world.room, objects, held_object, create_rotation(0, -rng.choice(_PITCHES[2:]))
        )
        events += [
            ReplicaEvent({}, snapshot, _sample_camera(world, objects, rng))
            for _ in range(min(_FRAMES_PER_SNAPSHOT, FRAMES_PER_SCENE - len(events)))
        ]
    if source_rooms:
        randomizer = _AppearanceRandomizer(world, source_rooms, rng)
        return [_compress_frame(_label_frame(randomizer.randomize_event(event)), rng) for event in events]
    return [_label_frame(event) for event in events]


def _sample_demonstration(
    world: Replica, trajectory: Trajectory, rng: np.random.Generator
) -> Iterator[ReplicaEvent]:
    """Yield views of the demonstration, mostly those before and after an interaction."""
    details = trajectory.read_details()
    simulation, actions = Simulation(world, details.scene), details.plan.low_actions if details.plan else []
    is_interaction = np.array([False, *(name in INTERACTIONS for name in trajectory.actions), False])
    weights = 1.0 + 6 * (is_interaction[1:] | is_interaction[:-1])
    frame_count = min(_DEMONSTRATION_FRAME_COUNT, len(weights))
    selected_indices = set(
        rng.choice(len(weights), frame_count, replace=False, p=weights / weights.sum()).tolist()
    )
    for index in range(len(actions) + 1):
        if index in selected_indices:
            yield world.create_view(world.pose, world.horizon)
        if index < len(actions):
            simulation.replay(actions[index].api_action)


def _randomize_objects(
    world: Replica, source_rooms: Sequence[int], rng: np.random.Generator
) -> tuple[list[ReplicaObject], ReplicaObject | None]:
    """Return copies of the objects with random models, doors, switches and slices, and an item to hold."""
    objects, open_probability = [], rng.choice([0.0, 0.1, 0.3])
    source_room = world.geometry.get_room(rng.choice(source_rooms)) if source_rooms else world.room
    for room_object in [*map(copy.copy, world.objects), *_scatter_items(world, source_rooms, rng)]:
        model = (
            source_room.find_item_model(room_object.type)
            if room_object.is_item and rng.random() < 0.6
            else None
        )
        if model and not room_object.is_sliced and model.shapes.keys() == room_object.model.shapes.keys():
            room_object.model, room_object.posed_shapes = model, {}
        if room_object.abilities.openable:
            room_object.is_open = rng.random() < (0.5 if room_object.is_item else open_probability)
        if (
            room_object.abilities.toggleable
            and get_affordances(room_object.type, room_object.is_item).toggleable
        ):
            room_object.is_on ^= bool(rng.random() < 0.3)
        if room_object.abilities.sliceable and not room_object.is_sliced and rng.random() < 0.25:
            objects += create_slices(room_object)
            room_object.is_sliced = True
        objects.append(room_object)
    items = [room_object for room_object in objects if room_object.is_item and not room_object.is_sliced]
    return objects, items[rng.integers(len(items))] if items and rng.random() < 0.45 else None


def _scatter_items(
    world: Replica, source_rooms: Sequence[int], rng: np.random.Generator
) -> list[ReplicaObject]:
    """Return additional items on the furniture, with uniformly distributed classes.

    ALFRED's scenes show few items in a frame, and their classes take the most samples to learn.
    """
    surfaces = [
        (box, 0.1 if entity.is_enclosure else 1.0)
        for entity in world.objects
        if entity.abilities.receptacle and not entity.is_item
        for box in entity.shape.receptacle_boxes
    ]
    if not (source_rooms and surfaces):
        return []
    placements = defaultdict(list)
    for room_number in rng.choice(source_rooms, 4):
        for placement in world.geometry.get_room(room_number).items:
            placements[placement.type].append(placement)
    boxes, weights = map(np.array, zip(*surfaces, strict=True))
    box_extents = abs(boxes[:, :3, :3]).sum(2)
    weights *= box_extents[:, 0] * box_extents[:, 2]
    attempt_count = int(
        min(rng.uniform(0.3, 1) * _SCATTERED_ITEM_DENSITY * 4 * weights.sum(), _MAX_SCATTERED_ITEM_COUNT)
    )
    items, candidates = [], list(placements.values())
    spheres = [(*entity.bounding_box[:3, 3], 0.1) for entity in world.objects if entity.is_item]
    for index in rng.choice(len(boxes), attempt_count, p=weights / weights.sum()):
        options = candidates[rng.integers(len(candidates))]
        placement = options[rng.integers(len(options))]
        pose = create_matrix((0, 0, 0), create_rotation(rng.uniform(0, 360), 0) @ placement.pose[:3, :3])
        bounds = pose @ placement.model.bounding_box
        extents = abs(bounds[:3, :3]).sum(1)
        center = boxes[index, :3] @ (*rng.uniform(-0.85, 0.85, 3), 1)
        center[1] = boxes[index, 1, 3] - box_extents[index, 1] + extents[1]
        radius, others = 0.8 * extents[::2].mean(), np.reshape(spheres, (-1, 4))
        is_free = (np.linalg.norm(others[:, :3] - center, axis=1) > radius + others[:, 3]).all()
        # Large items are easy to learn, and would occlude the small ones.
        if is_free and rng.random() < (_SMALL_ITEM_EXTENT / np.sort(extents)[1:].mean()) ** 3:
            spheres.append((*center, radius))
            pose[:3, 3] = center - bounds[:3, 3]
            items.append(create_item(placement.type, placement.model, pose))
    return items


def _sample_camera(world: Replica, objects: list[ReplicaObject], rng: np.random.Generator) -> np.ndarray:
    """Return a camera on a walkable cell. 60% of the cameras face an item from at most 2.2 m."""
    cells = np.array(sorted(world.room.walkable))
    cell, heading = rng.choice(cells), rng.integers(4)
    pitch = rng.choice(_PITCHES, p=_PITCH_PROBABILITIES)
    items = [room_object for room_object in objects if room_object.is_item and not room_object.is_hidden]
    if items and rng.random() < 0.6:
        target = items[rng.integers(len(items))].origin
        offsets = target[::2] - CELL_METRES * cells
        distances = np.linalg.norm(offsets, axis=1)
        if len(candidates := np.flatnonzero((distances > 0.4) & (distances < 2.2))):
            index = rng.choice(candidates)
            cell, heading = cells[index], round(np.degrees(np.arctan2(*offsets[index])) / 90) % 4
            angle = np.degrees(np.arctan2(EYE_HEIGHT - target[1], distances[index])) + rng.uniform(-20, 20)
            pitch = _PITCHES[abs(_PITCHES - angle).argmin()]
    camera = compute_camera_pose(
        Pose(int(cell[0]), int(cell[1]), int(heading)), int(pitch), world.room.agent_height
    )
    camera[[0, 2], 3] += rng.uniform(-0.06, 0.06, 2)
    return camera


class _AppearanceRandomizer:
    """Gives each frame its own materials and light intensities. Items keep their textures."""

    def __init__(self, world: Replica, source_rooms: Sequence[int], rng: np.random.Generator) -> None:
        assert world.geometry.materials
        self._geometry, self._library, self._rng = world.geometry, world.geometry.materials, rng
        self._room_materials = self._list_materials(world.room_number)
        self._source_material_indices = np.concatenate(
            list(map(self._list_materials, rng.choice(source_rooms, 4)))
        )

    def _list_materials(self, room_number: int) -> NDArray[np.intp]:
        """Return the indices of the opaque materials of the room's structure and furniture."""
        room = self._geometry.get_room(room_number)
        shapes = [room.structure, *(shape for part in room.furniture for shape in part.model.shapes.values())]
        indices = np.unique(np.concatenate([shape.draws[:, MATERIAL] for shape in shapes]))
        return indices[self._library.materials["mode"][indices] == OPAQUE_MODE]

    def randomize_event(self, event: ReplicaEvent) -> ReplicaEvent:
        lighting = event.snapshot.lighting
        snapshot, geometry = copy.copy(event.snapshot), self._geometry
        snapshot.geometry = RoomGeometry(geometry.rooms, geometry.meshes, self._randomize_materials())
        snapshot.lighting = self._randomize_lighting(lighting)
        return ReplicaEvent({}, snapshot, event.camera)

    def _randomize_materials(self) -> MaterialLibrary:
        rng, original_materials = self._rng, self._library.materials
        materials, indices = original_materials.copy(), self._room_materials
        materials["color"][:, :3] *= np.exp(rng.normal(0, 0.08, (len(materials), 1)))
        materials["smoothness"] *= rng.uniform(0.6, 1, len(materials)) ** rng.integers(2)
        probability = rng.choice([0.0, 0.0, 0.15, 0.5])
        replaced_indices = indices[rng.random(len(indices)) < probability]
        source_materials = original_materials[
            rng.choice(self._source_material_indices, len(replaced_indices))
        ]
        for name in ("color", "metallic", "smoothness", *_TEXTURE_FIELDS):
            materials[name][replaced_indices] = source_materials[name]
        tinted_indices = indices[rng.random(len(indices)) < 1.5 * probability]
        log_gains = rng.normal(-0.1, 0.35, (len(tinted_indices), 1)) + rng.normal(
            0, 0.15, (len(tinted_indices), 3)
        )
        materials["color"][tinted_indices, :3] = np.minimum(
            materials["color"][tinted_indices, :3] * np.exp(log_gains), 1.1
        )
        return self._library._replace(materials=materials)

    def _randomize_lighting(self, lighting: Lighting) -> Lighting:
        rng, lights = self._rng, lighting.lights.copy()
        deviation = rng.uniform(0, 0.5)
        lights["color"] *= np.exp(rng.normal(0, deviation, (len(lights), 1)))
        lights["shadow_strength"] *= rng.random(len(lights)) > 0.2
        ambient = lighting.ambient * np.exp(rng.normal(0, deviation) + rng.normal(0, 0.05, 3))
        return lighting._replace(lights=lights, ambient=ambient.astype(np.float32))


def _label_frame(event: ReplicaEvent) -> LabelledFrame:
    instances, depth = event.render_instances(FRAME_SIZE)

    def split_blocks(image: np.ndarray) -> np.ndarray:
        blocks = image.reshape(OUTPUT_SIZE, OUTPUT_STRIDE, OUTPUT_SIZE, OUTPUT_STRIDE)
        return blocks.transpose(0, 2, 1, 3).reshape(OUTPUT_SIZE, OUTPUT_SIZE, -1)

    blocks, center = split_blocks(instances), OUTPUT_STRIDE**2 // 2
    pixel_counts = np.bincount(instances.ravel())
    pixel_counts[0] = FRAME_SIZE**2
    # Label each block with its smallest object if that has under 400 pixels, else with its centre pixel.
    priorities = np.minimum(pixel_counts, 400).astype(np.int16)[blocks]
    priorities[..., center] -= 1
    selected_indices = priorities.argmin(2)[..., None]
    labels = np.take_along_axis(blocks, selected_indices, 2)[..., 0]
    block_depth = np.take_along_axis(split_blocks(depth), selected_indices, 2)[..., 0]
    areas = np.bincount(labels.ravel())
    areas[0] = labels.size
    return LabelledFrame(
        event.frame,
        event.snapshot.classes[labels],
        np.minimum(block_depth, MAX_DEPTH).astype(np.float16),
        areas[labels].astype(np.int16),
        np.int8(round(np.degrees(np.arcsin(-event.camera[1, 2])))),
    )


def _compress_frame(labelled_frame: LabelledFrame, rng: np.random.Generator) -> LabelledFrame:
    """Add JPEG artifacts to a quarter of the frames, since ALFRED distributes its frames as JPEG."""
    if rng.random() > 0.25:
        return labelled_frame
    content = io.BytesIO()
    Image.fromarray(labelled_frame.frame).save(content, "JPEG", quality=int(rng.integers(60, 96)))
    return labelled_frame._replace(frame=np.asarray(Image.open(content)))

"""The agent's state in one episode: pose, held item and map, estimated from its views and actions."""

from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from alfred_ext.data.actions import INTERACTIONS
from alfred_ext.data.classes import CLASS_IDS, CLASSES
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.navigation import object_memory, occupancy_map, path_planner
from alfred_ext.navigation.camera import MAP_CENTER, MAP_SIZE, VIEW_SIZE, View, create_view
from alfred_ext.navigation.change_detection import compare_frames, compare_semantic_images, has_changed_region
from alfred_ext.navigation.class_properties import (
    CLASS_COUNT,
    HAS_DOOR,
    HEIGHTS,
    INSTANCE_COUNTS,
    IS_FURNITURE,
    IS_TALL_DOOR,
    WIDTHS,
)
from alfred_ext.navigation.mask_memory import MaskMemory
from alfred_ext.worlds.grid import DIRECTIONS, HORIZON_DELTAS, Pose
from alfred_ext.worlds.replica.catalogue import LAMPS
from alfred_ext.worlds.replica.geometry import Float32Array

_INITIAL_PITCH = 30
"""Every ALFRED episode starts with this pitch."""
_ITEM_RADIUS, _DOOR_RADIUS, _SURFACE_RADIUS = 0.15, 0.32, 0.6
_SIZES = np.maximum(WIDTHS, HEIGHTS)
_DELIVERY_RADII = (0.3 + WIDTHS).clip(0.45, 0.75)
"""The exclusion radius around a placed item. It exceeds the item, which may be only partly visible."""
_PLACEMENT_RADII = np.where(_SIZES < 0.7, 0.55, 1.25)
"""The maximum distance of a placed item from the selected pixel, indexed by receptacle class."""
_CLOSED_DOOR_RADII = np.where(INSTANCE_COUNTS > 1, 0.1, _DOOR_RADIUS)
"""The maximum distance between a detected door and the stored position that it matches."""
_MASK_RADII = np.where(INSTANCE_COUNTS > 2, 0.1, (_SIZES / 2).clip(0.08, 0.5))
_MIN_SEMANTIC_CHANGES, _MIN_COLOR_CHANGES = (12, 3), (300, 8)
"""The minimum connected area of changed pixels after a successful (navigation action, interaction)."""


class _OpenDoor(NamedTuple):
    class_id: int
    position: Float32Array
    obstacle_evidence: Float32Array
    """A copy of the obstacles' evidence before the door was opened."""


class Navigator:
    def __init__(self) -> None:
        self.occupancy, self.objects = (
            occupancy_map.create_occupancy_map(),
            object_memory.create_object_memory(),
        )
        self.exploration = path_planner.create_exploration()
        self.pose, self.pitch = Pose(MAP_CENTER, MAP_CENTER, 0), _INITIAL_PITCH
        self.held_class = self.last_target_class = self.collision_count = self.repeat_count = 0
        self.last_action: str | None = None
        self.has_failed = False
        """Whether the last action left the view unchanged, although it should have changed it."""
        self.idle_step_count = 0
        """The number of steps since the last successful interaction."""
        self.action_counts: defaultdict[tuple[Pose, int], Counter[str]] = defaultdict(Counter)
        """The action counts for each (pose, pitch), since the last successful interaction."""
        self.open_doors: list[_OpenDoor] = []
        self._masks = MaskMemory()
        """Stays empty without colour frames."""
        self.failed_interactions: list[tuple[int, Float32Array]] = []
        """The class and position of each failure since the last successful interaction."""
        self._images: tuple[NDArray[np.uint8], Float32Array] | None = None
        self._frame: NDArray[np.uint8] | None = None

    def update(
        self,
        classes: NDArray[np.uint8],
        depth: Float32Array,
        action: str | None,
        target: int = 0,
        pixel: int = -1,
        frame: NDArray[np.uint8] | None = None,
    ) -> None:
        """Add the images after `action`, which was aimed at `target` in `pixel` of the previous view.

        If the images were predicted from a colour `frame`, the frames decide whether `action` succeeded.
        """
        self.idle_step_count += 1
        if self._images is not None and action is not None:
            self.action_counts[self.pose, self.pitch][action] += 1
            if frame is None or self._frame is None:
                is_changed = compare_semantic_images(self._images, (classes, depth))
                min_area = _MIN_SEMANTIC_CHANGES[action in INTERACTIONS]
            else:
                is_changed = compare_frames(self._frame, frame)
                min_area = _MIN_COLOR_CHANGES[action in INTERACTIONS]
            self.has_failed = not has_changed_region(is_changed, min_area) and self._expects_change(
                action, target % CLASS_COUNT
            )
            if action not in INTERACTIONS:
                self._apply_movement(action, target)
            elif self.has_failed:
                self._masks.remove_mask(target, (self.pose, self.pitch))
                self._record_failure(action, target, self._get_position(pixel))
            else:
                if frame is not None:
                    classes = self._store_masks(action, target, classes, is_changed)
                current_view = create_view(classes, depth, self.pose, self.pitch, 0)
                self._apply_interaction(action, target, self._get_position(pixel), current_view, is_changed)
        self.repeat_count = self.repeat_count + 1 if action == self.last_action else 0
        self.last_action, self._images, self._frame = action, (classes, depth), frame
        view = create_view(classes, depth, self.pose, self.pitch, self.held_class)
        view.is_held[:] |= self._masks.held_mask
        self._update_map(view)

    def _store_masks(
        self, action: str, target: int, classes: NDArray[np.uint8], is_changed: NDArray[np.bool_]
    ) -> NDArray[np.uint8]:
        """Record a successful interaction. Return `classes`, with the known class for a placed item."""
        item_mask = self._masks.add_interaction(
            action,
            target % CLASS_COUNT,
            self.held_class,
            (self.pose, self.pitch),
            self._select_pixels(target),
            is_changed,
        )
        return classes if item_mask is None else np.where(item_mask, np.uint8(self.held_class), classes)

    def predict_pitch(self, action: str | None, frame: NDArray[np.uint8]) -> int:
        """Return the pitch that `update` will have for `action` and the `frame` after it."""
        if action not in HORIZON_DELTAS or self._frame is None:
            return self.pitch
        has_moved = has_changed_region(compare_frames(self._frame, frame), _MIN_COLOR_CHANGES[False])
        return self.pitch + HORIZON_DELTAS[action] * has_moved

    def _update_map(self, view: View) -> None:
        self.view, (x, z, heading), occupancy, objects = view, self.pose, self.occupancy, self.objects
        occupancy.cells[x, z] = occupancy_map.VISITED
        occupancy_map.update_occupancy(occupancy, view)
        self.detected = object_memory.update_objects(objects, view, x, z, heading)
        self._masks.add_detections(self.detected, (self.pose, self.pitch))
        self.routes = path_planner.plan_routes(occupancy, x, z, heading, self.pitch)
        self.goals = path_planner.select_goals(self.routes, objects, self.detected)
        self._masks.redirect_goals(self.goals, self.routes, objects)
        first_actions, pitch, self.exploration_cost = path_planner.plan_exploration(
            self.exploration, self.routes, occupancy, objects, self.detected
        )
        self.exploration_hint = path_planner.select_hint(first_actions, pitch, self.routes, occupancy)

    def get_hint(self, target: int) -> int:
        """Return the next navigation action towards `target`, or NO_HINT."""
        score, *_, i, j, heading, pitch = self.goals[target].item()
        if score == np.inf:
            return path_planner.NO_HINT
        return path_planner.select_hint(
            int(self.routes.first_actions[i, j, heading]), pitch, self.routes, self.occupancy
        )

    def is_open(self, class_id: int) -> bool:
        return any(door.class_id == class_id for door in self.open_doors)

    def create_mask(self, target: int) -> NDArray[np.bool_]:
        """Return [300, 300]: the mask to act on `target` with."""
        return (
            self._select_pixels(target).repeat(FRAME_SIZE // VIEW_SIZE, 0).repeat(FRAME_SIZE // VIEW_SIZE, 1)
        )

    def _select_pixels(self, target: int) -> NDArray[np.bool_]:
        """Return the stored mask of `target`, or else the pixels of its class near its best pixel."""
        if (stored_mask := self._masks.get_mask(target, (self.pose, self.pitch))) is not None:
            return stored_mask
        class_id, pixel = target % CLASS_COUNT, self.detected.pixels[target]
        mask = (self.view.classes == class_id) & ~self.view.is_held & (pixel >= 0)
        mask &= _measure_distances(self.view.points, self._get_position(pixel)) < _MASK_RADII[class_id]
        # ALFRED selects by IoU, so a few pixels of a small neighbour could outweigh a large target.
        if IS_FURNITURE[class_id] and (interior := ndimage.binary_erosion(mask)).sum() > 0.4 * mask.sum():
            mask = interior
        return mask

    def _get_position(self, pixel: int) -> Float32Array:
        return self.view.points[divmod(pixel, VIEW_SIZE) if pixel >= 0 else (VIEW_SIZE // 2,) * 2]

    def _expects_change(self, action: str, class_id: int) -> bool:
        """Return whether `action` must change the view. A lid, a switch or a move on empty floor may not."""
        if action in ("OpenObject", "CloseObject"):
            return bool(HAS_DOOR[class_id])
        if action.startswith("Toggle"):
            return self._frame is not None and CLASSES[class_id] in LAMPS
        if action != "MoveAhead_25":
            return action in HORIZON_DELTAS or action in INTERACTIONS
        view, next_cell = self.view, self.pose.ahead
        is_clear = self.occupancy.cells[next_cell] and self.occupancy.clearance[next_cell] > _DOOR_RADIUS
        is_obstacle = (view.points[:, VIEW_SIZE // 2, 1] > 0.3) & ~view.is_held[:, VIEW_SIZE // 2]
        return bool(view.classes[~view.is_held].any() or is_obstacle.any() or not is_clear)

    def _apply_movement(self, action: str, target: int) -> None:
        if action == "MoveAhead_25" and self.has_failed:
            self.occupancy.cells[self.pose.ahead] = occupancy_map.COLLIDED
            self.collision_count += 1
        elif self.has_failed:  # The held item blocks this look, so `target` needs another pose.
            object_memory.add_failed_attempt(self.objects, target, *self.pose)
        else:
            x, z, heading = self.pose.apply_action(action)
            self.pose = Pose(min(max(x, 3), MAP_SIZE - 4), min(max(z, 3), MAP_SIZE - 4), heading)
            self.pitch += HORIZON_DELTAS.get(action, 0)

    def _record_failure(self, action: str, target: int, position: Float32Array) -> None:
        """Exclude the pose. Exclude the object too if it is a full surface, or has failed twice before."""
        class_id, objects = target % CLASS_COUNT, self.objects
        object_memory.add_failed_attempt(objects, target, *self.pose)
        objects.state["door_collision_count"] += action == "OpenObject"
        self.failed_interactions.append((class_id, position))
        failure_count = sum(
            failed_class == class_id and np.linalg.norm(position - failure_position) < _DOOR_RADIUS
            for failed_class, failure_position in self.failed_interactions
        )
        if action == "PutObject" and not HAS_DOOR[class_id]:
            object_memory.exclude_region(objects, class_id, position, _SURFACE_RADIUS)
        elif failure_count > 2:
            object_memory.exclude_region(objects, class_id, position, _DOOR_RADIUS)

    def _apply_interaction(
        self,
        action: str,
        target: int,
        position: Float32Array,
        current_view: View,
        is_changed: NDArray[np.bool_],
    ) -> None:
        class_id, objects = target % CLASS_COUNT, self.objects
        self.last_target_class, self.idle_step_count, self.failed_interactions = class_id, 0, []
        self.action_counts.clear()
        objects.state["attempt_count"] = objects.detections["miss_count"] = 0
        if action != "OpenObject" and not self.open_doors:
            objects.state["door_collision_count"] = 0
        if IS_FURNITURE[class_id]:
            objects.interaction_poses[CLASS_COUNT + class_id] = *self.pose, self.pitch
        elif action == "SliceObject" and (slice_class := CLASS_IDS.get(f"{CLASSES[class_id]}Sliced")):
            objects.interaction_poses[slice_class] = *self.pose, self.pitch
        if action in ("PickupObject", "SliceObject"):
            self.held_class = class_id if action == "PickupObject" else self.held_class
            self._remove_object(class_id, position)
        elif action == "PutObject":
            self._apply_put(target, position, current_view, is_changed)
        elif action == "OpenObject":
            self._apply_open(class_id, position, current_view, is_changed)
        elif action == "CloseObject" and HAS_DOOR[class_id] and self.open_doors:
            self._apply_close(class_id)
        elif target < CLASS_COUNT:
            self._set_anchor(class_id, position, _SURFACE_RADIUS if action == "CloseObject" else _DOOR_RADIUS)

    def _remove_object(self, class_id: int, position: Float32Array) -> None:
        self.objects.anchors[class_id] = 0
        detections, regions = object_memory.get_detections(self.objects), self.objects.excluded_regions
        for rows, name in ((detections, "evidence"), (regions, "radius")):
            distances = _measure_distances(np.stack([rows[axis] for axis in "xyz"], 1), position)
            rows[name][(rows["class_id"] == class_id) & (distances < _DOOR_RADIUS)] = 0

    def _apply_put(
        self, target: int, position: Float32Array, current_view: View, is_changed: NDArray[np.bool_]
    ) -> None:
        class_id, held_class, objects = target % CLASS_COUNT, self.held_class, self.objects
        radius, center = _PLACEMENT_RADII[class_id], position
        if HAS_DOOR[class_id] and target >= CLASS_COUNT:
            center = np.array(objects.anchors[class_id].item()[:3])
        is_item = (
            is_changed
            & (current_view.classes == held_class)
            & (_measure_distances(current_view.points, center) < radius)
        )
        if (
            sphere := _fit_sphere(current_view.points, is_item & (self.view.classes != held_class), is_item)
        ) is None:
            objects.anchors[held_class] = (*center, radius, objects.state["detection_count"][0])
            object_memory.exclude_region(
                objects, held_class, position, max(_SURFACE_RADIUS, _DELIVERY_RADII[held_class])
            )
        else:
            objects.anchors[held_class] = (*sphere, 0)
            object_memory.exclude_region(
                objects, held_class, sphere[:3], max(sphere[3], _DELIVERY_RADII[held_class])
            )
        if target < CLASS_COUNT:
            self._set_anchor(class_id, position, _DOOR_RADIUS)
        self.held_class = 0

    def _apply_open(
        self, class_id: int, position: Float32Array, current_view: View, is_changed: NDArray[np.bool_]
    ) -> None:
        previous_view, objects, is_changed = (
            self.view,
            self.objects,
            is_changed & (current_view.classes == class_id),
        )
        is_deeper = current_view.depth > (1 + object_memory.DEPTH_TOLERANCE) * previous_view.depth
        is_interior = is_changed & (previous_view.classes == class_id) & is_deeper
        door = _fit_sphere(previous_view.points, is_interior)
        door = np.array([*position, _ITEM_RADIUS]) if door is None else door
        interior = _fit_sphere(current_view.points, is_interior, is_changed)
        x, y, z = (door if interior is None else interior)[:3]
        if IS_TALL_DOOR[class_id] and not is_interior.any():  # The view shows a side, not the opening.
            x, z = position[::2] + WIDTHS[class_id] / 3 * np.array(DIRECTIONS[self.pose.heading])
            object_memory.add_failed_attempt(objects, CLASS_COUNT + class_id, *self.pose)
        heights = _list_shelf_heights(class_id) or [y]
        self.open_doors.append(_OpenDoor(class_id, door[:3], self.occupancy.obstacles["evidence"].copy()))
        self._set_anchor(class_id, np.array([x, heights[0], z]), _SURFACE_RADIUS)
        object_memory.exclude_region(objects, class_id, door[:3], min(door[3], _DOOR_RADIUS))
        object_memory.exclude_region(objects, class_id, position, _ITEM_RADIUS)
        for height in heights if HAS_DOOR[class_id] else ():
            object_memory.add_hidden_position(objects, x, height, z)

    def _apply_close(self, class_id: int) -> None:
        """Restore the obstacles from before the door was opened, and cancel `BEHIND_DOOR` inspections."""
        door, inspections = self.open_doors.pop(), self.objects.detections["inspection"]
        occupancy_map.restore_obstacles(self.occupancy, door.obstacle_evidence)
        inspections[inspections == object_memory.BEHIND_DOOR] = 0
        self._set_anchor(class_id, door.position, _CLOSED_DOOR_RADII[class_id])

    def _set_anchor(self, class_id: int, position: Float32Array, radius: float) -> None:
        """Store the anchor of `class_id`. For a door class with one instance, it covers the object."""
        is_unique_door = HAS_DOOR[class_id] and INSTANCE_COUNTS[class_id] == 1
        self.objects.anchors[class_id] = (*position, max(radius, 0.8 * _SIZES[class_id] * is_unique_door), 0)


def _list_shelf_heights(class_id: int) -> list[float]:
    """Return the heights to view inside a class that is too tall for one view, the middle first."""
    return [HEIGHTS[class_id] * fraction for fraction in (0.5, 0.25, 0.75) if IS_TALL_DOOR[class_id]]


def _measure_distances(points: Float32Array, position: Float32Array) -> Float32Array:
    offsets = points - position
    return np.sqrt(np.einsum("...i,...i", offsets, offsets))


def _fit_sphere(points: Float32Array, *masks: NDArray[np.bool_]) -> Float32Array | None:
    """Return a central point of the first non-empty mask, and a radius that covers most of the others."""
    for mask in masks:
        if len(masked_points := points[mask]):
            center = masked_points[_measure_distances(masked_points, masked_points.mean(0)).argmin()]
            radius = np.quantile(_measure_distances(masked_points, center), 0.95)
            return np.array([*center, min(1.4 * radius + 0.08, _SURFACE_RADIUS)])
    return None

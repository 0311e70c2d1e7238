"""Masks of the handled objects, taken from the changes between colour frames.

Predicted classes miss thin, transparent and partly hidden items. But a frame changes exactly where an
interaction moved something, and that mask is valid again whenever the camera has the same pose.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from alfred_ext.data.classes import CLASS_IDS, CLASSES
from alfred_ext.navigation.camera import VIEW_SIZE
from alfred_ext.navigation.class_properties import CLASS_COUNT, HAS_DOOR
from alfred_ext.navigation.object_memory import FrameDetections, ObjectMemory
from alfred_ext.navigation.path_planner import UNREACHABLE, Routes
from alfred_ext.worlds.grid import Pose

Mask = NDArray[np.bool_]

_HAND_REGION = np.s_[66:, 35:65]
"""A held item covers some of these pixels."""
_MIN_ITEM_AREA, _ASSUMED_DISTANCE = 3, 1.0


class _StoredMask(NamedTuple):
    camera: tuple[Pose, int]
    """The pose and the pitch."""
    mask: Mask


class MaskMemory:
    def __init__(self) -> None:
        self.held_mask = np.zeros((VIEW_SIZE, VIEW_SIZE), np.bool_)
        """The held item's pixels, which are the same in every frame."""
        self._masks: dict[int, _StoredMask] = {}
        self._closed_door_masks: dict[int, _StoredMask] = {}

    def add_interaction(
        self,
        action: str,
        class_id: int,
        held_class: int,
        camera: tuple[Pose, int],
        used_mask: Mask,
        is_changed: Mask,
    ) -> Mask | None:
        """Record a successful `action` on `used_mask`. After a put, return the item's mask, if any."""
        target, item_mask = CLASS_COUNT + class_id, None
        if action == "PickupObject":
            self._masks.pop(target, None)
            self._masks.pop(class_id, None)
            held_region = _select_region(is_changed, _HAND_REGION)
            self.held_mask = ndimage.binary_fill_holes(ndimage.binary_dilation(held_region, iterations=2))
        elif action == "SliceObject" and (slice_class := CLASS_IDS.get(f"{CLASSES[class_id]}Sliced")):
            self._masks[slice_class] = _StoredMask(camera, used_mask)
        elif action == "OpenObject" and HAS_DOOR[class_id]:
            self._closed_door_masks[target] = _StoredMask(camera, used_mask)
            self._masks[target] = _StoredMask(camera, _select_region(is_changed))
        elif action == "CloseObject" and target in self._closed_door_masks:
            self._masks[target] = self._closed_door_masks.pop(target)
        elif target not in self._closed_door_masks:
            self._masks[target] = _StoredMask(camera, used_mask)
        if action == "PutObject":
            self._masks.pop(CLASS_COUNT + held_class, None)
            if (region := _select_region(is_changed & ~self.held_mask)).sum() >= _MIN_ITEM_AREA:
                self._masks[CLASS_COUNT + held_class] = _StoredMask(camera, item_mask := region)
            self.held_mask = np.zeros_like(self.held_mask)
        return item_mask

    def remove_mask(self, target: int, camera: tuple[Pose, int]) -> None:
        """Forget the mask of `target` if it was taken from `camera`, where an interaction has just failed."""
        if self.get_mask(target, camera) is not None:
            del self._masks[target]

    def get_mask(self, target: int, camera: tuple[Pose, int]) -> Mask | None:
        """Return the unoccluded pixels of `target`, if they were recorded from `camera`."""
        stored = self._masks.get(target)
        if stored is None or stored.camera != camera or not (mask := stored.mask & ~self.held_mask).any():
            return None
        return mask

    def add_detections(self, detected: FrameDetections, camera: tuple[Pose, int]) -> None:
        """Mark each target as within reach that has a mask for `camera`."""
        for target in self._masks:
            if (mask := self.get_mask(target, camera)) is not None:
                pixels = np.flatnonzero(mask)
                detected.areas[target], detected.distances[target] = len(pixels), _ASSUMED_DISTANCE
                detected.pixels[target] = pixels[len(pixels) // 2]

    def redirect_goals(self, goals: np.ndarray, routes: Routes, objects: ObjectMemory) -> None:
        """Lead back to a target's recorded camera, once the target was not found where the map has it."""
        missed_targets = objects.failed_attempts[: objects.state["attempt_count"][0], 0]
        for target, (((x, z, heading), pitch), _) in self._masks.items():
            goal, state = goals[target], (x - routes.low_x, z - routes.low_z, heading)
            is_missed = goal["score"] == np.inf or target in missed_targets
            if is_missed and (cost := routes.costs[state]) < UNREACHABLE:
                goal["score"], goal["pitch"] = cost, pitch
                goal["i"], goal["j"], goal["heading"] = state
                if (anchor := objects.anchors[target % CLASS_COUNT])["radius"]:
                    goal["x"], goal["y"], goal["z"] = anchor["x"], anchor["y"], anchor["z"]


def _select_region(mask: Mask, window: tuple[slice, slice] = np.s_[:, :]) -> Mask:
    """Return the connected region of `mask` that has the most pixels in `window`."""
    labels, _ = ndimage.label(mask, np.ones((3, 3)))
    counts = np.bincount(labels[window].ravel(), minlength=2)[1:]
    return (labels == counts.argmax() + 1) & counts.any()

"""Observations from a world's event, and target selection on its instance image."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from alfred_ext.data.classes import get_class_id
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.worlds.contract import Event, Metadata, Observation, Sensors

_INTERACTIVE_FLAGS = ("pickupable", "receptacle", "openable", "toggleable", "sliceable")


class InstanceRuns(NamedTuple):
    """The run-length encoding of the instance image in row-major order."""

    starts: NDArray[np.intp]
    lengths: NDArray[np.intp]
    instances: NDArray[np.intp]
    """For each run, an index into `object_ids`."""
    object_ids: list[str]
    """An empty string for a colour that maps to no object."""


def compute_instance_runs(event: Event, split_by: NDArray[np.bool_] | None = None) -> InstanceRuns:
    """Run-length encode the instance image. Also start a run wherever `split_by`, [300 * 300], changes."""
    pixels = event.instance_segmentation_frame.reshape(-1, 3)
    is_run_start = np.zeros(len(pixels), np.bool_)
    is_run_start[0] = True
    channels = [event.instance_image.ravel()] if hasattr(event, "instance_image") else pixels.T
    for values in (*channels, *([] if split_by is None else [split_by])):
        is_run_start[1:] |= values[1:] != values[:-1]
    starts = np.flatnonzero(is_run_start)
    codes = pixels[starts] @ np.array([1 << 16, 1 << 8, 1])
    colors, instances = np.unique(codes, return_inverse=True)
    names = event.color_to_object_id
    object_ids = [names.get((code >> 16, code >> 8 & 255, code & 255), "") for code in colors.tolist()]
    return InstanceRuns(starts, np.diff(starts, append=len(is_run_start)), instances, object_ids)


def resize_nearest(image: NDArray[Any], size: int) -> NDArray[Any]:
    """Resize [side, side, ...] to [size, size, ...] by sampling at pixel centres."""
    centres = (2 * np.arange(size) + 1) * len(image) // (2 * size)
    return image.take(centres, 0).take(centres, 1)


def get_semantic_images(event: Any, size: int) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Return the class image and the depth image in metres, each [size, size]."""
    if hasattr(event, "render_semantics"):
        return event.render_semantics(size)
    # Derive classes from the instance image, not Unity's class image, so that they agree with the masks.
    runs = compute_instance_runs(event)
    classes = np.array([get_class_id(object_id) for object_id in runs.object_ids], np.uint8)[runs.instances]
    image = classes.repeat(runs.lengths).reshape(FRAME_SIZE, FRAME_SIZE)
    return resize_nearest(image, size), resize_nearest(event.depth_frame, size) / np.float32(1000)


def get_color_image(event: Any, size: int) -> NDArray[np.uint8]:
    """Return the RGB image, [size, size, 3]. Resize `event.frame` unless `event` has `render_color`."""
    if size == FRAME_SIZE:
        return event.frame
    if hasattr(event, "render_color"):
        return event.render_color(size)
    return np.asarray(Image.fromarray(event.frame).resize((size, size), Image.Resampling.LANCZOS))


def create_observation(event: Event, sensors: Sensors, previous_action: str | None) -> Observation:
    """Return copies of the images, since events cache theirs and the client's are read-only views."""
    observation: Observation = {"previous_action": previous_action}
    if sensors.frame:
        observation["frame"] = get_color_image(event, sensors.frame_size).copy()
    if sensors.semantic_size:
        classes, depth = get_semantic_images(event, sensors.semantic_size)
        observation["classes"], observation["depth"] = classes.copy(), depth.copy()
    return observation


def select_object(event: Event, mask: NDArray[np.bool_]) -> str | None:
    """Return the id of the interactive object, not held, whose pixels have the highest IoU with `mask`.

    As in the official evaluator there is no threshold. Ties are broken by the larger overlap, and then by the
    first overlapping pixel in row-major order.
    """
    flat_mask = mask.ravel().astype(np.bool_, copy=False)
    runs = compute_instance_runs(event, split_by=flat_mask)
    is_selected = flat_mask[runs.starts]
    areas = np.bincount(runs.instances, runs.lengths)
    overlaps = np.bincount(runs.instances, runs.lengths * is_selected)
    ious = overlaps / (areas + overlaps.sum() - overlaps)
    overlapping_instances = dict.fromkeys(runs.instances[is_selected].tolist())
    ranked_instances = sorted(overlapping_instances, key=lambda index: (-ious[index], -overlaps[index]))
    return _find_first_interactive(event, (runs.object_ids[index] for index in ranked_instances))


def select_class(event: Event, class_id: int) -> str | None:
    """Return the id of the interactive object of `class_id`, not held, that covers the most pixels."""
    runs = compute_instance_runs(event)
    areas = np.bincount(runs.instances, runs.lengths)
    ranked_ids = (runs.object_ids[index] for index in np.argsort(-areas, kind="stable").tolist())
    return _find_first_interactive(
        event, (object_id for object_id in ranked_ids if get_class_id(object_id) == class_id)
    )


def _find_first_interactive(event: Event, object_ids: Iterable[str]) -> str | None:
    metadata = event.metadata
    held_id = get_held_id(metadata)
    for object_id in object_ids:
        if object_id and object_id != held_id:
            entry = find_object(metadata, object_id)
            if entry and any(map(entry.get, _INTERACTIVE_FLAGS)):
                return object_id
    return None


def find_object(metadata: Metadata, object_id: str) -> Metadata | None:
    return next((entry for entry in metadata["objects"] if entry["objectId"] == object_id), None)


def get_held_id(metadata: Metadata) -> str | None:
    return next((item["objectId"] for item in metadata["inventoryObjects"]), None)

"""A trajectory's frames on disk: one before each action, and one at the stop."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import read_json, wrap_read_errors
from alfred_ext.data.schema import Image, TrajectoryDetails
from alfred_ext.data.trajectory import TRAJECTORY_DESCRIPTION, Trajectory

RAW_FRAME_DIRECTORY, HIGH_RES_FRAME_DIRECTORY = FRAME_DIRECTORIES = ("raw_images", "high_res_images")
AUGMENTED_FILE = "augmented_traj_data.json"
"""ALFRED's `augment_trajectories.py` lists the frames of `HIGH_RES_FRAME_DIRECTORY` in this file."""
_SUFFIXES = (".png", ".jpg", ".jpeg")


def get_frame_directory(trajectory: Trajectory) -> Path:
    """Return `RAW_FRAME_DIRECTORY`, unless only `HIGH_RES_FRAME_DIRECTORY` exists."""
    raw_directory, high_res_directory = (trajectory.directory / name for name in FRAME_DIRECTORIES)
    return high_res_directory if not raw_directory.is_dir() and high_res_directory.is_dir() else raw_directory


def has_frames(trajectory: Trajectory) -> bool:
    return get_frame_directory(trajectory).is_dir()


def find_first_images(trajectory: Trajectory, images: Sequence[Image], json_path: Path) -> list[int]:
    """Return the index in `images` of each action's first frame."""
    first_positions = {image.low_idx: position for position, image in reversed(list(enumerate(images)))}
    if missing_indices := [index for index in range(len(trajectory.actions)) if index not in first_positions]:
        raise UserError(f"{json_path}: `images` lists no frame for action {missing_indices[0]}")
    return [first_positions[index] for index in range(len(trajectory.actions))]


def list_frame_files(trajectory: Trajectory) -> list[Path]:
    """Return N + 1 files for N actions. Match by stem, because `images` lists JPEG files as .png too."""
    directory = get_frame_directory(trajectory)
    json_path = (
        directory.with_name(AUGMENTED_FILE) if directory.name == HIGH_RES_FRAME_DIRECTORY else trajectory.path
    )
    images = read_json(json_path, TrajectoryDetails, TRAJECTORY_DESCRIPTION).images
    positions = find_first_images(trajectory, images, json_path)
    if directory.name == HIGH_RES_FRAME_DIRECTORY:
        # Without --smooth_nav or --time_delays, the script saves an action's only frame after the action.
        counts = Counter(image.low_idx for image in images)
        positions = [max(position - (counts[index] == 1), 0) for index, position in enumerate(positions)]
    with wrap_read_errors(directory, "a directory of frames"):
        paths_by_stem = {file.stem: file for file in directory.iterdir() if file.suffix.lower() in _SUFFIXES}
    stems = [Path(image.image_name).stem for image in images]
    required_stems = [stems[position] for position in positions]
    # The frames after the last action continue the numbering, but are not in `images`.
    required_stems.append(max([stems[-1], *(name for name in paths_by_stem if name.isdigit())]))
    if missing_stems := [name for name in required_stems if name not in paths_by_stem]:
        raise UserError(
            f"{directory} is incomplete: {len(missing_stems):,} of {len(required_stems):,} required frames "
            f"are missing, first {missing_stems[0]}. Unpack or render this trajectory again"
        )
    return [paths_by_stem[name] for name in required_stems]


def read_frame(path: Path) -> NDArray[np.uint8]:
    """Return the image at `path` as RGB, [height, width, 3]."""
    with wrap_read_errors(path, "an image"), PIL.Image.open(path) as image:
        return np.asarray(image.convert("RGB"))

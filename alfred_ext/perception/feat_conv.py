"""A reader for ALFRED's `feat_conv.pt` and similar files, in every row layout. It runs no pickled code."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import read_pickle
from alfred_ext.data.trajectory import Trajectory
from alfred_ext.perception.extractor import FEAT_CONV_FILE, Extractor, Features, format_shape, to_feature_maps
from alfred_ext.perception.feature_store import hash_frame
from alfred_ext.perception.frames import find_first_images

_UNLISTED_FRAME_COUNT = 10


class FeatConvFiles:
    """A `FeatureSource` that reads one file in each trajectory's directory."""

    world: str | None = None

    def __init__(
        self, trajectories: Sequence[Trajectory], file: str = FEAT_CONV_FILE, name: str | None = None
    ) -> None:
        """`name` is the network that computed the files. The first file determines the expected shape."""
        paths = (get_feat_conv_path(trajectory, file) for trajectory in trajectories)
        if (first_path := next(filter(Path.is_file, paths), None)) is None:
            raise UserError(f"no trial directory contains {file}")
        self.file, self.extractor = (
            file,
            Extractor(name or file, shape=tuple(_load_tensor(first_path).shape[1:])),
        )
        self._reported_layouts: set[str] = set()

    def get_loader(self, trajectory: Trajectory) -> Callable[[], Features]:
        if not (path := get_feat_conv_path(trajectory, self.file)).is_file():
            raise UserError(f"{path} is missing, although other trajectories have this file")
        return partial(self._read_features, trajectory)

    def has_replay_failed(self, trajectory: Trajectory) -> bool:
        return False

    def hash_frames(self, trajectory: Trajectory) -> list[str]:
        return [hash_frame(row.tobytes()) for row in self.get_loader(trajectory)()]

    def _read_features(self, trajectory: Trajectory) -> Features:
        features, layout = read_feat_conv(trajectory, self.file, self.extractor.shape)
        if layout not in self._reported_layouts:
            self._reported_layouts.add(layout)
            log_message(f"Found {self.file} with {layout}.")
        return features


def get_feat_conv_path(trajectory: Trajectory, file: str = FEAT_CONV_FILE) -> Path:
    return trajectory.directory / file


def read_feat_conv(
    trajectory: Trajectory, file: str = FEAT_CONV_FILE, expected_shape: tuple[int, ...] | None = None
) -> tuple[Features, str]:
    """Return [actions + 1, channels, height, width], where row t precedes action t, and the file's layout."""
    path = get_feat_conv_path(trajectory, file)
    features = _load_tensor(path)
    if expected_shape and (shape := tuple(features.shape[1:])) != expected_shape:
        raise UserError(
            f"{path} has rows of shape {format_shape(shape)}, expected {format_shape(expected_shape)}"
        )
    rows, layout = _select_rows(trajectory, len(features), path)
    return to_feature_maps(features.detach()[rows].half().numpy(), path), layout


def _load_tensor(path: Path) -> torch.Tensor:
    features = read_pickle(path, "the features", "a tensor")
    if not isinstance(features, torch.Tensor) or not 2 <= features.ndim <= 4:
        raise UserError(f"{path}: expected a tensor with 2 to 4 dimensions, such as rows x 512 x 7 x 7")
    return features


def _select_rows(trajectory: Trajectory, row_count: int, path: Path) -> tuple[list[int], str]:
    action_count = len(trajectory.actions)
    if row_count == action_count + 1:
        return list(range(row_count)), "a row for each action and one for the stop"
    if row_count == action_count:
        return [*range(row_count), row_count - 1], "a row for each action; the stop reuses the last row"
    images = trajectory.read_details().images
    if images and row_count in (len(images), len(images) + _UNLISTED_FRAME_COUNT):
        rows = find_first_images(trajectory, images, trajectory.path)
        return [*rows, row_count - 1], "all frames; each action's first is used"
    raise UserError(
        f"{path}: {row_count:,} rows fit no known layout. For {action_count:,} actions, expected "
        f"{action_count + 1:,}, {action_count:,}, {len(images):,} or {len(images) + _UNLISTED_FRAME_COUNT:,}"
    )

"""A trained perception network: its file format, and prediction."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from boltons.cacheutils import LRU
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import wrap_read_errors, write_bytes
from alfred_ext.core.provenance import hash_file
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.perception.resnet import fold_batch_norms
from alfred_ext.perception.segmentation_network import (
    MAX_DEPTH,
    OUTPUT_STRIDE,
    SegmentationNetwork,
    identify_backbone,
    to_images,
)

_FORMAT, _DESCRIPTION = "1", "the weights of `alfred-ext perception`"
_SCALE_SUFFIX, _MIN_QUANTIZED_SIZE = ".scale", 30_000
_CACHED_FRAME_COUNT, _CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 8192, 2, 64

Frame = NDArray[np.uint8]


class Perception(Protocol):
    def predict(self, frames: Sequence[Frame]) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """Map RGB frames to class ids and to planar depth in metres, each [frames, side, side]."""


class CellPrediction(NamedTuple):
    """The images are [100, 100]."""

    classes: NDArray[np.uint8]
    confidences: NDArray[np.float16]
    """The probability of each cell's class."""
    depth: NDArray[np.float32]


class NetworkPerception:
    def __init__(self, path: Path, device: torch.device) -> None:
        self._weights_hash, self._device = hash_file(path, _DESCRIPTION), device
        network = _load_network(path).eval()
        fold_batch_norms(network)
        self._network = network.to(device).to(memory_format=torch.channels_last)
        # Failed actions, revisited poses and the annotations of one trajectory repeat frames.
        self._cache = LRU(max_size=_CACHED_FRAME_COUNT)

    def get_fingerprint_state(self) -> object:
        return type(self), self._weights_hash

    def predict(
        self, frames: Sequence[Frame], pitches: Sequence[int] | None = None
    ) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """Map RGB `frames`, each uint8 [300, 300, 3], to class ids and to planar depth in metres.

        Both results are [frames, 300, 300], and constant within each block of 3 x 3 pixels.
        `pitches` are the camera's angles below the horizon in degrees. By default they are estimated.
        """
        predictions = self.predict_cells(frames, pitches)
        shape = (len(predictions), FRAME_SIZE, FRAME_SIZE)
        classes, depth = np.empty(shape, np.uint8), np.empty(shape, np.float32)
        for index, prediction in enumerate(predictions):
            classes[index], depth[index] = (
                image.repeat(OUTPUT_STRIDE, 1).repeat(OUTPUT_STRIDE, 0)
                for image in (prediction.classes, prediction.depth)
            )
        return classes, depth

    def predict_cells(
        self, frames: Sequence[Frame], pitches: Sequence[int] | None = None
    ) -> list[CellPrediction]:
        """Return the network's output for each frame. The arrays are cached, and must not be modified."""
        arrays = [_check_frame(frame, index) for index, frame in enumerate(frames)]
        if pitches is not None and len(pitches) != len(arrays):
            raise UserError(f"`pitches` has length {len(pitches)}, expected {len(arrays)}")
        keys = [
            (hashlib.sha256(array.data).digest(), None if pitches is None else int(pitches[index]))
            for index, array in enumerate(arrays)
        ]
        results = {key: self._cache[key] for key in keys if key in self._cache}
        uncached_frames = list(
            {key: array for key, array in zip(keys, arrays, strict=True) if key not in results}.items()
        )
        batch_size = _CPU_BATCH_SIZE if self._device.type == "cpu" else _GPU_BATCH_SIZE
        for start in range(0, len(uncached_frames), batch_size):
            batch_keys, batch = zip(*uncached_frames[start : start + batch_size], strict=True)
            batch_pitches = (
                None if pitches is None else torch.tensor([key[1] for key in batch_keys], device=self._device)
            )
            for key, *images in zip(
                batch_keys, *self._run_network(np.stack(batch), batch_pitches), strict=True
            ):
                results[key] = self._cache[key] = CellPrediction(*map(np.copy, images))
        return [results[key] for key in keys]

    @torch.inference_mode()
    def _run_network(self, frames: Frame, pitches: torch.Tensor | None) -> list[np.ndarray]:
        logits, log_depth, _ = self._network(to_images(torch.from_numpy(frames).to(self._device)), pitches)
        confidences, classes = logits.softmax(3).max(3)
        outputs = classes.byte(), confidences.half(), log_depth.exp().clamp(max=MAX_DEPTH)
        return [output.cpu().numpy() for output in outputs]


def _check_frame(frame: Frame, index: int) -> Frame:
    array = np.ascontiguousarray(frame)
    if array.dtype != np.uint8 or array.shape != (FRAME_SIZE, FRAME_SIZE, 3):
        raise UserError(
            f"`frames[{index}]` is {array.dtype} {list(array.shape)}, expected uint8 [300, 300, 3]"
        )
    return array


def write_tensors(path: Path, tensors: Mapping[str, torch.Tensor]) -> None:
    contiguous_tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    write_bytes(path, save(contiguous_tensors, {"format": _FORMAT}))


@contextmanager
def open_tensors(path: Path, description: str) -> Iterator[dict[str, torch.Tensor]]:
    """Yield the content of a file of `write_tensors`. Report a missing or misshapen tensor as bad input."""
    try:
        with wrap_read_errors(path, description), safe_open(path, "pt") as file:
            if (version := (file.metadata() or {}).get("format")) != _FORMAT:
                raise UserError(f"{path}: not {description}: format is {version}, expected {_FORMAT}")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        yield tensors
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise UserError(f"{path}: not {description}: {error}") from error


def save_network(path: Path, network: SegmentationNetwork) -> None:
    """Store each large weight as int8, with a scale for each output channel."""
    tensors = dict(network.state_dict())
    for name, tensor in network.state_dict().items():
        if tensor.numel() >= _MIN_QUANTIZED_SIZE:
            scale = tensor.abs().amax(tuple(range(1, tensor.ndim)), keepdim=True).clamp(1e-12) / 127
            tensors |= {name: (tensor / scale).round().to(torch.int8), name + _SCALE_SUFFIX: scale}
    write_tensors(path, tensors)


def _load_network(path: Path) -> SegmentationNetwork:
    with open_tensors(path, _DESCRIPTION) as tensors:
        network = SegmentationNetwork(identify_backbone(tensors["stem.0.weight"]))
        network.load_state_dict(
            {name: tensors[name] * tensors.get(name + _SCALE_SUFFIX, 1) for name in network.state_dict()}
        )
    return network

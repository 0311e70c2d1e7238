"""`alfred-ext perception`: trains the network that predicts classes and depth, on rendered frames."""

import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from msgspec import structs
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.utils.data import DataLoader

from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.core.parallel import count_usable_cores
from alfred_ext.core.run_directory import METRICS_FILE, Mode, open_run_directory, write_metrics
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.layout import TRAIN
from alfred_ext.data.trajectory import Trajectory, read_scene_number
from alfred_ext.perception.augmentation import augment_images
from alfred_ext.perception.frame_buffer import FrameBuffer, Scene, SceneDataset
from alfred_ext.perception.loss import compute_loss
from alfred_ext.perception.metrics import compute_perception_metrics
from alfred_ext.perception.model import open_tensors, save_network, write_tensors
from alfred_ext.perception.muon import Muon
from alfred_ext.perception.resnet import fetch_weights
from alfred_ext.perception.segmentation_network import (
    ARCHITECTURES,
    SegmentationNetwork,
    identify_backbone,
    to_images,
)
from alfred_ext.perception.settings import MODEL_FILE, VALIDATION_ROOMS, PerceptionSettings
from alfred_ext.perception.training_frames import FRAMES_PER_SCENE
from alfred_ext.worlds.replica.room_geometry import load_geometry

_STATE_FILE = "training_state.safetensors"
_WARMUP_FRACTION, _DECAY_FRACTION = 0.015, 0.7
_LEARNING_RATE_FACTORS = {"encoder": 0.6, "classifier": 2.0}
_MIN_SHARD_SIZE = 8
_FRAME_BYTES, _PREFILLED_BATCH_COUNT = 320_000, 16
_MIN_SAMPLES_PER_FRAME = 2
"""Rendering pauses at this ratio, to leave the cores to training."""
_SAVE_SECONDS = {"cpu": 300, "cuda": 60}


def train_perception(
    corpus: Corpus,
    settings: PerceptionSettings,
    output_directory: Path | None,
    mode: Mode,
    device: torch.device,
) -> tuple[Path, dict[str, Any]]:
    """Train in the imported rooms of the train split. Return the run directory and its metrics."""
    rooms = _group_by_room(corpus)
    held_out_rooms = {
        room_number: rooms.pop(room_number)
        for room_number in VALIDATION_ROOMS
        if room_number in rooms and len(rooms) > 1
    }
    settings = _resolve_settings(settings, device)
    assert settings.buffer_size
    torch.manual_seed(settings.seed)
    trainer = _Trainer(settings, device)
    patterns = (METRICS_FILE, MODEL_FILE, _STATE_FILE)
    with open_run_directory(
        "perception", output_directory, settings, mode, result_patterns=patterns
    ) as run_directory:
        trainer.load_state(run_directory / _STATE_FILE)
        dataset, worker_count = (
            SceneDataset(rooms, settings.seed, is_randomized=True),
            max(count_usable_cores() - 1, 1),
        )
        dataset[0]  # Compiles the renderer once, before the workers start.
        indices, validation = range(settings.validation_scenes), []
        if held_out_rooms:
            validation_set = SceneDataset(held_out_rooms, settings.seed, is_randomized=False)
            validation = list(DataLoader(validation_set, None, sampler=indices, num_workers=worker_count))
        first_index = trainer.frame_count // FRAMES_PER_SCENE
        with closing(FrameBuffer(dataset, first_index, settings.buffer_size, worker_count, device)) as buffer:
            trainer.run_training(buffer, run_directory)
        metrics: dict[str, Any] = {"samples": trainer.sample_count, "frames": trainer.frame_count}
        if validation:
            metrics["held_out_rooms"] = trainer.validate_network(validation)
        write_metrics(run_directory, metrics | {"caveats": ["frames from the replica"]})
    return run_directory, metrics


def _group_by_room(corpus: Corpus) -> dict[int, list[Trajectory]]:
    imported_rooms, rooms = load_geometry("mesh").rooms, defaultdict(list)
    for trajectory in corpus.trajectories.get(TRAIN, ()):
        if (room_number := read_scene_number(trajectory.path)) in imported_rooms:
            rooms[room_number].append(trajectory)
    if not rooms:
        raise UserError(f"{corpus.root}: no trajectory of the train split is in an imported room")
    return dict(rooms)


def _resolve_settings(settings: PerceptionSettings, device: torch.device) -> PerceptionSettings:
    defaults = {"minutes": 480, "batch_size": 16, "buffer_size": 16000}
    if device.type == "cuda":
        buffer_size = int(0.6 * torch.cuda.mem_get_info(device)[0] / _FRAME_BYTES)
        defaults = {"minutes": 15, "batch_size": 192, "buffer_size": buffer_size}
    return structs.replace(
        settings, **{name: getattr(settings, name) or value for name, value in defaults.items()}
    )


def _create_network(backbone: str) -> SegmentationNetwork:
    try:
        weights = load_file(fetch_weights(backbone, "--backbone"))
        first_kernel = weights["conv1.weight" if "conv1.weight" in weights else "conv_stem.weight"]
        return SegmentationNetwork(identify_backbone(first_kernel), weights)
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise UserError(
            f"{backbone}: not safetensors weights of timm's {' or '.join(ARCHITECTURES)}"
        ) from error


class _Trainer:
    def __init__(self, settings: PerceptionSettings, device: torch.device) -> None:
        assert settings.minutes and settings.batch_size
        self._total_seconds, self._batch_size, self._device = (
            60 * settings.minutes,
            settings.batch_size,
            device,
        )
        self._network = _create_network(settings.backbone).to(device).to(memory_format=torch.channels_last)
        # The stem has the largest feature maps and few weights, so its backward pass is not worth its time.
        self._network.stem.requires_grad_(False).eval()
        peak_learning_rate = settings.learning_rate * (settings.batch_size / 128) ** 0.25
        self._optimizer = Muon(self._network, peak_learning_rate, _LEARNING_RATE_FACTORS)
        self._parameters = [parameter for parameter in self._network.parameters() if parameter.requires_grad]
        # The operations are too small to scale over cores, so each thread takes a part of the batch.
        thread_count = torch.get_num_threads() if device.type == "cpu" else 1
        self._shard_count = max(min(thread_count, settings.batch_size // _MIN_SHARD_SIZE), 1)
        self._pool = ThreadPoolExecutor(
            self._shard_count,
            initializer=torch.set_num_threads,
            initargs=(thread_count // self._shard_count,),
        )
        self.seconds, self.sample_count, self.frame_count = 0.0, 0, 0

    def load_state(self, path: Path) -> None:
        if not path.exists():
            return
        with open_tensors(path, "the state of a perception run") as tensors:
            self._network.load_state_dict({name: tensors[name] for name in self._network.state_dict()})
            self._optimizer.load_moments(tensors)
            self.seconds, sample_count, frame_count = tensors["progress"].tolist()
            self.sample_count, self.frame_count = int(sample_count), int(frame_count)

    def _save_state(self, run_directory: Path) -> None:
        tensors = dict(self._network.state_dict())
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise UserError(
                f"{run_directory}: the weights are not finite, and were not saved. Lower --learning-rate"
            )
        tensors |= self._optimizer.moments
        tensors["progress"] = torch.tensor(
            [self.seconds, self.sample_count, self.frame_count], dtype=torch.float64
        )
        write_tensors(run_directory / _STATE_FILE, tensors)
        save_network(run_directory / MODEL_FILE, self._network)

    def run_training(self, buffer: FrameBuffer, run_directory: Path) -> None:
        """Train for the remaining time, and save periodically, at the end and on an interrupt."""
        min_frame_count = _PREFILLED_BATCH_COUNT * self._batch_size
        previous_frame_count, first_sample = self.frame_count, self.sample_count
        buffer.insert_scenes(min_frame_count, min_frame_count)
        start, last_save_seconds = time.monotonic() - self.seconds, self.seconds
        try:
            with torch.backends.cudnn.flags(enabled=True, benchmark=True):
                while self.seconds < self._total_seconds:
                    new_frame_count = (self.sample_count - first_sample) // _MIN_SAMPLES_PER_FRAME
                    buffer.insert_scenes(0, min_frame_count + new_frame_count)
                    loss = self._train_step(buffer.sample_batch(self._batch_size))
                    self.seconds = time.monotonic() - start
                    self.frame_count = previous_frame_count + buffer.frame_count
                    if self.seconds - last_save_seconds > _SAVE_SECONDS.get(self._device.type, 300):
                        last_save_seconds = self.seconds
                        self._save_state(run_directory)
                        log_message(
                            f"{self.seconds / 60:.0f} of {self._total_seconds / 60:.0f} min: "
                            f"{self.sample_count:,} samples of {self.frame_count:,} frames, "
                            f"loss {loss.item():.3f}"
                        )
        finally:
            if self.sample_count > first_sample:
                self._save_state(run_directory)

    def _train_step(self, batch: Scene) -> Tensor:
        progress = self.seconds / self._total_seconds
        shards = zip(*(column.tensor_split(self._shard_count) for column in batch), strict=True)
        losses, gradients = zip(*self._pool.map(self._compute_gradients, shards), strict=True)
        for parameter, (first_gradient, *other_gradients) in zip(
            self._parameters, zip(*gradients, strict=True), strict=True
        ):
            parameter.grad = sum(other_gradients, first_gradient)
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._optimizer.step(min(progress / _WARMUP_FRACTION, 1, (1 - progress) / _DECAY_FRACTION))
        self.sample_count += self._batch_size
        return torch.stack(losses).mean()

    def _compute_gradients(self, shard: Sequence[Tensor]) -> tuple[Tensor, tuple[Tensor, ...]]:
        frames, *labels = shard
        images = augment_images(to_images(frames))
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._device.type == "cuda"):
            loss = compute_loss(self._network, images, *labels)
        return loss.detach(), torch.autograd.grad(loss, self._parameters)

    @torch.no_grad()
    def validate_network(self, scenes: Sequence[Scene]) -> dict[str, float]:
        self._network.eval()
        outputs = []
        for frames, classes, depth, _, pitches in scenes:
            logits, log_depth, _ = self._network(to_images(frames.to(self._device)), pitches.to(self._device))
            outputs.append((logits.argmax(3).byte().cpu(), log_depth.exp().cpu(), classes, depth))
        return compute_perception_metrics(
            *(torch.cat(column).numpy() for column in zip(*outputs, strict=True))
        )

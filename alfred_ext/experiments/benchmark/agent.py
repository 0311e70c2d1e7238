"""Benchmarks of training, offline scoring, inference and feature extraction, with synthetic features."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, islice

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

from alfred_ext.agents.examples import ExampleBuilder, build_vocabulary, get_observation_shapes
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.data.trajectory import Episode, Trajectory
from alfred_ext.experiments.benchmark.timing import Timing, measure_seconds
from alfred_ext.perception.extractor import IMAGENET, Extractor, Features
from alfred_ext.perception.resnet import ResNet
from alfred_ext.training.settings import AgentSettings
from seq2seq.batching import prefetch, sample_batches
from seq2seq.encoders import FeatureMapEncoder
from seq2seq.evaluation import evaluate
from seq2seq.models import create_model
from seq2seq.models.base import AgentModel
from seq2seq.models.baseline import MASK_GRID, MaskDecoder
from seq2seq.observation_schema import FEATURES
from seq2seq.policy import Policy
from seq2seq.records import Example
from seq2seq.trainer import Updater

_RESNET_FLOPS = 2 * 1.814e9
"""ResNet-18's FLOPs for one 224 x 224 frame: twice the multiply-add count that torchvision lists."""
_INFERENCE_STEP_COUNT = 50
_INFERENCE_BATCH_SIZES = (1, 32)
_ROW_SHAPE = IMAGENET.row_shape


class _SyntheticFeatures:
    extractor = Extractor("generated")
    world: str | None = None

    def __init__(self) -> None:
        self._rows = np.random.default_rng(0).random((512, *_ROW_SHAPE), np.float32).astype(np.float16)

    def get_loader(self, trajectory: Trajectory) -> Callable[[], Features]:
        rows = np.arange(len(trajectory.actions) + 1) % len(self._rows)
        return lambda: self._rows[rows].transpose(0, 3, 1, 2)

    def hash_frames(self, trajectory: Trajectory) -> list[str]:
        return []

    def has_replay_failed(self, trajectory: Trajectory) -> bool:
        return False


def benchmark_agent(
    label: str, episodes: Sequence[Episode], settings: AgentSettings, device: torch.device, batch_count: int
) -> Iterator[Timing]:
    """Time one agent with `pm="subgoal"`, which costs as much as `subtask` but needs no annotation set."""
    model_settings, training_settings = (
        replace(settings.model, pm="subgoal", vision="resnet"),
        settings.training,
    )
    vocabulary, rng = build_vocabulary(episodes), np.random.default_rng(0)
    builder = ExampleBuilder(vocabulary, model_settings, _SyntheticFeatures())
    usable_episodes = [episode for episode in episodes if episode.subgoals]
    examples = [builder.build_training_example(episode, None, guided=False) for episode in usable_episodes]
    batch_indices = sample_batches(examples, training_settings.batch_size, rng)
    timed_indices = batch_indices[:batch_count]
    # Warm up on other batches, so that the timing includes kernel selection for new shapes, as in training.
    batches, warmup_batches = (
        [[examples[index] for index in batch] for batch in group]
        for group in (timed_indices, batch_indices[-batch_count:])
    )
    timed_examples = [example for batch in batches for example in batch]
    step_count = sum(len(example.actions) for example in timed_examples)
    agent = create_model(vocabulary, model_settings, get_observation_shapes(model_settings, IMAGENET)).to(
        device
    )
    updater = Updater(agent, training_settings)

    for batch in batches:
        updater.load(batch)  # Only the first epoch reads the masks from their files.
    batch_groups = iter([warmup_batches, batches])

    def train_batches() -> None:
        for prepared_batch in prefetch(updater.load, next(batch_groups)):
            updater.update(prepared_batch, training_settings.rate)

    forward_flops, mask_flops, first_layer_flops = _count_flops(agent, timed_examples)
    duration = measure_seconds(train_batches, device, repeats=1)
    # The backward pass costs twice the forward one, but frames need no gradient.
    yield Timing(
        f"training, {label}, {training_settings.precision}",
        step_count / duration,
        "actions",
        (3 * (forward_flops + mask_flops) - first_layer_flops) / duration,
    )
    if training_settings.precision != "fp32":
        return
    scoring_examples = [
        builder.build_scoring_example(usable_episodes[index]) for batch in timed_indices for index in batch
    ]
    duration = measure_seconds(partial(evaluate, agent, scoring_examples), device, repeats=1)
    yield Timing(f"scoring, {label}", step_count / duration, "actions", forward_flops / duration)
    for batch_size in _INFERENCE_BATCH_SIZES:
        batch_examples = list(islice(cycle(timed_examples), batch_size))
        duration = measure_seconds(
            partial(_run_policy, Policy(agent, (FRAME_SIZE, FRAME_SIZE)), batch_examples), device, repeats=1
        )
        throughput = batch_size * _INFERENCE_STEP_COUNT / duration
        yield Timing(
            f"acting without ResNet, {label}, {batch_size} at once",
            throughput,
            "steps",
            throughput * forward_flops / step_count,
        )


def _run_policy(policy: Policy, examples: Sequence[Example]) -> None:
    """Run episodes of about ALFRED's mean length, including the encoding of their instructions."""
    slots, observations = range(len(examples)), [{FEATURES: np.ones(_ROW_SHAPE, np.float16)}] * len(examples)
    for slot, example in enumerate(examples):
        policy.start(slot, example.instruction)
    for _ in range(_INFERENCE_STEP_COUNT):
        policy.act(slots, ["MoveAhead_25"] * len(examples), observations)


def _count_flops(agent: AgentModel, examples: Sequence[Example]) -> tuple[float, float, float]:
    """Count the FLOPs of one forward pass: excluding masks, of the masks, and of the first visual layer."""

    def count_weights(module: nn.Module) -> int:
        return sum(parameter.numel() for parameter in module.parameters() if parameter.dim() > 1)

    vision_encoder, takes_mask = agent.encoders[FEATURES], agent.vocabulary.takes_mask
    assert isinstance(vision_encoder, FeatureMapEncoder) and isinstance(agent.mask_decoder, MaskDecoder)
    step_counts = np.array([len(example.actions) for example in examples])
    token_counts = np.array([len(example.instruction.tokens) for example in examples])
    position_count = _ROW_SHAPE[0] * _ROW_SHAPE[1]
    step_cost = (
        count_weights(agent) - count_weights(agent.language_encoder) - count_weights(agent.mask_decoder)
    )
    step_cost += (position_count - 1) * count_weights(vision_encoder.pointwise)
    token_cost = count_weights(agent.language_encoder.forward_lstm) + count_weights(
        agent.language_encoder.backward_lstm
    )
    forward_flops = (
        step_cost * step_counts.sum()
        + token_cost * token_counts.sum()
        + 2 * agent.settings.decoder_size * step_counts @ token_counts
    )
    # Kernel entries used for each input pixel, relative to 4 x 4, and the input's pixels relative to 7 x 7.
    scales = (1, 4, 16) if agent.settings.coarse_masks else (36 / 16, 36 / 16 * 16, 256)
    mask_cost = count_weights(agent.mask_decoder.input) + MASK_GRID**2 * sum(
        scale * count_weights(layer)
        for scale, layer in zip(scales, agent.mask_decoder.convolutions, strict=True)
    )
    interaction_count = sum(takes_mask[example.actions].sum() for example in examples)
    first_layer_flops = position_count * count_weights(vision_encoder.pointwise[0]) * step_counts.sum()
    return 2.0 * forward_flops, 2.0 * mask_cost * interaction_count, 2.0 * first_layer_flops


def benchmark_features(device: torch.device) -> Iterator[Timing]:
    network = ResNet(device=device)
    for batch_size in (1, 8 if device.type == "cpu" else 128):
        frames = list(
            np.random.default_rng(0).integers(0, 256, (batch_size, FRAME_SIZE, FRAME_SIZE, 3), np.uint8)
        )
        throughput = batch_size / measure_seconds(partial(network, frames), device, repeats=7)
        yield Timing(f"ResNet-18, {batch_size} at once", throughput, "frames", throughput * _RESNET_FLOPS)

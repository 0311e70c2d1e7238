"""Packed batches, their sampling order, and prefetching.

Steps are packed in time-major order: the first step of every episode, then the second step of those that have
one, and so on. Episodes are sorted by decreasing length, so the active episodes are always the first rows.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from typing import Any, TypeVar

import numpy as np
import torch
from boltons.iterutils import chunked
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from seq2seq.records import NO_ACTION, NO_PHRASE, Array, Example, Instruction
from seq2seq.vocabulary import Vocabulary

Job = TypeVar("Job")
Result = TypeVar("Result")

_BATCHES_PER_POOL = 64
_BATCHES_PER_BUCKET = 4
_PREFETCH_DEPTH = 2


@dataclass(frozen=True)
class Packing:
    sizes: list[int]
    """The number of active episodes at each time step."""
    episodes: Tensor
    """[steps]: the episode index of each packed step."""
    times: Tensor
    previous_rows: Tensor
    """[steps]: the row of each step's preceding state, in the initial states followed by the packed ones."""

    @classmethod
    def from_lengths(cls, lengths: Sequence[int]) -> "Packing":
        is_active = torch.arange(lengths[0])[:, None] < torch.tensor(lengths)
        times, episodes = is_active.nonzero().unbind(1)
        sizes = is_active.sum(1).tolist()
        previous_rows = torch.tensor([0, len(lengths), *sizes]).cumsum(0)[times] + episodes
        return cls(sizes, episodes, times, previous_rows)

    def pad(self, packed: Tensor) -> Tensor:
        """Convert [steps, ...] to [episodes, time, ...], with zeros after each episode's end."""
        padded = packed.new_zeros(self.sizes[0], len(self.sizes), *packed.shape[1:])
        return padded.index_put_((self.episodes, self.times), packed)

    def pack(self, padded: Tensor) -> Tensor:
        return padded[self.episodes, self.times]


@dataclass(frozen=True)
class Text:
    tokens: Tensor
    """[episodes, tokens], padded with 0."""
    token_phrases: Tensor
    lengths: Tensor

    @classmethod
    def from_instructions(cls, instructions: Sequence[Instruction]) -> "Text":
        tokens, phrases = (list(map(torch.from_numpy, rows)) for rows in zip(*instructions, strict=True))
        return cls(
            pad_sequence(tokens, batch_first=True),
            pad_sequence(phrases, batch_first=True, padding_value=NO_PHRASE),
            torch.tensor([len(row) for row in tokens]),
        )


@dataclass(frozen=True)
class Observations:
    """The model's input at each packed step."""

    packing: Packing
    previous_actions: Tensor
    """[steps]; NO_ACTION at an episode's first step."""
    arrays: dict[str, Tensor]
    """Maps each observation's name to a tensor [steps, *shape]."""


@dataclass(frozen=True)
class Targets:
    labels: Tensor
    head_labels: dict[str, Tensor]
    follows_interaction: Tensor
    progress: dict[str, Tensor]
    phrases: Tensor | None
    mask_steps: Tensor | None
    """[interactions]: indices into the packed steps."""
    masks: Tensor | None
    """[interactions, height, width]"""


@dataclass(frozen=True)
class Batch:
    examples: list[Example]
    """Sorted by decreasing length."""
    text: Text
    observations: Observations
    targets: Targets


def to_device(value: Any, device: torch.device) -> Any:
    """Copy the tensors of a `Batch`, or of one of its fields, to `device`."""
    if isinstance(value, Tensor):
        return value.to(device, non_blocking=True)
    if isinstance(value, dict):
        return {name: to_device(entry, device) for name, entry in value.items()}
    if isinstance(value, Batch | Text | Observations | Targets | Packing):
        return replace(
            value,
            **to_device(
                {tensor_field.name: getattr(value, tensor_field.name) for tensor_field in fields(value)},
                device,
            ),
        )
    return value


def collate(examples: Sequence[Example], vocabulary: Vocabulary) -> Batch:
    """Pack `examples`, which must all have the same observation and target names, into a batch."""
    examples = sorted(examples, key=lambda example: -len(example.actions))
    lengths = [len(example.actions) for example in examples]
    packing = Packing.from_lengths(lengths)
    time_starts = np.cumsum([0, *packing.sizes[:-1]])
    episode_rows = [time_starts[:length] + index for index, length in enumerate(lengths)]

    def pack_arrays(sources: Iterable[Array | Callable[[], Array]]) -> Tensor:
        """Load one episode at a time, so that the batch's frames are in memory only once."""
        packed = None
        for source, rows in zip(sources, episode_rows, strict=True):
            array = source() if callable(source) else source
            if packed is None:
                packed = np.empty((sum(lengths), *array.shape[1:]), array.dtype)
            packed[rows] = array
        return torch.from_numpy(packed)

    def pack_mapping(field_name: str) -> dict[str, Tensor]:
        mappings = [getattr(example, field_name) for example in examples]
        return {name: pack_arrays(mapping[name] for mapping in mappings) for name in mappings[0]}

    mask_steps = masks = None
    if mask_loaders := [example.masks for example in examples if example.masks]:
        example_rows = zip(examples, episode_rows, strict=True)
        interaction_rows = [rows[vocabulary.takes_mask[example.labels]] for example, rows in example_rows]
        mask_steps = torch.from_numpy(np.concatenate(interaction_rows))
        masks = torch.from_numpy(np.concatenate([load_masks() for load_masks in mask_loaders]))
    phrases = [example.phrases for example in examples if example.phrases is not None]
    previous_actions = pack_arrays(np.append(NO_ACTION, example.actions[:-1]) for example in examples)
    return Batch(
        examples,
        Text.from_instructions([example.instruction for example in examples]),
        Observations(packing, previous_actions, pack_mapping("observations")),
        Targets(
            pack_arrays(example.labels for example in examples),
            pack_mapping("head_labels"),
            pack_arrays(np.append(True, vocabulary.takes_mask[example.actions[:-1]]) for example in examples),
            pack_mapping("progress"),
            pack_arrays(phrases) if phrases else None,
            mask_steps,
            masks,
        ),
    )


def sample_batches(examples: Sequence[Example], batch_size: int, rng: np.random.Generator) -> list[list[int]]:
    """Partition the example indices into shuffled batches, bucketed by action count, then token count."""
    batches = []
    for pool in chunked(rng.permutation(len(examples)).tolist(), batch_size * _BATCHES_PER_POOL):
        pool.sort(key=lambda index: len(examples[index].actions))
        for bucket in chunked(pool, batch_size * _BATCHES_PER_BUCKET):
            bucket.sort(key=lambda index: len(examples[index].instruction.tokens))
            batches += chunked(bucket, batch_size)
    return [batches[index] for index in rng.permutation(len(batches))]


def split_batch(examples: Sequence[Example], max_actions: int) -> Iterator[list[Example]]:
    """Yield consecutive micro-batches of at most `max_actions` actions, or of one longer episode."""
    micro_batch: list[Example] = []
    action_count = 0
    for example in examples:
        if micro_batch and action_count + len(example.actions) > max_actions:
            yield micro_batch
            micro_batch, action_count = [], 0
        micro_batch.append(example)
        action_count += len(example.actions)
    if micro_batch:
        yield micro_batch


def prefetch(load_job: Callable[[Job], Result], jobs: Iterable[Job]) -> Iterator[Result]:
    """Yield `map(load, jobs)`, computed in a thread that runs `_PREFETCH_DEPTH` jobs ahead."""
    with ThreadPoolExecutor(1) as pool:
        pending_futures: deque[Future[Result]] = deque()
        for job in jobs:
            pending_futures.append(pool.submit(load_job, job))
            if len(pending_futures) > _PREFETCH_DEPTH:
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()

"""The training loop. All randomness depends only on the seed and the step, so resuming is exact."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from seq2seq.batching import Batch, Observations, collate, prefetch, sample_batches, split_batch, to_device
from seq2seq.checkpoint import (
    BEST_CHECKPOINT_FILE,
    LAST_CHECKPOINT_FILE,
    Checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from seq2seq.devices import SINGLE_PROCESS, ProcessGroup
from seq2seq.errors import AgentError
from seq2seq.evaluation import METRIC, evaluate
from seq2seq.losses import LOSSES, BatchCounts, compute_losses
from seq2seq.models.base import AgentModel
from seq2seq.optimizers import Optimizers, compute_learning_rate
from seq2seq.policy import Policy
from seq2seq.records import Example
from seq2seq.settings import TrainingSettings
from seq2seq.vocabulary import remove_example_steps

ExampleSource = Callable[[int], Sequence[Example]]
"""Returns the extra training examples of an epoch."""
Augmentation = Callable[[Example], Example]
RandomAugmentation = Callable[[Example, np.random.Generator], Example]


class Shard(NamedTuple):
    """One process's part of a batch."""

    micro_batches: list[Batch]
    counts: BatchCounts
    weight: float
    """0 if the batch has no episode for this process, which then only takes part in the all-reduce."""


class Updater:
    """Performs optimizer steps, with gradient accumulation over micro-batches and processes."""

    def __init__(
        self, agent: AgentModel, settings: TrainingSettings, group: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        self.agent, self.settings, self.group = agent, settings, group
        self.optimizers = Optimizers(agent, settings)
        self.gradient_norm = 0.0
        """The last update's gradient norm, before clipping."""
        # A micro-batch without an interaction does not use the mask decoder.
        self._ddp = (
            DistributedDataParallel(agent, find_unused_parameters=True) if group.world_size > 1 else None
        )

    def load(self, examples: Sequence[Example]) -> Shard:
        vocabulary = self.agent.vocabulary
        local_examples = examples[self.group.rank :: self.group.world_size]
        chunks = split_batch(local_examples or examples[:1], self.settings.max_batch_actions)
        counts = BatchCounts.from_examples(examples, vocabulary)
        return Shard([collate(chunk, vocabulary) for chunk in chunks], counts, float(bool(local_examples)))

    def update(self, shard: Shard, learning_rate: float) -> dict[str, float]:
        """Update the weights and return the batch's losses. Raise before the update if one is not finite."""
        totals = self.group.all_reduce(self.backpropagate(shard)).tolist()
        losses = {name: value for name, value in zip(LOSSES, totals, strict=True) if value}
        if diverged_losses := [name for name, value in losses.items() if not math.isfinite(value)]:
            raise AgentError(
                f"the {diverged_losses[0]} loss is not finite. Check the features, or lower --rate"
            )
        parameters = [parameter for parameter in self.agent.parameters() if parameter.grad is not None]
        norm = get_total_norm([parameter.grad for parameter in parameters], foreach=True)  # type: ignore[misc]
        if self.settings.max_gradient_norm is not None:
            clip_grads_with_norm_(parameters, self.settings.max_gradient_norm, norm, foreach=True)
        self.gradient_norm = norm.item()
        self.optimizers.step(learning_rate)
        return losses

    def backpropagate(self, shard: Shard) -> Tensor:
        """Accumulate the batch's gradients, and return this process's contribution to each of `LOSSES`."""
        agent, settings = self.agent, self.settings
        totals = torch.zeros(len(LOSSES), device=agent.device)
        agent.zero_grad()
        for micro_batch in shard.micro_batches:
            batch = to_device(micro_batch, agent.device)
            observations = batch.observations if settings.teacher_forcing else _feed_predictions(agent, batch)
            agent.train()
            is_last_micro_batch = micro_batch is shard.micro_batches[-1]
            with self._ddp.no_sync() if self._ddp and not is_last_micro_batch else nullcontext():
                with torch.autocast(agent.device.type, torch.bfloat16, enabled=settings.precision == "bf16"):
                    outputs = (self._ddp or agent)(batch.text, observations, batch.targets.mask_steps)
                losses = compute_losses(outputs, batch, shard.counts, settings)
                # DistributedDataParallel averages the gradients, and `world_size` turns that into a sum.
                (torch.stack(list(losses.values())).sum() * shard.weight * self.group.world_size).backward()
            for name, loss in losses.items():
                totals[LOSSES.index(name)] += loss.detach() * shard.weight
        return totals


def _feed_predictions(agent: AgentModel, batch: Batch) -> Observations:
    """Replace each previous action by the model's prediction, which is computed without dropout."""
    observations, policy = batch.observations, Policy(agent)
    for slot, example in enumerate(batch.examples):
        policy.start(slot, example.instruction)
    previous_actions, start = [observations.previous_actions[: len(batch.examples)]], 0
    for size, next_size in pairwise(observations.packing.sizes):
        arrays = {name: array[start : start + next_size] for name, array in observations.arrays.items()}
        previous_actions.append(
            policy.step(range(next_size), previous_actions[-1][:next_size], arrays).action_logits.argmax(1)
        )
        start += size
    return replace(observations, previous_actions=torch.cat(previous_actions))


class StepReport(NamedTuple):
    step: int
    epochs: float
    """The number of completed epochs, with a fractional part."""
    actions: int
    losses: dict[str, float]
    learning_rate: float
    gradient_norm: float
    actions_per_second: float
    scores: dict[str, dict[str, Any]] | None
    """The scores of each validation split, after an epoch and after the last step."""


class Trainer:
    def __init__(
        self,
        checkpoint: Checkpoint,
        examples: Sequence[Example],
        validation: Mapping[str, Sequence[Example]],
        selection_split: str | None,
        run_directory: Path,
        group: ProcessGroup = SINGLE_PROCESS,
        extra_examples: ExampleSource | None = None,
        mirror: Augmentation | None = None,
        splice: RandomAugmentation | None = None,
    ) -> None:
        """Continue from `checkpoint`. Save the last and the best checkpoint in `run_directory`.

        The score on `selection_split` selects the best checkpoint.
        `extra_examples(epoch)` is called when an epoch starts or resumes, and may run the model. It must
        return the same examples in every process and, for exact resuming, in every call with that epoch.
        `mirror` is applied to the fraction `mirrored_share` of each epoch's examples, and `splice` to
        the fraction `spliced_share`.
        """
        self.header, self.agent, self.progress = (
            checkpoint.header,
            checkpoint.agent,
            checkpoint.header.progress,
        )
        self._examples, self._extra_examples, self._mirror = examples, extra_examples, mirror
        self._validation, self._selection_split, self._splice = validation, selection_split, splice
        self._run_directory, self._group, self._settings = run_directory, group, self.header.training
        self._updater = Updater(self.agent, self._settings, group)
        self._updater.optimizers.load_state(checkpoint.optimizer_state)

    def estimate_last_step(self, count_extra_examples: Callable[[int], int]) -> int:
        """Return the final step, given the number of extra examples in each epoch."""
        settings, epochs = self._settings, range(self.progress.epoch, self._settings.epochs)
        sizes = (len(self._examples) + count_extra_examples(epoch) for epoch in epochs)
        last_step = self.progress.epoch_start + sum(math.ceil(size / settings.batch_size) for size in sizes)
        return min(last_step, settings.max_steps or last_step)

    def run(self) -> Iterator[StepReport]:
        """Train, and yield a report after each update. The caller may then stop and call `save`."""
        if self.agent.device.type == "cuda":
            self._check_peak_memory()
        if self.progress.step == 0:
            self.save()  # A best checkpoint must never exist without a last one to resume from.
        elif self._group.is_main:
            self._rescore_best()
            if self.progress.epoch >= self._settings.epochs and not self.progress.best_step:
                self._run_validation()  # `epochs` may have been lowered to an epoch without validation.
        max_steps = self._settings.max_steps or math.inf
        while self.progress.epoch < self._settings.epochs and self.progress.step < max_steps:
            if self._group.broadcast(self._has_stopped_improving()):  # Only the main process validates.
                return
            yield from self._finish_epoch()

    def _has_stopped_improving(self) -> bool:
        progress, epoch_limit = self.progress, self._settings.early_stopping_epochs
        if (
            not (epoch_limit and progress.epoch and progress.best_step)
            or progress.epoch % self._settings.validation_epochs
        ):
            return False
        return (
            progress.epoch_start - progress.best_step
        ) * progress.epoch >= epoch_limit * progress.epoch_start

    def save(self) -> None:
        if self._group.is_main:
            save_checkpoint(
                self._run_directory / LAST_CHECKPOINT_FILE,
                self.header,
                self.agent,
                self._updater.optimizers.get_state(),
            )

    def _finish_epoch(self) -> Iterator[StepReport]:
        progress, settings, epoch = self.progress, self._settings, self.progress.epoch
        examples = [*self._examples, *(self._extra_examples(epoch) if self._extra_examples else ())]
        batches = sample_batches(examples, settings.batch_size, np.random.default_rng([settings.seed, epoch]))
        end_index = (
            min(len(batches), settings.max_steps - progress.epoch_start)
            if settings.max_steps
            else len(batches)
        )
        batch_indices = range(progress.step - progress.epoch_start, end_index)
        if not batch_indices:
            self._advance_epoch(len(batches))
        # Mirror a different fraction `mirrored_share` of the examples in each epoch.
        phases = np.random.default_rng(settings.seed).random(len(examples)) + epoch * settings.mirrored_share
        is_mirrored = phases % 1 < settings.mirrored_share

        is_goal_only = (
            np.random.default_rng([settings.seed, epoch, 1]).random(len(examples)) < settings.goal_only_share
        )

        def get_example(index: int) -> Example:
            example = examples[index]
            if self._splice:
                rng = np.random.default_rng([settings.seed, epoch, 2, index])
                example = self._splice(example, rng) if rng.random() < settings.spliced_share else example
            example = remove_example_steps(example) if is_goal_only[index] else example
            return self._mirror(example) if self._mirror and is_mirrored[index] else example

        shards = prefetch(
            lambda index: self._updater.load([*map(get_example, batches[index])]), batch_indices
        )
        save_time = start_time = perf_counter()
        for batch_index, shard in zip(batch_indices, shards, strict=True):
            learning_rate = compute_learning_rate(settings, epoch, batch_index, len(batches))
            losses = self._update_weights(shard, learning_rate)
            seconds, action_count = perf_counter() - start_time, shard.counts.steps
            progress.step += 1
            progress.actions += action_count
            progress.seconds += seconds
            if batch_index + 1 == len(batches):
                self._advance_epoch(len(batches))
            has_ended = batch_index + 1 == end_index
            scores = self._run_validation() if has_ended and self._should_validate() else None
            if has_ended or perf_counter() - save_time >= 60 * settings.checkpoint_minutes:
                self.save()
                save_time = perf_counter()
            start_time = perf_counter()
            epochs, norm = epoch + (batch_index + 1) / len(batches), self._updater.gradient_norm
            yield StepReport(
                progress.step,
                epochs,
                action_count,
                losses,
                learning_rate,
                norm,
                action_count / seconds,
                scores,
            )

    def _should_validate(self) -> bool:
        progress, settings = self.progress, self._settings
        is_last_step = progress.epoch == settings.epochs or progress.step == settings.max_steps
        return self._group.is_main and (is_last_step or progress.epoch % settings.validation_epochs == 0)

    def _advance_epoch(self, batch_count: int) -> None:
        self.progress.epoch += 1
        self.progress.epoch_start += batch_count

    def _update_weights(self, shard: Shard, learning_rate: float) -> dict[str, float]:
        seeds = np.random.SeedSequence([self._settings.seed, self.progress.step, self._group.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        try:
            return self._updater.update(shard, learning_rate)
        except AgentError as error:
            raise AgentError(f"step {self.progress.step + 1}: {error}. No checkpoint was changed") from error

    def _run_validation(self) -> dict[str, dict[str, Any]]:
        """Score the validation splits, and save the best checkpoint unless the selection score decreased."""
        scores, split = self._score_splits(self.agent), self._selection_split or ""
        current_score, best_score = (
            scores_by_split.get(split, {}).get(METRIC)
            for scores_by_split in (scores, self.progress.best_scores)
        )
        if current_score is None or best_score is None or current_score >= best_score:
            self.progress.best_step, self.progress.best_scores = self.progress.step, scores
            save_checkpoint(self._run_directory / BEST_CHECKPOINT_FILE, self.header, self.agent)
        return scores

    def _rescore_best(self) -> None:
        """Recompute `best_scores`, because the best checkpoint or the validation data may have changed."""
        if (self._run_directory / BEST_CHECKPOINT_FILE).exists():
            header, agent, _ = load_checkpoint(self._run_directory / BEST_CHECKPOINT_FILE, self.agent.device)
            self.progress.best_step = header.progress.best_step
            self.progress.best_scores = self._score_splits(agent)
        elif self.progress.best_step:
            self.progress.best_scores = {}
            self._run_validation()

    def _score_splits(self, agent: AgentModel) -> dict[str, dict[str, Any]]:
        return {split: evaluate(agent, examples) for split, examples in self._validation.items()}

    def _check_peak_memory(self) -> None:
        """Backpropagate the longest possible batch, so that a lack of GPU memory is reported at the start."""
        settings, buffers = self._settings, [buffer.clone() for buffer in self.agent.buffers()]
        longest_examples = sorted(self._examples, key=lambda example: -len(example.actions))[
            : settings.batch_size
        ]
        try:
            self._updater.backpropagate(self._updater.load(longest_examples))
        except torch.OutOfMemoryError as error:
            raise AgentError(
                f"out of GPU memory with --max-batch-actions {settings.max_batch_actions}; lower it"
            ) from error
        for buffer, original_buffer in zip(self.agent.buffers(), buffers, strict=True):
            buffer.copy_(original_buffer)

"""A training run's output: the console, `metrics.json`, and TensorBoard curves, images and rollouts."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter

import a2lctc
from alfred_ext.agents.policy import AgentPolicy
from alfred_ext.agents.provenance import Provenance
from alfred_ext.agents.registry import create_agent
from alfred_ext.core.console import log_message, show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.core.event_log import log_scalars, log_settings
from alfred_ext.core.run_directory import write_metrics
from alfred_ext.data.actions import STOP
from alfred_ext.data.trajectory import Episode
from alfred_ext.segmenting.event_log import draw_heat_map
from alfred_ext.training.preparation import TrainingData, sample_evenly
from alfred_ext.worlds.alfred_env import AlfredEnv, Record
from alfred_ext.worlds.episode_runner import run_episodes
from alfred_ext.worlds.settings import WORLDS, WorldSpec
from seq2seq.batching import collate, to_device
from seq2seq.checkpoint import Checkpoint
from seq2seq.evaluation import METRIC, compute_diagnostics
from seq2seq.records import NO_PHRASE, Example
from seq2seq.trainer import StepReport, Trainer

SELECTION_SPLIT = "valid_seen"
"""The split for selecting checkpoints and for rollouts. The unseen rooms must not influence any choice."""
_LOG_INTERVAL = 20
_IMAGES_PER_SPLIT = 2
_MAX_ROLLOUT_STEPS = 200
_INITIAL_ROLLOUT_SECONDS = 3.0
"""The assumed duration of the validation rollouts, until it has been measured."""


class ValidationLogger:
    """Logs validation losses, attention maps and rollout success to TensorBoard."""

    def __init__(self, data: TrainingData, checkpoint: Checkpoint, run_directory: Path) -> None:
        """`checkpoint` contains the model that is being trained."""
        self.splits, self._data, self._checkpoint, self._run_directory = (
            list(data.validation),
            data,
            checkpoint,
            run_directory,
        )
        self._agent = create_agent(data.settings.model)
        self._callbacks: dict[str, Callable[[SummaryWriter, int], None]] = {
            "the validation losses": self._log_losses,
            "attention": self._log_images,
        }
        self._start_time, self._rollout_seconds = perf_counter(), 0.0
        self._last_rollout_seconds = _INITIAL_ROLLOUT_SECONDS
        self._episodes = sample_evenly(
            data.corpus.episodes.get(SELECTION_SPLIT, []), self._agent.validation_rollout_count
        )
        if self._episodes and (world := WORLDS.get(data.provenance.world or "")) and world.is_in_process:
            self._callbacks["success"] = partial(self._log_success, world)

    def log(self, writer: SummaryWriter, step: int) -> None:
        """Run every callback. One that raises `UserError` is disabled, and training continues."""
        for name, callback in list(self._callbacks.items()):
            try:
                callback(writer, step)
            except UserError as error:
                log_message(f"TensorBoard will not show {name}: {error}")
                del self._callbacks[name]

    def _log_losses(self, writer: SummaryWriter, step: int) -> None:
        header, model, _ = self._checkpoint
        for split, pairs in self._data.diagnostic_examples.items():
            if examples := [example for _, example in pairs]:
                examples.sort(key=lambda example: len(example.instruction.tokens))
                log_scalars(writer, {split: compute_diagnostics(model, examples, header.training)}, step)

    def _log_images(self, writer: SummaryWriter, step: int) -> None:
        for split, pairs in self._data.diagnostic_examples.items():
            for index, (episode, example) in enumerate(sample_evenly(pairs, _IMAGES_PER_SPLIT)):
                for name, image in self._draw_heat_maps(episode, example).items():
                    writer.add_image(f"{name}/{split}/{index}", image, step, dataformats="HWC")

    @torch.inference_mode()
    def _draw_heat_maps(self, episode: Episode, example: Example) -> dict[str, np.ndarray]:
        """Draw attention and pointer under teacher forcing, with a row per phrase and a column per action."""
        model = self._checkpoint.agent.eval()
        batch = to_device(collate([example], model.vocabulary), model.device)
        outputs = model(batch.text, batch.observations)
        phrases = [*(phrase.text for phrase in a2lctc.split_instruction(episode.annotation.steps)), STOP]
        membership = example.instruction.token_phrases == np.arange(NO_PHRASE, len(phrases))[:, None]
        attention = membership @ outputs.attention.cpu().numpy().T
        tables = {"attention": (["(the goal, and between phrases)", *phrases], attention)}
        if outputs.state.pointer is not None:
            tables["pointer"] = phrases, outputs.state.pointer.exp().cpu().numpy().T
        actions = (*episode.trajectory.actions, STOP)
        return {
            name: draw_heat_map(a2lctc.make_episode(phrases=labels, actions=actions), values)
            for name, (labels, values) in tables.items()
        }

    def _log_success(self, world: WorldSpec, writer: SummaryWriter, step: int) -> None:
        """Run the rollouts unless their total time would exceed `--play-share` of the training time."""
        start_time = perf_counter()
        budget = self._data.settings.play_share * (start_time - self._start_time - self._rollout_seconds)
        if self._rollout_seconds + self._last_rollout_seconds > budget:
            return
        records = self._run_episodes(world)
        self._last_rollout_seconds = perf_counter() - start_time
        self._rollout_seconds += self._last_rollout_seconds
        met_condition_count = sum(record.conditions_met for record in records)
        scores = {
            "success_rate": 100 * fmean(record.success for record in records),
            "goal_condition_success_rate": 100
            * met_condition_count
            / sum(record.num_conditions for record in records),
        }
        log_scalars(writer, {f"{SELECTION_SPLIT}_in_{world.name}": scores}, step)

    @cached_property
    def _policy(self) -> AgentPolicy:
        return self._agent.create_policy(
            self._run_directory, self._checkpoint, resnet=self._data.settings.resnet
        )

    def _run_episodes(self, world: WorldSpec) -> list[Record]:
        create_env = partial(
            AlfredEnv,
            self._data.corpus.root,
            world=world.create_settings(),
            sensors=self._policy.sensors,
            max_steps=min(world.max_steps, _MAX_ROLLOUT_STEPS),
        )
        with ExitStack() as stack:
            envs = [stack.enter_context(create_env()) for _ in self._episodes]
            return run_episodes(envs, self._policy, self._episodes)


def log_training(
    reports: Iterator[StepReport],
    trainer: Trainer,
    last_step: int,
    validation_logger: ValidationLogger,
    settings: dict[str, Any],
    caveats: list[str],
    run_directory: Path,
) -> None:
    """Write `reports` to the console, to TensorBoard and to `metrics.json` in `run_directory`."""
    first_step, window, action_losses = trainer.progress.step, defaultdict(list), []
    with (
        SummaryWriter(run_directory, purge_step=first_step + 1, flush_secs=10) as writer,
        show_progress("Training", last_step, first_step) as advance,
    ):
        log_settings(
            writer, settings, [f"{split}/{METRIC}" for split in validation_logger.splits], first_step + 1
        )
        if caveats:
            writer.add_text("caveats", "; ".join(caveats), first_step + 1)
        for report in reports:
            advance(1)
            action_losses.append(report.losses.get("action", 0))
            for name, loss in report.losses.items():
                window[f"loss/{name}"].append(loss)
            window["train/actions_per_second"].append(report.actions_per_second)
            window["train/rate"].append(report.learning_rate)
            window["train/gradient_norm"].append(report.gradient_norm)
            if report.step % _LOG_INTERVAL == 0 or report.scores is not None:
                log_scalars(writer, {tag: fmean(values) for tag, values in window.items()}, report.step)
                window.clear()
            if report.scores is not None:
                log_scalars(writer, report.scores, report.step)
                write_metrics(run_directory, collect_metrics(trainer, caveats))
                parts = [f"Epoch {report.epochs:.3g}: action loss {fmean(action_losses):.3f}"]
                parts += [
                    f"{split} {scores[METRIC]:.1f}"
                    for split, scores in report.scores.items()
                    if scores["subgoals"]
                ]
                log_message(", ".join(parts) + (f" ({'; '.join(caveats)})" if caveats else ""))
                action_losses.clear()
                validation_logger.log(writer, report.step)
    write_metrics(run_directory, collect_metrics(trainer, caveats))


def collect_metrics(trainer: Trainer, caveats: list[str]) -> dict[str, Any]:
    """Return the content of `metrics.json`, with the scores of the best checkpoint."""
    state, provenance = trainer.progress, Provenance.from_header(trainer.header)
    return state.best_scores | {
        "train": {
            "actions_per_second": state.actions / state.seconds,
            "seconds": state.seconds,
            "steps": state.step,
            "best_step": state.best_step,
            "precision": trainer.header.training.precision,
        },
        "features": provenance.extractor and str(provenance.extractor),
        "room_geometry": provenance.room_geometry,
        "alignment": provenance.describe_alignment(),
        "caveats": caveats,
    }

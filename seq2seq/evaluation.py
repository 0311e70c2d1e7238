"""Offline evaluation with teacher forcing: subgoal sequence accuracy and validation losses."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from statistics import fmean
from typing import Any

import torch

from seq2seq.batching import collate, prefetch, split_batch, to_device
from seq2seq.losses import BatchCounts, compute_losses
from seq2seq.models.base import AgentModel
from seq2seq.records import NO_LABEL, Example, IntArray
from seq2seq.settings import TrainingSettings

METRIC = "subgoal_sequence_accuracy"
"""The percentage of subgoals in which every action is predicted correctly."""

_MAX_BATCH_ACTIONS = 2048


@torch.inference_mode()
def predict(agent: AgentModel, examples: Sequence[Example]) -> list[IntArray]:
    """Return, for each example, the predicted action at each step given the example's history."""
    agent.eval()
    predictions: dict[int, IntArray] = {}
    sorted_examples = sorted(examples, key=lambda example: len(example.instruction.tokens))
    load_batch = partial(collate, vocabulary=agent.vocabulary)
    for batch in prefetch(load_batch, split_batch(sorted_examples, _MAX_BATCH_ACTIONS)):
        outputs = agent(to_device(batch.text, agent.device), to_device(batch.observations, agent.device))
        rows = batch.observations.packing.pad(outputs.action_logits.argmax(1).cpu()).numpy()
        for example, row in zip(batch.examples, rows, strict=True):
            predictions[id(example)] = row[: len(example.labels)]
    return [predictions[id(example)] for example in examples]


def evaluate(agent: AgentModel, examples: Sequence[Example]) -> dict[str, Any]:
    return score_predictions(examples, predict(agent, examples))


def score_predictions(examples: Sequence[Example], predictions: Sequence[IntArray]) -> dict[str, Any]:
    """Return percentages, overall and by subgoal type. Masks are ignored, and the stop is in no subgoal."""
    matches_by_type: defaultdict[str, list[bool]] = defaultdict(list)
    action_matches: list[bool] = []
    for example, actions in zip(examples, predictions, strict=True):
        matches = (actions == example.labels).tolist()
        action_matches += matches
        for subgoal in example.subgoals:
            matches_by_type[subgoal.type].append(all(matches[subgoal.start : subgoal.end]))
    subgoal_matches = [match for matches in matches_by_type.values() for match in matches]
    return {
        METRIC: 100 * fmean(subgoal_matches) if subgoal_matches else None,
        "action_accuracy": 100 * sum(action_matches) / len(action_matches),
        "subgoals": len(subgoal_matches),
        "by_type": {
            name: {METRIC: 100 * fmean(matches), "subgoals": len(matches)}
            for name, matches in sorted(matches_by_type.items())
        },
    }


@torch.inference_mode()
def compute_diagnostics(
    agent: AgentModel, examples: Sequence[Example], settings: TrainingSettings
) -> dict[str, Any]:
    """Return the weighted losses, each monitor's mean absolute error, and the pointer accuracy in percent.

    Entries for which `examples` have no labels are omitted.
    """
    agent.eval()
    counts = BatchCounts.from_examples(examples, agent.vocabulary)
    losses: defaultdict[str, float] = defaultdict(float)
    errors: defaultdict[str, list[float]] = defaultdict(list)
    pointer_matches: list[bool] = []
    for micro_batch in split_batch(examples, settings.max_batch_actions):
        batch = to_device(collate(micro_batch, agent.vocabulary), agent.device)
        targets = batch.targets
        outputs = agent(batch.text, batch.observations, targets.mask_steps)
        for name, loss in compute_losses(outputs, batch, counts, settings).items():
            losses[name] += loss.item()
        for name, estimate in outputs.progress.items():
            target = targets.progress[name]
            errors[name] += (estimate - target).abs()[target != NO_LABEL].tolist()
        if outputs.state.pointer is not None and targets.phrases is not None:
            matches = outputs.state.pointer.argmax(1) == targets.phrases
            pointer_matches += matches[targets.phrases != NO_LABEL].tolist()
    return {
        "loss": {name: value for name, value in losses.items() if value},
        "monitor_error": {name: fmean(values) for name, values in errors.items() if values},
    } | ({"pointer_accuracy": 100 * fmean(pointer_matches)} if pointer_matches else {})

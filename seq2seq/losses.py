"""The training losses. Each is normalized over the whole batch, so that micro-batches add up."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from seq2seq.batching import Batch
from seq2seq.models.base import Outputs
from seq2seq.observation_schema import (
    ACTION,
    END_AHEAD,
    END_RIGHT,
    INTERACTION,
    LANDMARK,
    ORACLE_ACTION,
    RUN_LENGTH,
    TARGET,
)
from seq2seq.records import NO_LABEL, Example
from seq2seq.settings import TrainingSettings
from seq2seq.vocabulary import Vocabulary

_HEAD_WEIGHTS = {
    ORACLE_ACTION: 1.0,
    TARGET: 1.0,
    INTERACTION: 0.5,
    LANDMARK: 0.2,
    END_AHEAD: 0.1,
    END_RIGHT: 0.1,
    RUN_LENGTH: 0.2,
}
_FIRST_STEP_WEIGHT, _PHRASE_WEIGHT = 3.0, 0.2
LOSSES = (ACTION, "mask", "time_monitor", "segments_monitor", "pointer", "phrase", *_HEAD_WEIGHTS)


class BatchCounts(NamedTuple):
    """The loss denominators, summed over all micro-batches and processes."""

    steps: int
    interactions: int

    @classmethod
    def from_examples(cls, examples: Sequence[Example], vocabulary: Vocabulary) -> "BatchCounts":
        return cls(
            steps=sum(len(example.actions) for example in examples),
            interactions=sum(int(vocabulary.takes_mask[example.labels].sum()) for example in examples),
        )


def compute_losses(
    outputs: Outputs, batch: Batch, counts: BatchCounts, training: TrainingSettings
) -> dict[str, Tensor]:
    """Return the contribution of the micro-batch `batch` to each weighted mean loss."""
    targets = batch.targets
    loss_sums = {
        ACTION: F.cross_entropy(outputs.action_logits, targets.labels, ignore_index=NO_LABEL, reduction="sum")
    }
    for name, logits in outputs.head_logits.items():
        loss = F.cross_entropy(logits, targets.head_labels[name], ignore_index=NO_LABEL, reduction="none")
        if name in (TARGET, INTERACTION, LANDMARK):
            # These labels are constant between interactions, so upweight the step at which they change.
            loss = loss * (1 + _FIRST_STEP_WEIGHT * targets.follows_interaction)
        loss_sums[name] = _HEAD_WEIGHTS[name] * loss.sum()
    for name, estimate in outputs.progress.items():
        target = targets.progress[name]
        error = F.mse_loss(estimate, target.where(target != NO_LABEL, estimate.detach()), reduction="sum")
        loss_sums[f"{name}_monitor"] = training.monitor_weight * error
    if targets.phrases is not None and outputs.state.pointer is not None:
        # The clamp removes the gradient where the alignment skips more phrases than the pointer can.
        loss = F.nll_loss(outputs.state.pointer, targets.phrases, ignore_index=NO_LABEL, reduction="none")
        loss_sums["pointer"] = training.pointer_weight * loss.clamp(max=100).sum()
    if targets.phrases is not None and outputs.phrase_predictions:
        loss_sums["phrase"] = _PHRASE_WEIGHT * _sum_phrase_loss(
            outputs.phrase_predictions, batch, targets.phrases
        )
    losses = {name: total / counts.steps for name, total in loss_sums.items()}
    if outputs.mask_logits is not None and targets.masks is not None:
        losses["mask"] = _sum_mask_loss(outputs.mask_logits, targets.masks) / counts.interactions
    return losses


def _sum_phrase_loss(predictions: Mapping[str, Tensor], batch: Batch, phrases: Tensor) -> Tensor:
    """Use each step as a label for its phrase. Forward moves have a lower weight, as they occur in runs."""
    actions, labels = batch.targets.labels, batch.targets.head_labels
    episodes = batch.observations.packing.episodes
    is_interaction, is_forward = actions == labels[INTERACTION], labels[RUN_LENGTH] > 0
    terms = {
        ACTION: (actions, 3 - 2 * is_forward),
        TARGET: (labels[TARGET] % predictions[TARGET].shape[2], 2 * is_interaction),
        RUN_LENGTH: (labels[RUN_LENGTH], 0.5 * is_forward),
    }
    log_likelihoods = sum(
        weight * predictions[name][episodes, phrases, label] for name, (label, weight) in terms.items()
    )
    return -(log_likelihoods * (phrases != NO_LABEL)).sum()


def _sum_mask_loss(logits: Tensor, masks: Tensor) -> Tensor:
    """Sum, over the masks, the mean cross-entropy of the foreground and that of the background."""
    if logits.shape[2:] != masks.shape[1:]:
        logits = F.interpolate(logits, masks.shape[1:], mode="bilinear")
    foreground = masks.float()
    logits = logits.squeeze(1)
    foreground_loss, background_loss = (
        (F.softplus(errors) * weights).sum((1, 2)) / weights.sum((1, 2)).clamp(min=1e-3)
        for errors, weights in ((-logits, foreground), (logits, 1 - foreground))
    )
    return (foreground_loss + background_loss).sum()

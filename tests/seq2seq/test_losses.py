"""The losses of short episodes, compared with closed-form values."""

from math import log

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from seq2seq.batching import collate
from seq2seq.losses import BatchCounts, _sum_mask_loss, compute_losses
from seq2seq.models.base import Outputs, State
from seq2seq.models.baseline import pool_masks
from seq2seq.records import Example, Instruction
from seq2seq.settings import TrainingSettings


def test_each_loss_equals_its_closed_form(vocabulary):
    example = Example(
        Instruction(tokens=np.array([2, 4, 5, 3]), token_phrases=np.array([-1, 0, 0, 1])),
        actions=np.array([0, 0]),
        labels=np.array([2, 3]),
        masks=lambda: np.array([[[True, False], [False, False]]]),
        progress={"time": np.float32([0.5, 1]), "segments": np.float32([0, 1])},
        phrases=np.array([0, 1]),
    )
    outputs = Outputs(
        action_logits=torch.tensor([[0.1, 0.2, 0.5, 0.2], [0.25, 0.25, 0.25, 0.25]]).log() + 3,
        progress={"time": torch.tensor([0.2, 0.6]), "segments": torch.tensor([0.1, 0.8])},
        attention=None,
        state=State(None, None, torch.tensor([[0.9, 0.1], [0.6, 0.4]]).log()),
        readout=None,
        mask_logits=torch.tensor([[[[0.8, 0.5], [0.1, 0.3]]]]).logit(),
    )
    training = TrainingSettings(monitor_weight=0.1, pointer_weight=0.5)
    # The episode is a micro-batch of a batch with four steps and two interactions.
    losses = compute_losses(
        outputs,
        collate([example], vocabulary),
        BatchCounts(4, 2),
        training,
    )
    assert {name: float(values) for name, values in losses.items()} == pytest.approx(
        {
            "action": -log(0.5 * 0.25) / 4,
            "time_monitor": 0.1 * (0.3**2 + 0.4**2) / 4,
            "segments_monitor": 0.1 * (0.1**2 + 0.2**2) / 4,
            "pointer": -0.5 * log(0.9 * 0.4) / 4,
            "mask": (-log(0.8) - log(0.5 * 0.9 * 0.7) / 3) / 2,
        },
        rel=1e-4,
    )


def test_phrase_loss_uses_only_the_steps_aligned_to_the_phrase(vocabulary):
    example = Example(
        Instruction(tokens=np.array([2, 4, 5, 3]), token_phrases=np.array([-1, 0, 0, 1])),
        actions=np.array([0, 2, 1]),
        labels=np.array([0, 2, 1]),
        phrases=np.array([0, 1, -1]),
        head_labels={
            "interaction": np.full(3, 2),
            "target": np.array([1, 3, 0]),
            "run": np.array([1, -1, 0]),
        },
    )
    predictions = {
        "action": [[0.4, 0.3, 0.2, 0.1], [0.1, 0.1, 0.7, 0.1]],
        "target": [[0.5, 0.5], [0.2, 0.8]],
        "run": [[0.1, 0.9], [0.5, 0.5]],
    }
    outputs = Outputs(torch.zeros(3, 4), {}, None, State(None, None, None), None)._replace(
        phrase_predictions={name: torch.tensor([values]).log() for name, values in predictions.items()}
    )
    losses = compute_losses(outputs, collate([example], vocabulary), BatchCounts(3, 1), TrainingSettings())
    expected = -0.2 * (log(0.4) + 0.5 * log(0.9) + 3 * log(0.7) + 2 * log(0.8)) / 3
    assert float(losses["phrase"]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("scale", [1, 200])
def test_mask_loss_and_gradient_are_exact_for_large_logits_and_uniform_masks(scale):
    torch.manual_seed(0)
    logits, masks = (scale * torch.randn(4, 1, 9, 9)).requires_grad_(), torch.rand(4, 9, 9) < 0.3
    masks[0], masks[1] = False, True
    pixel_losses = F.binary_cross_entropy_with_logits(logits[:, 0], masks.float(), reduction="none")
    regions = [
        region for loss, mask in zip(pixel_losses, masks, strict=True) for region in (loss[mask], loss[~mask])
    ]
    losses = (
        _sum_mask_loss(logits, masks),
        sum(region.mean() for region in regions if len(region)),
    )
    torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, logits)) for loss in losses))


def test_pool_masks_matches_adaptive_average_pooling():
    masks = np.random.default_rng(0).random((3, 300, 300)) < 0.3
    expected = F.adaptive_avg_pool2d(torch.tensor(masks).float(), 56)
    np.testing.assert_allclose(pool_masks(masks), expected, atol=1e-3)
    assert pool_masks(masks[:0]).shape == (0, 56, 56)

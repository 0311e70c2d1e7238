"""The loss of the perception network."""

import torch
from torch import Tensor
from torch.nn import functional as F

from alfred_ext.perception.camera_prior import get_pitch_indices
from alfred_ext.perception.segmentation_network import SegmentationNetwork

_DEPTH_WEIGHT, _PITCH_WEIGHT, _MAX_PIXEL_WEIGHT, _UNIT_WEIGHT_AREA = 4.0, 0.2, 14.0, 2000
_SAMPLED_PIXEL_COUNT = 1500
"""The class loss is estimated from this many of a frame's 10,000 pixels."""


def compute_loss(
    network: SegmentationNetwork,
    images: Tensor,
    classes: Tensor,
    depth: Tensor,
    areas: Tensor,
    pitches: Tensor,
) -> Tensor:
    """Return cross-entropy plus the L1 error of log depth and of its gradient. Small objects weigh more."""
    weights = compute_pixel_weights(areas)
    pixel_indices = sample_pixels(weights, _SAMPLED_PIXEL_COUNT * len(images))
    logits, log_depth, pitch_logits = network(images, pitches, pixel_indices)
    class_loss = F.cross_entropy(logits, classes.flatten()[pixel_indices].long()) * weights.mean()
    if pitch_logits is not None:
        class_loss = class_loss + _PITCH_WEIGHT * F.cross_entropy(pitch_logits, get_pitch_indices(pitches))
    error = log_depth - depth.float().log()
    gradient_loss = sum(
        error[:, ::step, ::step].diff(dim=dim).abs().mean() for step in (1, 4) for dim in (1, 2)
    )
    return class_loss + _DEPTH_WEIGHT * ((error.abs() * weights.sqrt()).mean() + gradient_loss / 2)


def compute_pixel_weights(areas: Tensor) -> Tensor:
    return (_UNIT_WEIGHT_AREA / areas.float()).sqrt().clamp(1, _MAX_PIXEL_WEIGHT)


def sample_pixels(weights: Tensor, sample_count: int) -> Tensor:
    """Return flat indices in proportion to `weights`, by stratified sampling."""
    bounds = weights.flatten().double().cumsum(0)
    offsets = torch.rand(sample_count, dtype=torch.float64, device=weights.device)
    quantiles = (torch.arange(sample_count, device=weights.device) + offsets) / sample_count
    return torch.searchsorted(bounds, quantiles * bounds[-1])

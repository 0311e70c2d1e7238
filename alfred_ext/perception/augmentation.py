"""Photometric augmentation of a batch of frames, on the training device."""

import torch
from torch import Tensor
from torch.nn import functional as F


def augment_images(images: Tensor) -> Tensor:
    """Randomize the blur, shading, colour and noise of `images`, [frames, 3, height, width] in [0, 1]."""

    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(len(images), *(shape or (1, 1, 1)), device=images.device)

    def sample_uniform(low: float, high: float) -> Tensor:
        return images.new_empty(len(images), 1, 1, 1).uniform_(low, high)

    # A negative weight sharpens the image.
    kernel = images.new_full((3, 1, 3, 3), 1 / 9)
    images = images.lerp(F.conv2d(images, kernel, padding=1, groups=3), sample_uniform(-0.3, 1))
    strength = sample_uniform(0, 1)
    log_gain = 0.12 * sample_normal(1, 5, 5) + 0.2 * sample_normal() + 0.06 * sample_normal(3, 1, 1)
    gain = (strength * log_gain).exp().contiguous(memory_format=torch.channels_last)
    images.mul_(F.interpolate(gain, images.shape[2:], mode="bilinear"))
    gray_images = images.permute(0, 2, 3, 1) @ images.new_full((3,), 1 / 3)
    images.lerp_(gray_images[:, None], 0.3 * strength * sample_normal())
    # A quadratic tone curve is much faster than a gamma curve.
    images.clamp_(0, 1).lerp_(images.square(), 0.35 * strength * sample_normal())
    noise = torch.randn(*images.shape[2:], 3, device=images.device).permute(2, 0, 1)
    images.addcmul_(noise, 0.025 * sample_uniform(0, 1) ** 2)
    return images.add_(0.03 * strength * sample_normal()).clamp_(0, 1)

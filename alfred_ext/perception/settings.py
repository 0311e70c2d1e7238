"""The settings of perception training. This module does not import torch."""

from typing import Annotated

from msgspec import Meta, Struct

MODEL_FILE = "perception.safetensors"
VALIDATION_ROOMS = (20, 220, 320, 420)
"""One training room of each type is held out."""


class PerceptionSettings(Struct, frozen=True, kw_only=True):
    minutes: Annotated[float, Meta(gt=0)] | None = None
    """The training time, over which the learning rate decays. Default: 480 on a CPU, 15 on a GPU."""
    batch_size: Annotated[int, Meta(ge=2)] | None = None
    """Default: 16 on a CPU, 192 on a GPU."""
    learning_rate: Annotated[float, Meta(gt=0)] = 3e-3
    """The peak rate at batch size 128. It scales with the fourth root of the batch size."""
    buffer_size: Annotated[int, Meta(ge=1)] | None = None
    """The number of frames to keep on the device, at 320 kB each. Default: 16,000 on a CPU, 60% of a GPU."""
    validation_scenes: Annotated[int, Meta(ge=0)] = 20
    """The number of scenes, of 32 frames each, to render in the held-out rooms."""
    backbone: str = "timm/mobilenetv4_conv_small.e2400_r224_in1k"
    """The initial weights, of timm's mobilenetv4_conv_small or resnet18: a Hugging Face model or a file."""
    seed: Annotated[int, Meta(ge=0)] = 0
    """Seeds the scenes, the initial weights and the batches."""

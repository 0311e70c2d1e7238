"""ResNet-18 frame features, for the feature store and for acting."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import torchvision
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from msgspec.structs import replace
from numpy.typing import NDArray
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from alfred_ext.core.errors import UserError
from alfred_ext.perception.extractor import (
    IMAGENET,
    RESNET_INPUT_SIZE,
    RESNET_SHAPE,
    RESNET_STRIDE,
    Extractor,
)

DEFAULT_WEIGHTS = IMAGENET.name

_MEAN = (0.485, 0.456, 0.406)
_STD = (0.229, 0.224, 0.225)
_WEIGHTS_FILE = "model.safetensors"
_CPU_BATCH_SIZE, _GPU_BATCH_SIZE = 8, 128


class ResNet:
    def __init__(
        self,
        weights: str = DEFAULT_WEIGHTS,
        device: torch.device | str = "cpu",
        input_size: int = RESNET_INPUT_SIZE,
    ) -> None:
        """`weights` is a Hugging Face model's name or a safetensors file. `input_size` is in pixels."""
        if input_size not in range(RESNET_STRIDE, RESNET_INPUT_SIZE + 1, RESNET_STRIDE):
            raise UserError(
                f"frame_size is {input_size}, "
                f"expected a multiple of {RESNET_STRIDE} up to {RESNET_INPUT_SIZE}"
            )
        self.device = torch.device(device)
        batch_size = _CPU_BATCH_SIZE if self.device.type == "cpu" else _GPU_BATCH_SIZE
        self.batch_size = batch_size * RESNET_INPUT_SIZE**2 // input_size**2
        (network, extractor), side = load_resnet(weights), input_size // RESNET_STRIDE
        self.extractor = replace(extractor, shape=(RESNET_SHAPE[0], side, side))
        fold_batch_norms(network.eval())
        self._layers = nn.Sequential(*list(network.children())[:-2]).to(self.device)
        self._layers.to(memory_format=torch.channels_last)
        self._mean = 255 * torch.tensor(_MEAN, device=self.device)
        self._std = 255 * torch.tensor(_STD, device=self.device)

    @torch.inference_mode()
    def __call__(self, frames: Sequence[NDArray[np.uint8]]) -> NDArray[np.float16]:
        """Map RGB frames, each [height, width, 3], to the maps before pooling, [frames, *shape]."""
        size = (self.extractor.input_size,) * 2
        resized_frames = np.array(
            [Image.fromarray(frame).resize(size, Image.Resampling.BILINEAR) for frame in frames]
        )
        pixels = (torch.from_numpy(resized_frames).to(self.device) - self._mean) / self._std
        return self._layers(pixels.permute(0, 3, 1, 2)).half().contiguous().cpu().numpy()


def load_resnet(weights: str) -> tuple[torchvision.models.ResNet, Extractor]:
    """Return ResNet-18 with `weights`, a Hugging Face model or a safetensors file, and their identity."""
    network, content = torchvision.models.resnet18(), Path(fetch_weights(weights, "--resnet")).read_bytes()
    try:
        network.load_state_dict(load(content))
    except (SafetensorError, RuntimeError) as error:
        raise UserError(f"{weights}: not ResNet-18 weights in safetensors format") from error
    return network, Extractor(weights, hashlib.sha256(content).hexdigest())


def fetch_weights(weights: str, flag: str) -> str:
    """Return the path of `weights`, a file or a Hugging Face model, which the user gave as `flag`."""
    if Path(weights).is_file():
        return weights
    try:
        cached_path = try_to_load_from_cache(weights, _WEIGHTS_FILE)
        return cached_path if isinstance(cached_path, str) else hf_hub_download(weights, _WEIGHTS_FILE)
    except Exception as error:  # The hub's errors share no base class with those of its HTTP client.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"cannot fetch the weights {weights} from huggingface.co ({reason}). "
            f"Offline, pass a copy of its model.safetensors to {flag}"
        ) from error


def fold_batch_norms(module: nn.Module) -> None:
    """Fuse each batch norm into the convolution that precedes it."""
    for (name, child), (next_name, next_child) in pairwise(list(module.named_children())):
        if isinstance(child, nn.Conv2d) and isinstance(next_child, nn.BatchNorm2d):
            setattr(module, name, fuse_conv_bn_eval(child, next_child))
            # timm's batch norm includes the activation.
            setattr(module, next_name, getattr(next_child, "act", nn.Identity()))
    for child in module.children():
        fold_batch_norms(child)

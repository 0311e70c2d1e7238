"""A U-Net on an ImageNet backbone that predicts each pixel's class and depth from one frame."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from alfred_ext.data.classes import CLASSES
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.perception.camera_prior import CameraPrior
from alfred_ext.worlds.grid import HORIZON_STEP, MIN_PITCH

OUTPUT_STRIDE = 3
OUTPUT_SIZE = FRAME_SIZE // OUTPUT_STRIDE
MAX_DEPTH = 5.0
"""In metres. AI2-THOR's client caps depth at this value."""

_CONTEXT_CHANNELS, _CONTEXT_SIZE, _DETAIL_CHANNELS = 192, 10, 16


class NetworkOutput(NamedTuple):
    class_logits: Tensor
    """[frames, 100, 100, classes] or, with `pixel_indices` into the flattened batch, [indices, classes]."""
    log_depth: Tensor
    """[frames, 100, 100]: the logarithm of the depth in metres."""
    pitch_logits: Tensor | None
    """[frames, pitches], if the network has a camera prior."""


class _StageShape(NamedTuple):
    skip_channels: int
    channels: int
    kernel_size: int


class Architecture(NamedTuple):
    split_backbone: Callable[[nn.Module], tuple[list[nn.Module], list[nn.Module]]]
    """Returns the layers of the stem, and the stages whose outputs the decoder reads."""
    stem_kernel_size: int
    encoder_channels: int
    decoder: tuple[_StageShape, ...]
    has_camera_prior: bool


def _split_mobilenet(backbone: Any) -> tuple[list[nn.Module], list[nn.Module]]:
    return [backbone.conv_stem, backbone.bn1, backbone.blocks[0]], list(backbone.blocks[1:4])


def _split_resnet(backbone: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    layers = list(backbone.children())
    return layers[:4], layers[4:8]


ARCHITECTURES = {
    "mobilenetv4_conv_small": Architecture(
        _split_mobilenet,
        3,
        128,
        (_StageShape(96, 128, 3), _StageShape(64, 80, 3), _StageShape(_DETAIL_CHANNELS, 48, 1)),
        has_camera_prior=True,
    ),
    "resnet18": Architecture(
        _split_resnet,
        7,
        512,
        (
            _StageShape(256, 192, 3),
            _StageShape(128, 128, 3),
            _StageShape(64, 64, 3),
            _StageShape(_DETAIL_CHANNELS, 48, 3),
        ),
        has_camera_prior=False,
    ),
}
"""Keyed by timm's name of the backbone."""


def identify_backbone(first_kernel: Tensor) -> str:
    """Return the key of `ARCHITECTURES` for the weight of a backbone's first convolution."""
    names = {architecture.stem_kernel_size: name for name, architecture in ARCHITECTURES.items()}
    return names[first_kernel.shape[-1]]


def _create_convolution(
    input_channels: int, output_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    padding = (kernel_size - stride) // 2
    convolution = nn.Conv2d(input_channels, output_channels, kernel_size, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_channels), nn.ReLU(inplace=True))


def _upsample_features(features: Tensor, reference: Tensor) -> Tensor:
    """Resize `features` to the size of `reference`. Strided convolutions keep corner pixels aligned."""
    with torch.autocast(features.device.type, enabled=False):
        return F.interpolate(features, reference.shape[2:], mode="bilinear", align_corners=True)


class _DecoderStage(nn.Module):
    def __init__(self, coarse_channels: int, shape: _StageShape) -> None:
        super().__init__()
        self.coarse = nn.Conv2d(coarse_channels, shape.channels, 1, bias=False)
        self.skip = nn.Conv2d(shape.skip_channels, shape.channels, 1)
        self.fusion = _create_convolution(shape.channels, shape.channels, shape.kernel_size)

    def forward(self, coarse_features: Tensor, skip_features: Tensor) -> Tensor:
        merged_features = _upsample_features(self.coarse(coarse_features), skip_features) + self.skip(
            skip_features
        )
        return merged_features + self.fusion(merged_features)


class SegmentationNetwork(nn.Module):
    def __init__(self, backbone_name: str, backbone_weights: Mapping[str, Tensor] | None = None) -> None:
        """`backbone_name` is a key of `ARCHITECTURES`. Without `backbone_weights`, the backbone is random."""
        super().__init__()
        architecture = ARCHITECTURES[backbone_name]
        backbone = timm.create_model(backbone_name)
        if backbone_weights:
            backbone.load_state_dict(backbone_weights)
        stem_layers, stages = architecture.split_backbone(backbone)
        self.stem, self.encoder = nn.Sequential(*stem_layers), nn.ModuleList(stages)
        self.projection = _create_convolution(architecture.encoder_channels, _CONTEXT_CHANNELS, 1)
        # Depth depends on the pixel row and the camera pitch, so use position embeddings and attention.
        self.positions = nn.Parameter(0.3 * torch.randn(_CONTEXT_SIZE**2, _CONTEXT_CHANNELS))
        self.context = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    _CONTEXT_CHANNELS, 6, 2 * _CONTEXT_CHANNELS, 0.0, batch_first=True, norm_first=True
                )
                for _ in range(2)
            ),
            nn.LayerNorm(_CONTEXT_CHANNELS),
        )
        self.detail = _create_convolution(3, _DETAIL_CHANNELS, 5, OUTPUT_STRIDE)
        *coarse_channels, channels = (_CONTEXT_CHANNELS, *(shape.channels for shape in architecture.decoder))
        self.decoder = nn.ModuleList(map(_DecoderStage, coarse_channels, architecture.decoder))
        self.classifier = nn.Conv2d(channels, len(CLASSES), 1)
        self.camera_prior = None
        if architecture.has_camera_prior:
            self.camera_prior = CameraPrior(_CONTEXT_SIZE**2, [*coarse_channels, channels])
        else:
            self.depth_head = nn.Conv2d(channels, 1, 1)
            nn.init.zeros_(self.depth_head.weight)

    def forward(
        self, images: Tensor, pitches: Tensor | None = None, pixel_indices: Tensor | None = None
    ) -> NetworkOutput:
        """`images` are RGB in [0, 1], [frames, 3, 300, 300]. Without `pitches`, in degrees, estimate them."""
        images, prior, pitch_logits = (images - 0.45) / 0.225, self.camera_prior, None
        skips = [self.detail(images)]
        features = self.stem(images)
        for layer in self.encoder:
            skips.append(features := layer(features))
        features = self.projection(skips.pop())
        if prior:
            pitch_logits = prior.pitch_head(features.flatten(2).mT)
            pitches = MIN_PITCH + HORIZON_STEP * pitch_logits.argmax(1) if pitches is None else pitches
            features = prior.add_embedding(0, features, pitches)
        features = self.context(features.flatten(2).mT + self.positions).mT.unflatten(2, features.shape[2:])
        for level, stage in enumerate(self.decoder):
            if prior and pitches is not None and level:
                features = prior.add_embedding(level, features, pitches)
            features = stage(features, skips.pop())
        pixels = features.permute(0, 2, 3, 1)
        rows = pixels if pixel_indices is None else pixels.flatten(0, 2).index_select(0, pixel_indices)
        logits = F.linear(rows, self.classifier.weight.flatten(1), self.classifier.bias)
        with torch.autocast(images.device.type, enabled=False):  # bfloat16 rounds depth by 0.4%.
            if prior and pitches is not None:
                return NetworkOutput(logits, prior.decode_depth(pixels.float(), pitches), pitch_logits)
            return NetworkOutput(logits, self.depth_head(features.float()).squeeze(1), None)


def to_images(frames: Tensor) -> Tensor:
    """Convert uint8 `frames`, [frames, height, width, 3], to the input of `SegmentationNetwork`."""
    return frames.permute(0, 3, 1, 2) / 255

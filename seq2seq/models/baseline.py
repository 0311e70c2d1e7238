"""ALFRED's CNN-LSTM model (Shridhar et al. 2020), which predicts an action and a mask or a class."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seq2seq.cpu_kernels import SingleChannelDeconvolution
from seq2seq.models.base import AgentModel
from seq2seq.observation_schema import ACTION, TARGET
from seq2seq.records import Array
from seq2seq.settings import ModelSettings

MASK_GRID = 7
"""The side of the mask decoder's first feature map."""
_COARSE_MASK_SIZE = 8 * MASK_GRID


class BaselineModel(AgentModel):
    addable_settings = frozenset({"pose", "pointer"})

    def _create_heads(self, input_size: int) -> int:
        settings, size = self.settings, self.settings.decoder_size
        readout_size = (2 + settings.pointer) * size + input_size
        if settings.pointer:
            self.phrase_projection = nn.Linear(readout_size, size)
        self.action_head = nn.Linear(readout_size, settings.embedding_size)
        class_count = len(self.vocabulary.classes)
        self.class_head = ClassHead(readout_size, size, class_count) if settings.predicts_classes else None
        return readout_size

    def _create_mask_decoder(self) -> nn.Module | None:
        return MaskDecoder(self.readout_size, self.settings) if self.settings.predicts_masks else None

    def _apply_heads(
        self, states: list[Tensor], phrases: list[Tensor], inputs: Tensor, arrays: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        readout = torch.cat([*states, inputs], 1)
        if phrases:
            phrase_features = F.relu(self.phrase_projection(torch.cat([readout, *phrases], 1)))
            readout = torch.cat([readout, phrase_features], 1)
        logits = {ACTION: F.linear(self.action_head(readout), self.action_embedding.weight).float()}
        return readout, logits | ({TARGET: self.class_head(readout)} if self.class_head else {})

    def _pad_weight(self, name: str, source: AgentModel) -> Tensor:
        """Insert the pose's columns after the other inputs, and append the pointer's columns."""
        input_size = source.input_projection.in_features
        pose_size = self.input_projection.in_features - input_size
        end = input_size + (0 if name.startswith("input_projection") else 2 * source.settings.decoder_size)
        weight, padded_weight = (
            source.get_parameter(name).detach(),
            torch.zeros_like(self.get_parameter(name)),
        )
        padded_weight[:, :end] = weight[:, :end]
        padded_weight[:, end + pose_size : weight.shape[1] + pose_size] = weight[:, end:]
        return padded_weight


class ClassHead(nn.Module):
    """Predicts the class of the next interaction's target."""

    def __init__(self, readout_size: int, hidden_size: int, class_count: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(readout_size, hidden_size)
        self.target = nn.Linear(hidden_size, class_count)

    def forward(self, readout: Tensor) -> Tensor:
        return self.target(F.relu(self.hidden(readout))).float()


class MaskDecoder(nn.Module):
    def __init__(self, readout_size: int, settings: ModelSettings) -> None:
        super().__init__()
        channels, self.is_coarse = settings.mask_channels, settings.coarse_masks
        self.input = nn.Linear(readout_size, channels * MASK_GRID**2)
        self.convolutions = nn.ModuleList(
            nn.ConvTranspose2d(size, size // 2, kernel_size=4, stride=2, padding=1)
            for size in (channels, channels // 2)
        ).append(SingleChannelDeconvolution(channels // 4))
        self.norms = nn.ModuleList([nn.BatchNorm2d(channels // 2), nn.BatchNorm2d(channels // 4)])

    def forward(self, readout: Tensor) -> Tensor:
        """Return logits [interactions, 1, side, side]. The side is 224, or 56 with `coarse_masks`."""
        maps = F.relu(self.input(readout)).unflatten(1, (-1, MASK_GRID, MASK_GRID))
        maps = maps.contiguous(memory_format=torch.channels_last)
        for convolution, norm in zip(self.convolutions, self.norms, strict=False):
            maps = convolution(maps) if self.is_coarse else _upsample_and_convolve(convolution, maps)
            maps = F.relu(norm(maps), inplace=True)
        return self.convolutions[-1](maps)


def pool_masks(masks: Array) -> Array:
    """Return the foreground fraction in each cell of a coarse mask, for `masks` [masks, side, side]."""
    weights = F.adaptive_avg_pool1d(torch.eye(masks.shape[1]), _COARSE_MASK_SIZE)
    return (weights.T @ (torch.from_numpy(masks).float() @ weights)).half().numpy()


def _upsample_and_convolve(convolution: nn.Module, maps: Tensor) -> Tensor:
    """Fuse 2x nearest-neighbour upsampling and `convolution` into a 6 x 6 kernel, which halves the work."""
    assert isinstance(convolution, nn.ConvTranspose2d)
    rows = F.pad(convolution.weight, (0, 0, 0, 2)) + F.pad(convolution.weight, (0, 0, 2, 0))
    kernel = F.pad(rows, (0, 2)) + F.pad(rows, (2, 0))
    return F.conv_transpose2d(maps, kernel, convolution.bias, stride=4, padding=1)

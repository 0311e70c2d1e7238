"""The language encoder, and an encoder from [steps, *shape] to [steps, output_size] for each observation."""

from math import prod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seq2seq.cpu_kernels import HalfInputLinear
from seq2seq.devices import disable_autocast, get_autocast_dtype
from seq2seq.observation_schema import (
    BYTE_UNIT,
    FEATURES,
    OBJECTS,
    POSE,
    STATUS,
    TARGET_OFFSET,
    VIEW,
    ObjectColumn,
    StatusColumn,
)
from seq2seq.records import Shape
from seq2seq.settings import ModelSettings

_BYTE_VALUES, _CLASS_CHANNELS = 256, 3


class LanguageEncoder(nn.Module):
    def __init__(self, word_count: int, settings: ModelSettings, embedding_std: float | None = None) -> None:
        super().__init__()
        self.embedding = nn.Embedding(word_count, settings.embedding_size)
        if embedding_std is not None:
            nn.init.normal_(self.embedding.weight, std=embedding_std)
        self.forward_lstm = nn.LSTM(settings.embedding_size, settings.encoder_size)
        self.backward_lstm = nn.LSTM(settings.embedding_size, settings.encoder_size)
        self.pool = nn.Linear(settings.decoder_size, 1)
        self.dropout = nn.Dropout(settings.language_dropout)

    def forward(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the encodings [episodes, tokens, size], an attention bias (-inf on padding) and a summary.

        Reversing each row within its length keeps padding out of the backward LSTM. Packed sequences would
        too, but they are several times slower on a CPU.
        """
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        reversed_positions = (lengths - 1 - positions[:, None]).remainder(len(positions))
        rows = (reversed_positions * len(tokens) + torch.arange(len(tokens), device=tokens.device)).flatten()

        def reverse_sequences(sequence: Tensor) -> Tensor:
            return sequence.flatten(0, 1).index_select(0, rows).view_as(sequence)

        words = self.dropout(self.embedding(tokens.T))
        if words.is_cpu:
            words = words.to(get_autocast_dtype(words.device))
        # Under bfloat16 autocast, cuDNN's LSTM still runs in float16, in which small gradients underflow.
        with torch.autocast("cuda", enabled=False):
            outputs = [
                self.forward_lstm(words)[0],
                reverse_sequences(self.backward_lstm(reverse_sequences(words))[0]),
            ]
        memory = (
            self.dropout(torch.cat([output.transpose(0, 1) for output in outputs], 2)).float().contiguous()
        )
        bias = torch.where(positions < lengths[:, None], 0.0, -torch.inf)
        with disable_autocast(memory):
            weights = (self.pool(memory).squeeze(2) + bias).softmax(1)
            return memory, bias, (weights.unsqueeze(1) @ memory).squeeze(1)


class Encoder(nn.Module):
    """Encodes an observation whose array has `shape` at each step. This base class only flattens it."""

    def __init__(self, shape: Shape, settings: ModelSettings) -> None:
        super().__init__()
        self.output_size = prod(shape)

    def forward(self, values: Tensor) -> Tensor:
        return values.flatten(1)


class FeatureMapEncoder(Encoder):
    """Applies two 1 x 1 convolutions, implemented as linear layers, to maps [height, width, channels]."""

    def __init__(self, shape: Shape, settings: ModelSettings) -> None:
        super().__init__(shape, settings)
        (height, width, channels), (hidden_channels, output_channels) = shape, settings.vision_channels
        if height * width == 1:  # A single position has to represent the whole frame.
            output_channels = max(hidden_channels, output_channels)
        self.output_size, self.dropout = settings.vision_size, nn.Dropout(settings.frame_dropout)
        self.pointwise = nn.Sequential(
            HalfInputLinear(channels, hidden_channels),
            nn.BatchNorm1d(hidden_channels),
            nn.ReLU(inplace=True),
            nn.Linear(hidden_channels, output_channels),
            nn.BatchNorm1d(output_channels),
            nn.ReLU(inplace=True),
        )
        self.output = nn.Linear(output_channels * height * width, self.output_size)

    def forward(self, features: Tensor) -> Tensor:
        maps = self.pointwise(self.dropout(features.flatten(0, 2)))
        return self.output(maps.unflatten(0, (len(features), -1)).mT.flatten(1))


class ViewEncoder(Encoder):
    """Applies two 2 x 2 convolutions of stride 2, as linear layers on patches, which is faster on a CPU."""

    def __init__(self, shape: Shape, settings: ModelSettings) -> None:
        super().__init__(shape, settings)
        (hidden_channels, output_channels), self.output_size = settings.vision_channels, settings.vision_size
        self.classes = nn.Embedding(_BYTE_VALUES, _CLASS_CHANNELS)
        sizes = (_CLASS_CHANNELS + 1, hidden_channels), (hidden_channels, output_channels)
        self.convolutions = nn.ModuleList(
            nn.Linear(4 * input_size, layer_size) for input_size, layer_size in sizes
        )
        self.output = nn.Linear(output_channels * (shape[0] // 4) ** 2, self.output_size)

    def forward(self, images: Tensor) -> Tensor:
        side = images.shape[1] // 4
        # In this order, each patch of either convolution is four consecutive rows.
        pixels = images.view(-1, side, 2, 2, side, 2, 2, 2).permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(-1, 2)
        class_ids, inverse_depths = pixels.split(1, 1)
        # On a CPU, the backward pass of this gather is six times as fast as that of an embedding.
        classes = self.classes.weight.gather(0, class_ids.long().expand(-1, _CLASS_CHANNELS))
        maps = torch.cat([classes, (inverse_depths - 100.0) / 40], 1)
        for convolution in self.convolutions:
            maps = F.relu(convolution(maps.view(len(maps) // 4, -1)), inplace=True)
        return self.output(maps.view(len(images), -1)).tanh()


class ObjectsEncoder(Encoder):
    """Embeds the set of targets that have a row in `OBJECTS`."""

    def __init__(self, shape: Shape, settings: ModelSettings) -> None:
        super().__init__(shape, settings)
        self.output_size = 16
        self.output = nn.Linear(_BYTE_VALUES, self.output_size)

    def forward(self, objects: Tensor) -> Tensor:
        return self.output(scatter_object_column(objects, ObjectColumn.IS_KNOWN, _BYTE_VALUES)).tanh()


class StatusEncoder(Encoder):
    """Embeds the class columns of `STATUS`, and rescales the others."""

    _CLASS_COLUMN_COUNT = StatusColumn.LAST_TARGET_CLASS + 1

    def __init__(self, shape: Shape, settings: ModelSettings) -> None:
        super().__init__(shape, settings)
        self.classes = nn.Embedding(_BYTE_VALUES, 16)
        self.output_size += self._CLASS_COLUMN_COUNT * (self.classes.embedding_dim - 1)

    def forward(self, status: Tensor) -> Tensor:
        class_ids, values = status.tensor_split([self._CLASS_COLUMN_COUNT], 1)
        return torch.cat([self.classes(class_ids.long()).flatten(1) / 2, values / BYTE_UNIT], 1)


def get_object_targets(objects: Tensor) -> Tensor:
    """Return each row's target, [steps, rows]. An empty row has target 0."""
    return objects[..., ObjectColumn.TARGET].long() + TARGET_OFFSET


def scatter_object_column(objects: Tensor, column: ObjectColumn, target_count: int) -> Tensor:
    """Return `column` indexed by target, [steps, target_count], with 0 for a target that has no row."""
    values = objects.new_zeros(len(objects), target_count, dtype=torch.float32)
    return values.scatter_(1, get_object_targets(objects), objects[..., column] / BYTE_UNIT)


ENCODERS: dict[str, type[Encoder]] = {
    FEATURES: FeatureMapEncoder,
    POSE: Encoder,
    VIEW: ViewEncoder,
    OBJECTS: ObjectsEncoder,
    STATUS: StatusEncoder,
}

"""The identity of a frame feature extractor, and the wrapper for a user's own. Torch is imported lazily."""

from collections.abc import Callable, Sequence
from functools import cached_property
from math import dist, hypot, prod
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import ArrayLike, NDArray

from alfred_ext.core.errors import UserError
from alfred_ext.data.masks import FRAME_SIZE

Frame = NDArray[np.uint8]
Features = NDArray[np.float16]

RESNET_INPUT_SIZE, RESNET_STRIDE = 224, 32
RESNET_SHAPE = (512, 7, 7)
InputSize = Annotated[int, Meta(ge=RESNET_STRIDE, le=RESNET_INPUT_SIZE, multiple_of=RESNET_STRIDE)]
FEAT_CONV_FILE = "feat_conv.pt"
_PROBE_SIZE, _PROBE_BLOCK_PIXELS = 64, 20
_PROBE_TOLERANCE = 0.02
"""Relative to the probe's norm. It allows for another device's rounding."""
_MIN_CORRELATION = 0.5
"""Channel means correlate near 1 across renderers and JPEG compression, and near 0 across networks."""


class Extractor(Struct, frozen=True):
    """Identifies a network by `shape` and the hash of its weights or, without that, `name` and `probe`."""

    name: str
    sha256: str = ""
    """The hash of a ResNet-18's weights. Empty for any other network, and for features read from files."""
    shape: tuple[int, ...] = RESNET_SHAPE
    """One frame's features: [channels, height, width], [tokens, channels] or [channels]."""
    probe: tuple[float, ...] = ()
    """A sample of a `FrameExtractor`'s output for a fixed image. Empty if it was not recorded."""

    @property
    def is_unnamed(self) -> bool:
        """Whether the features come from `feat_conv.pt`, which does not record its network."""
        return self.name == FEAT_CONV_FILE

    @property
    def is_resnet(self) -> bool:
        return bool(self.presumed.sha256)

    @property
    def presumed(self) -> "Extractor":
        """`IMAGENET` for unnamed features of `RESNET_SHAPE`, else this extractor."""
        return IMAGENET if self.is_unnamed and self.shape == RESNET_SHAPE else self

    @property
    def input_size(self) -> int:
        """The side in pixels of a ResNet's input."""
        return RESNET_STRIDE * self.shape[-1]

    @property
    def reduced_size(self) -> int | None:
        """The `--frame-size` of a ResNet with less than the default input size."""
        return self.input_size if self.is_resnet and self.shape != RESNET_SHAPE else None

    @property
    def frame_size(self) -> int:
        """The side in pixels at which frames are rendered for this network."""
        return self.reduced_size or FRAME_SIZE

    @property
    def identity(self) -> str:
        return self.sha256 + self._describe_input_size() if self.sha256 else str(self)

    def _describe_input_size(self) -> str:
        return f" at --frame-size {self.reduced_size}" if self.reduced_size else ""

    @property
    def row_shape(self) -> tuple[int, ...]:
        """[height, width, channels], the layout of a frame in the store and in the model's input."""
        if len(self.shape) == 3:
            return (*self.shape[1:], self.shape[0])
        return prod(self.shape[:-1]), 1, self.shape[-1]

    @property
    def row_bytes(self) -> int:
        return 2 * prod(self.shape)

    def matches(self, other: "Extractor") -> bool:
        return self.identity == other.identity and (
            not (self.probe and other.probe) or _are_probes_close(self.probe, other.probe)
        )

    def describe_against(self, other: "Extractor") -> str:
        """Return a description that differs from that of the mismatching extractor `other`."""
        return f"{self} with other weights" if str(self) == str(other) else str(self)

    def __str__(self) -> str:
        if self.is_resnet:
            return f"{self.name} ({self.sha256[:8] or 'unknown weights'}){self._describe_input_size()}"
        return f"{self.name} ({format_shape(self.shape)})"


IMAGENET = Extractor(
    "timm/resnet18.tv_in1k", "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81"
)
"""Torchvision's ImageNet ResNet-18."""
FEAT_CONV = Extractor(FEAT_CONV_FILE)
"""The feature files of the ALFRED download."""


class FrameExtractor:
    """A user's feature network. Pass the same one to `build_store` and to `load_agent`."""

    def __init__(self, name: str, extract: Callable[[Frame], Any], batch_size: int = 32) -> None:
        """`extract` maps RGB frames [frames, height, width, 3] to a tensor or array [frames, *shape].

        The shape is [channels], [tokens, channels] or [channels, height, width]. Stores and checkpoints
        identify the network by `name` and by its output for a fixed image.
        """
        if not name.strip() or batch_size < 1:
            raise UserError(f"got {name=} and {batch_size=}, expected a non-empty name and batch_size >= 1")
        self.name, self.batch_size, self._extract = name, batch_size, extract

    @cached_property
    def extractor(self) -> Extractor:
        block_count = FRAME_SIZE // _PROBE_BLOCK_PIXELS
        blocks = np.random.RandomState(0).randint(256, size=(block_count, block_count, 3), dtype=np.uint8)
        image = blocks.repeat(_PROBE_BLOCK_PIXELS, 0).repeat(_PROBE_BLOCK_PIXELS, 1)
        features = self._run_network([image, image])
        to_feature_maps(features, self.name)
        indices = np.random.RandomState(0).permutation(features[0].size)[:_PROBE_SIZE]
        probe, repeated_probe = features.reshape(2, -1)[:, indices].tolist()
        is_deterministic = _are_probes_close(probe, repeated_probe)
        return Extractor(self.name, shape=features.shape[1:], probe=tuple(probe) if is_deterministic else ())

    def __call__(self, frames: Sequence[Frame]) -> Features:
        """Return the features of `frames`, [frames, channels, height, width]."""
        features = self._run_network(frames)
        if (shape := features.shape[1:]) != self.extractor.shape:
            raise UserError(
                f"{self.name} returned features of shape {shape}, expected {self.extractor.shape}"
            )
        return to_feature_maps(features, self.name)

    def _run_network(self, frames: Sequence[Frame]) -> Features:
        import torch

        with torch.no_grad():
            result = self._extract(np.stack(frames))
        if not isinstance(result, torch.Tensor | np.ndarray):
            raise UserError(f"{self.name} returned a {type(result).__name__}, expected a tensor or an array")
        if result.shape[:1] != (len(frames),):
            raise UserError(f"{self.name} returned shape {list(result.shape)}, expected {len(frames)} rows")
        features = result if isinstance(result, torch.Tensor) else torch.from_numpy(result.copy())
        return features.detach().to("cpu", torch.float16, copy=True).numpy()


def _are_probes_close(first_probe: Sequence[float], second_probe: Sequence[float]) -> bool:
    return dist(first_probe, second_probe) <= _PROBE_TOLERANCE * hypot(*first_probe)


def format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def to_feature_maps(features: Features, source: object) -> Features:
    """Validate [frames, *shape] and reshape it to [frames, channels, height, width]. Errors name `source`."""
    if not 2 <= features.ndim <= 4 or not features.size:
        raise UserError(
            f"{source}: the features have shape {list(features.shape)}, expected [frames, channels], "
            "[frames, tokens, channels] or [frames, channels, height, width]"
        )
    if not np.isfinite(features).all():
        raise UserError(f"{source}: the features are not all finite in float16")
    if features.ndim == 4:
        return features
    return features.reshape(len(features), -1, 1, features.shape[-1]).transpose(0, 3, 1, 2)


def compute_channel_means(features: Features) -> NDArray[np.float64]:
    """Reduce [channels, height, width] to [channels]."""
    return features.mean((1, 2), dtype=np.float64)


def matches_channel_means(features: Features, expected_means: ArrayLike) -> bool:
    """Return whether `features` can come from the same network and camera view as `expected_means`."""
    means = compute_channel_means(features)
    with np.errstate(invalid="ignore"):  # The correlation of constant features is undefined.
        correlation = np.corrcoef(np.asarray(expected_means), means)[0, 1]
    return bool(np.allclose(expected_means, means, atol=1e-3) or correlation > _MIN_CORRELATION)

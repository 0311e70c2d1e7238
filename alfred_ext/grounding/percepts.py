"""Extract the classifier inputs: named feature blocks, grouped into the types colour, shape and object."""

from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from boltons.iterutils import chunked_iter
from numpy.typing import NDArray
from PIL import Image

from alfred_ext.core.errors import UserError
from alfred_ext.grounding.descriptors import compute_colour_descriptor, compute_shape_descriptor
from alfred_ext.grounding.images import View
from alfred_ext.grounding.settings import NO_RESNET
from alfred_ext.perception.extractor import RESNET_INPUT_SIZE

if TYPE_CHECKING:
    from alfred_ext.perception.resnet import ResNet

Percepts = dict[str, NDArray[np.float32]]
"""Maps a block name to an array of [views, features]."""

SILHOUETTE = "silhouette"
COLOUR = "colour"
SHADING = "shading"
"""ResNet-18 features of the greyscale object, which are invariant to its hue."""
SMALL_SHADING = "small_shading"
"""`SHADING` at a fifth of the cost, for objects that are only tens of pixels wide."""
FEATURES = "features"
"""ResNet-18 feature maps of the full image, average-pooled over the mask."""

_BATCH_SIZE = 16
_SMALL_INPUT_SIZE = 96
_CROP_SCALES = {SHADING: 2.0, SMALL_SHADING: 1.25}
"""The side of ResNet's input, relative to the object's."""


def group_blocks_by_type(blocks: Collection[str]) -> dict[str, dict[str, float]]:
    """Map each percept type that `blocks` supports to the weights of its blocks."""
    block_weights = {"shape": {SILHOUETTE: 1.0} | {block: 2.0 for block in _CROP_SCALES if block in blocks}}
    if COLOUR in blocks:
        block_weights["colour"] = {COLOUR: 1.0}
    if COLOUR in blocks or FEATURES in blocks:
        block_weights["object"] = dict.fromkeys(sorted(blocks), 1.0)
    return block_weights


def concatenate_percepts(batches: Sequence[Percepts]) -> Percepts:
    return {block: np.concatenate([batch[block] for batch in batches]) for block in batches[0]}


def select_views(percepts: Percepts, indices: NDArray | slice) -> Percepts:
    return {block: values[indices] for block, values in percepts.items()}


class Perceiver:
    """Computes the percepts of views."""

    def __init__(self, blocks: Collection[str], resnet: str | None = None, sha256: str | None = None) -> None:
        """`resnet` names the weights (default: ImageNet), which load only if a block requires them."""
        self.blocks, self._weights = tuple(blocks), resnet
        self.sha256 = sha256
        """The expected hash of the weights. Loading them sets it."""

    @classmethod
    def for_images(cls, resnet: str | None = None, shading_block: str = SHADING) -> "Perceiver":
        return cls((SILHOUETTE, COLOUR, *([] if resnet == NO_RESNET else [shading_block])), resnet)

    def __call__(self, views: Iterable[View]) -> Percepts:
        return concatenate_percepts(
            [
                {block: np.array(self._compute_block(block, batch), np.float32) for block in self.blocks}
                for batch in chunked_iter(views, _BATCH_SIZE)
            ]
        )

    def _compute_block(self, block: str, views: list[View]) -> Sequence[NDArray] | NDArray:
        if block == SILHOUETTE:
            return [compute_shape_descriptor(view.mask) for view in views]
        if block == COLOUR:
            return [compute_colour_descriptor(_require_pixels(view)[view.mask]) for view in views]
        if block in _CROP_SCALES:
            feature_maps = self._resnet([_convert_to_greyscale(view, _CROP_SCALES[block]) for view in views])
            return feature_maps.mean(axis=(2, 3), dtype=np.float32)
        return [self._pool_over_mask(view) for view in views]

    def _pool_over_mask(self, view: View) -> NDArray[np.float32]:
        feature_maps = (
            self._resnet([_require_pixels(view)])[0] if view.feature_maps is None else view.feature_maps
        )
        mask_image = Image.fromarray(view.mask.astype(np.float32))
        coverage = np.asarray(mask_image.resize((7, 7), Image.Resampling.BOX))
        return (feature_maps * coverage).sum(axis=(1, 2)) / coverage.sum()

    @cached_property
    def _resnet(self) -> "ResNet":
        from alfred_ext.perception.resnet import DEFAULT_WEIGHTS, ResNet

        if self._weights == NO_RESNET:
            raise UserError(f"--resnet is {NO_RESNET}, expected the model's ResNet-18 weights")
        input_size = _SMALL_INPUT_SIZE if SMALL_SHADING in self.blocks else RESNET_INPUT_SIZE
        resnet = ResNet(self._weights or DEFAULT_WEIGHTS, input_size=input_size)
        if self.sha256 not in (None, resnet.extractor.sha256):
            raise UserError(
                f"--resnet {resnet.extractor} has SHA-256 {resnet.extractor.sha256}, expected {self.sha256}: "
                "not the ResNet-18 weights that the model was trained with"
            )
        self.sha256 = resnet.extractor.sha256
        return resnet


def _require_pixels(view: View) -> NDArray[np.uint8]:
    if view.pixels is None:
        raise UserError("view.pixels is None, expected an RGB array for this model")
    return view.pixels


def _convert_to_greyscale(view: View, crop_scale: float) -> NDArray[np.uint8]:
    # Normalize the maximum channel, because luminance would make blue objects darker than yellow ones.
    brightness = view.crop_square(crop_scale).max(axis=2)
    white_level = np.quantile(brightness[brightness > 0], 0.9) if brightness.any() else 1
    return np.dstack([np.minimum(brightness * (200 / white_level), 255).astype(np.uint8)] * 3)

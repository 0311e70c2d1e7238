"""Masks for a predicted class, from the torchvision Mask R-CNN that MOCA or E.T. published."""

import hashlib
from functools import partial
from pathlib import Path

import numpy as np
import torch
from boltons.cacheutils import LRU
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import read_pickle
from alfred_ext.data.classes import CLASS_IDS

_MOCA_LABELS = """
AlarmClock Apple ArmChair BaseballBat BasketBall Bathtub BathtubBasin Bed Blinds Book Boots Bowl Box Bread
ButterKnife Cabinet Candle Cart CD CellPhone Chair Cloth CoffeeMachine CounterTop CreditCard Cup Curtains
Desk DeskLamp DishSponge Drawer Dresser Egg FloorLamp Footstool Fork Fridge GarbageCan Glassbottle HandTowel
HandTowelHolder HousePlant Kettle KeyChain Knife Ladle Laptop LaundryHamper LaundryHamperLid Lettuce
LightSwitch Microwave Mirror Mug Newspaper Ottoman Painting Pan PaperTowel PaperTowelRoll Pen Pencil
PepperShaker Pillow Plate Plunger Poster Pot Potato RemoteControl Safe SaltShaker ScrubBrush Shelf
ShowerDoor ShowerGlass Sink SinkBasin SoapBar SoapBottle Sofa Spatula Spoon SprayBottle Statue StoveBurner
StoveKnob DiningTable CoffeeTable SideTable TeddyBear Television TennisRacket TissueBox Toaster Toilet
ToiletPaper ToiletPaperHanger ToiletPaperRoll Tomato Towel TowelHolder TVStand Vase Watch WateringCan Window
WineBottle AppleSliced ShowerCurtain TomatoSliced LettuceSliced Lamp ShowerHead EggCracked BreadSliced
PotatoSliced Faucet
"""
_ET_LABELS = """
AlarmClock Apple AppleSliced ArmChair BaseballBat BasketBall Bathtub BathtubBasin Bed Book Bowl Box Bread
BreadSliced ButterKnife CD Cabinet Candle Cart CellPhone Cloth CoffeeMachine CoffeeTable CounterTop
CreditCard Cup Desk DeskLamp DiningTable DishSponge Drawer Dresser Egg Faucet FloorLamp Fork Fridge
GarbageCan Glassbottle HandTowel Kettle KeyChain Knife Ladle Laptop Lettuce LettuceSliced Microwave Mug
Newspaper Ottoman Pan Pen Pencil PepperShaker Pillow Plate Plunger Pot Potato PotatoSliced RemoteControl
Safe SaltShaker Shelf SideTable Sink SinkBasin SoapBar SoapBottle Sofa Spatula Spoon SprayBottle Statue
StoveBurner TVStand TennisRacket TissueBox Toilet ToiletPaper ToiletPaperHanger Tomato TomatoSliced Vase
Watch WateringCan WineBottle
"""
LABELS = {len(names): names for names in (["", *text.split()] for text in (_MOCA_LABELS, _ET_LABELS))}
"""Maps a label count to the label names, which the weight files lack. Label 0 is the background."""
_ET_LABEL_COUNT = 89
_ET_PARENT_LABELS = {
    name: name.removesuffix(suffix)
    for name in LABELS[_ET_LABEL_COUNT]
    for suffix in ("Basin", "Sliced")
    if name.endswith(suffix)
}
"""E.T. labels an object by the first field of its id, so a basin is a `Sink` and a slice an `Apple`."""
_RIM_FRACTION = 0.25
"""The width of a sink's or bathtub's rim, relative to the radius of the largest circle in its outline."""
_CLASSIFIER_KEY = "roi_heads.box_predictor.cls_score.weight"
_CACHED_FRAME_COUNT, _MIN_SCORE = 64, 0.5


class Detector:
    def __init__(self, file: Path, device: torch.device) -> None:
        weights = _read_weights(file)
        if (label_count := len(weights[_CLASSIFIER_KEY])) not in LABELS:
            raise UserError(
                f"{file}: the detector has {label_count} labels, expected 119 (MOCA) or 89 (E.T.)"
            )
        self._labels, self._device = LABELS[label_count], device
        self._parent_labels = _ET_PARENT_LABELS if label_count == _ET_LABEL_COUNT else {}
        # These weights were trained with a torchvision version that adds no epsilon.
        norm = partial(FrozenBatchNorm2d, eps=0.0)
        self._model = MaskRCNN(
            resnet_fpn_backbone(backbone_name="resnet50", weights=None, norm_layer=norm), label_count
        )
        try:
            self._model.load_state_dict(weights)
        except RuntimeError as error:
            raise UserError(f"{file}: not the weights of torchvision's maskrcnn_resnet50_fpn") from error
        self._model.to(device).eval()
        # A failed interaction is often retried on the same frame.
        self._mask_cache = LRU(max_size=_CACHED_FRAME_COUNT)

    def predict_mask(self, frame: NDArray[np.uint8], name: str) -> NDArray[np.bool_]:
        """Return the highest-scoring mask of the class `name` in the RGB `frame`, or an empty mask."""
        if (key := hashlib.sha256(frame.tobytes()).digest()) not in self._mask_cache:
            self._mask_cache[key] = dict(
                self._detect_objects(frame)
            )  # Keeps the best detection of each class.
        masks = self._mask_cache[key]
        if name not in masks and (parent := self._parent_labels.get(name)) in masks:
            return _remove_rim(masks[parent]) if name.endswith("Basin") else masks[parent]
        return masks.get(name, np.zeros(frame.shape[:2], np.bool_))

    def predict_classes(
        self, frame: NDArray[np.uint8], other_classes: NDArray[np.uint8]
    ) -> NDArray[np.uint8]:
        """Return the class image of the confident detections in `frame`, with smaller objects in front.

        `other_classes`, another model's image, supplies the basins and slices that E.T. does not label.
        """
        classes = np.zeros(frame.shape[:2], np.uint8)
        for name, mask in sorted(
            self._detect_objects(frame, _MIN_SCORE), key=lambda detection: -detection[1].sum()
        ):
            classes[mask] = CLASS_IDS[name]
        for name, parent in self._parent_labels.items():
            classes[(classes == CLASS_IDS[parent]) & (other_classes == CLASS_IDS[name])] = CLASS_IDS[name]
        return classes

    @torch.inference_mode()
    def _detect_objects(
        self, frame: NDArray[np.uint8], min_score: float = 0
    ) -> list[tuple[str, NDArray[np.bool_]]]:
        """Return each detection's class name and mask, in ascending order of score."""
        (detections,) = self._model([torch.tensor(frame, device=self._device).permute(2, 0, 1) / 255])
        return [
            (self._labels[detections["labels"][index]], (detections["masks"][index, 0] > 0.5).cpu().numpy())
            for index in detections["scores"].argsort(descending=True, stable=True).flip(0).tolist()
            if detections["scores"][index] >= min_score
        ]


def _remove_rim(mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the interior of `mask`, which covers a basin, the rim around it, or both.

    The rim is a separate receptacle, which ALFRED's selection by IoU would otherwise often prefer.
    """
    left_fill, right_fill = np.logical_or.accumulate(mask, 1), np.logical_or.accumulate(mask[:, ::-1], 1)
    distances = distance_transform_edt(np.pad(left_fill & right_fill[:, ::-1], 1))[1:-1, 1:-1]
    interior = distances > _RIM_FRACTION * distances.max()
    # A small hole in `mask` is an item in the basin. A large one is the basin inside a rim.
    masked_interior = interior & mask
    return masked_interior if 2 * masked_interior.sum() > interior.sum() else interior


def _read_weights(file: Path) -> dict[str, torch.Tensor]:
    weights = read_pickle(file, "the detector", "tensors")
    if not (isinstance(weights, dict) and isinstance(weights.get(_CLASSIFIER_KEY), torch.Tensor)):
        raise UserError(f"{file}: not the state dict of a torchvision Mask R-CNN")
    return weights

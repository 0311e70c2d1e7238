"""The Mask R-CNNs here have random weights, with a bias towards two labels."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torchvision.models.detection import maskrcnn_resnet50_fpn
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from alfred_ext.core.errors import UserError
from alfred_ext.data.classes import CLASSES
from alfred_ext.perception.detector import LABELS, Detector
from alfred_ext.worlds.sensors import select_object

CPU = torch.device("cpu")
PROPOSAL_LIMIT = {"rpn_post_nms_top_n_test": 6}


def convert_to_legacy_keys(weights):
    """Use the key names of the torchvision version that MOCA and E.T. were published with."""
    legacy_weights = {}
    for name, tensor in weights.items():
        name = re.sub(r"(_blocks\.\d)\.0\.", r"\1.", name).replace("rpn.head.conv.0.0.", "rpn.head.conv.")
        name = re.sub(r"mask_head\.(\d)\.0", lambda match: f"mask_head.mask_fcn{int(match[1]) + 1}", name)
        if "num_batches_tracked" not in name:
            legacy_weights[name] = tensor
    return legacy_weights


@pytest.mark.parametrize("count, label, name", [(119, 118, "Faucet"), (89, 3, "AppleSliced")])
def test_mask_is_the_highest_scoring_detection_of_the_class(count, label, name):
    torch.manual_seed(0)
    model = maskrcnn_resnet50_fpn(
        weights_backbone=None, num_classes=count, min_size=64, **PROPOSAL_LIMIT
    ).eval()
    weights = model.state_dict()
    for key, tensor in weights.items():
        if key.endswith("bn3.weight"):
            tensor.mul_(0.1)
    weights["roi_heads.box_predictor.cls_score.bias"][[1, label]] = 8
    weights["roi_heads.mask_predictor.mask_fcn_logits.bias"][label] = 3
    torch.save(convert_to_legacy_keys(weights), "detector.pt")
    detector = Detector(Path("detector.pt"), CPU)
    assert detector._model.transform.min_size == (800,)
    # An input size of 800 takes seconds per frame.
    detector._model.transform = GeneralizedRCNNTransform(
        64, 1333, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    ).eval()
    detector._model.rpn._post_nms_top_n = model.rpn._post_nms_top_n
    frame = np.random.default_rng(0).integers(0, 256, (300, 300, 3), np.uint8)
    with torch.no_grad():
        (detections,) = model([torch.from_numpy(frame).permute(2, 0, 1) / 255])
    best_mask, second_mask, *_ = (detections["masks"][detections["labels"] == label, 0] > 0.5).numpy()
    mask = detector.predict_mask(frame, name)
    assert best_mask.any() and (mask != best_mask).sum() < 0.02 * (second_mask != best_mask).sum()
    assert not detector.predict_mask(frame, "Mug").any()


def build_mock_detector(monkeypatch, label_count, masks):
    """Return a `Detector` whose network detects `masks`, a mapping from label to mask, in every frame."""
    output = {
        "labels": torch.tensor([LABELS[label_count].index(name) for name in masks]),
        "scores": torch.ones(len(masks)),
        "masks": torch.tensor(np.array(list(masks.values())), dtype=torch.float32)[:, None],
    }
    network = Mock(return_value=[output])
    monkeypatch.setattr("alfred_ext.perception.detector.MaskRCNN", lambda *_: network)
    monkeypatch.setattr("alfred_ext.perception.detector.resnet_fpn_backbone", Mock())
    torch.save({"roi_heads.box_predictor.cls_score.weight": torch.ones(label_count, 1)}, "detector.pt")
    return Detector(Path("detector.pt"), CPU)


@pytest.mark.parametrize("name", ["Sink", "Bathtub"])
@pytest.mark.parametrize("detected_instances", [(1,), (2,), (1, 2)], ids=["rim", "basin", "both"])
def test_et_parent_label_selects_the_basin(monkeypatch, name, detected_instances):
    image = np.zeros((300, 300, 3), np.uint8)
    image[100:220, 60:240, 0], image[122:198, 82:218, 0], image[150:170, 140:160, 0] = 1, 2, 3
    basin_id = f"{name}|0|0|0|{name}Basin"
    object_ids = {(1, 0, 0): f"{name}|0|0|0", (2, 0, 0): basin_id, (3, 0, 0): "Mug|0|0|0"}
    entries = [{"objectId": object_id, "receptacle": True} for object_id in object_ids.values()]
    event = SimpleNamespace(
        instance_segmentation_frame=image,
        color_to_object_id=object_ids,
        metadata={"inventoryObjects": [], "objects": entries},
    )
    detector = build_mock_detector(monkeypatch, 89, {name: np.isin(image[..., 0], detected_instances)})
    assert select_object(event, detector.predict_mask(image, f"{name}Basin")) == basin_id


@pytest.mark.parametrize(("label_count", "expected_area"), [(89, 300), (119, 0)])
def test_only_et_maps_slices_to_the_parent_label(monkeypatch, label_count, expected_area):
    detector = build_mock_detector(monkeypatch, label_count, {"Apple": np.eye(300)})
    frame = np.zeros((300, 300, 3), np.uint8)
    assert detector.predict_mask(frame, "AppleSliced").sum() == expected_area
    assert not detector.predict_mask(frame, "BreadSliced").any()


def test_every_label_is_a_known_class():
    assert sorted(LABELS) == [89, 119]
    assert all(len(set(names)) == len(names) and set(names) <= set(CLASSES) for names in LABELS.values())


@pytest.mark.parametrize(
    "content, cause",
    [
        ({"conv1.weight": torch.ones(1)}, "not the state dict"),
        ({"roi_heads.box_predictor.cls_score.weight": torch.ones(91, 1)}, "91 labels"),
        ({"model": Path()}, "holds more than tensors"),
    ],
)
def test_invalid_weight_files_are_rejected(content, cause):
    torch.save(content, "other.pt")
    with pytest.raises(UserError, match=f"other.pt: .*{cause}"):
        Detector(Path("other.pt"), CPU)

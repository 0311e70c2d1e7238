"""The perception network's metrics, loss and file. The networks here have random initial weights."""

import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy import ndimage

import alfred_ext
from alfred_ext.data.classes import CLASS_IDS
from alfred_ext.navigation.camera import EYE_HEIGHT
from alfred_ext.perception.augmentation import augment_images
from alfred_ext.perception.camera_prior import compute_plane_depths
from alfred_ext.perception.loss import compute_loss, compute_pixel_weights, sample_pixels
from alfred_ext.perception.metrics import compute_perception_metrics
from alfred_ext.perception.model import save_network
from alfred_ext.perception.muon import Muon
from alfred_ext.perception.region_filter import remove_unconfident_regions
from alfred_ext.perception.segmentation_network import SegmentationNetwork, to_images
from alfred_ext.perception.settings import MODEL_FILE
from seq2seq.optimizers import orthogonalize_matrix
from tests.navigation.simulated_agent import APPLE, SimulatedAgent


@pytest.fixture(scope="module")
def events():
    return [SimulatedAgent(APPLE, yaw=yaw).simulation.event for yaw in (0, 90)]


@pytest.fixture(scope="module")
def overfitted_run(events, tmp_path_factory):
    """A network after a few steps on `events`, its losses, and a directory with its file."""
    torch.manual_seed(0)
    network, images = (
        SegmentationNetwork("mobilenetv4_conv_small"),
        to_images(torch.tensor(np.array([event.frame for event in events]))),
    )
    classes, depth = (
        torch.tensor(np.array(column))
        for column in zip(*(event.render_semantics(100) for event in events), strict=True)
    )
    optimizer, losses, pitches = Muon(network, 3e-3, {}), [], torch.tensor([30, 30])
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0  # So that inference uses the statistics of this batch.
    for _ in range(8):
        loss = compute_loss(
            network, images, classes, depth.clamp(max=5), torch.full_like(depth, 2000), pitches
        )
        network.zero_grad()
        loss.backward()
        optimizer.step(1.0)
        losses.append(loss.item())
    run_directory = tmp_path_factory.mktemp("network")
    save_network(run_directory / MODEL_FILE, network.eval())
    return network, losses, run_directory


@pytest.fixture(scope="module")
def perception(overfitted_run):
    return alfred_ext.load_perception(overfitted_run[2], device="cpu")


def test_metrics_of_a_known_case():
    expected, predicted = np.zeros((2, 1, 100, 100), np.uint8)
    expected[0, 50:60, :20] = predicted[0, 50:60, :10] = CLASS_IDS["Fridge"]
    expected[0, :4, :4] = predicted[0, :4, :2] = CLASS_IDS["Mug"]  # IoU 0.5.
    expected[0, 10:14, :4] = predicted[0, 10, :2] = CLASS_IDS["Apple"]  # IoU 0.125.
    expected[0, 20:22, :2], predicted[0, 20:22, :2] = CLASS_IDS["Pen"], CLASS_IDS["Pencil"]
    predicted[0, 30, 0] = CLASS_IDS["Egg"]  # Too small to count as a detection.
    true_depth = np.full((1, 100, 100), 2, np.float16)
    depth = true_depth * np.float32([1.1, 0.7] * 50)
    assert compute_perception_metrics(predicted, depth, expected, true_depth) == pytest.approx(
        {
            "class_agreement": (100 + 8 + 2) / (200 + 16 + 16 + 4 + 1),
            "small_object_recall": 1 / 3,
            "small_object_precision": 1 / 2,
            "relative_depth_error": 0.2,
        },
        rel=1e-5,
    )


def test_pixels_are_sampled_in_proportion_to_weights_that_favor_small_objects():
    torch.manual_seed(0)
    weights = compute_pixel_weights(torch.tensor([[10000, 2000], [500, 1]]))
    assert weights.tolist() == [[1, 1], [2, 14]]
    assert torch.bincount(sample_pixels(weights, 1800)).tolist() == pytest.approx(
        [100, 100, 200, 1400], abs=1
    )


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_orthogonalization_approximates_the_polar_factor(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize_matrix(matrix) - left @ right, 2) < 0.35


@pytest.mark.parametrize("pitch", [30, 60])
def test_the_floor_plane_matches_the_rendered_floor(pitch):
    simulation = SimulatedAgent(APPLE).simulation
    for _ in range((pitch - 30) // 15):
        simulation.act("LookDown_15")
    depth = simulation.event.render_semantics(100)[1]
    floor_depth = EYE_HEIGHT * compute_plane_depths(torch.tensor([pitch]), 100)[0, :, :, 1].exp().numpy()
    ratios = (depth / floor_depth)[50:]
    assert ratios.max() < 1.01 and np.mean(abs(ratios - 1) < 0.01) > 0.2


def test_a_resnet_network_of_release_0_7_keeps_its_predictions():
    """The expected values are from that release's code."""
    network = SegmentationNetwork("resnet18")
    for name, tensor in network.state_dict().items():
        if tensor.is_floating_point() and "running" not in name:
            values = np.random.default_rng(zlib.crc32(name.encode())).normal(size=tensor.shape)
            tensor.copy_(torch.tensor(values / np.sqrt(tensor[0].numel()) * (1 if tensor.ndim > 1 else 0.3)))
    save_network(Path(MODEL_FILE), network)
    frame = (
        np.random.default_rng(0).integers(256, size=(10, 10, 3), dtype=np.uint8).repeat(30, 0).repeat(30, 1)
    )
    classes, depth = alfred_ext.load_perception(".").predict([frame])
    assert (classes[0, ::100, ::100] == 98).all()
    assert depth[0, ::100, 0] == pytest.approx([0.126, 0.1125, 0.084], abs=2e-4)


def test_the_pitch_changes_the_depth_and_must_be_given_for_each_frame(perception, events):
    frames = [events[0].frame] * 2
    _, depth = perception.predict(frames, [0, 60])
    assert not np.allclose(depth[0], depth[1], rtol=0.05)
    with pytest.raises(alfred_ext.UserError, match="`pitches` has length 1, expected 2"):
        perception.predict(frames, [0])


def test_a_region_is_kept_whole_if_one_of_its_pixels_is_confident():
    rng = np.random.default_rng(0)
    classes, is_confident = rng.integers(3, size=(30, 20), dtype=np.uint8), rng.random((30, 20)) < 0.1
    expected = sum(
        class_id * ndimage.binary_propagation(is_confident & (classes == class_id), mask=classes == class_id)
        for class_id in (1, 2)
    )
    assert np.array_equal(remove_unconfident_regions(classes, is_confident), expected)


def test_the_loss_decreases_on_one_batch(overfitted_run):
    losses = overfitted_run[1]
    assert losses[-1] < 0.7 * losses[0], losses


def test_the_int8_file_keeps_the_predictions(overfitted_run, perception, events):
    network, _, run_directory = overfitted_run
    frames = np.array([event.frame for event in events])
    with torch.no_grad():
        logits, log_depth, _ = network(to_images(torch.from_numpy(frames)))
    classes, depth = perception.predict(frames)
    assert classes.shape == depth.shape == (2, 300, 300)
    assert (classes.dtype, depth.dtype) == (np.uint8, np.float32)
    assert len(np.unique(classes)) > 1
    assert np.mean(classes[:, 1::3, 1::3] == logits.argmax(3).numpy()) > 0.98
    assert np.allclose(depth[:, 1::3, 1::3], log_depth.exp().clamp(max=5).numpy(), rtol=0.02)
    assert torch.int8 in {tensor.dtype for tensor in load_file(run_directory / MODEL_FILE).values()}
    assert (run_directory / MODEL_FILE).stat().st_size < 5e6


def test_cached_predictions_follow_the_frame_order_and_are_copies(perception, events):
    first_frame, second_frame = (event.frame for event in events)
    classes, depth = perception.predict([first_frame, second_frame])
    expected = classes[[1, 0, 1]], depth[[1, 0, 1]]
    assert not np.array_equal(depth[0], depth[1])
    classes[:] = depth[:] = 0
    assert all(map(np.array_equal, perception.predict([second_frame, first_frame, second_frame]), expected))


@pytest.mark.parametrize(
    ("frame", "description"),
    [
        (np.zeros((224, 224, 3), np.uint8), r"uint8 \[224, 224, 3\]"),
        (np.zeros((3, 300, 300), np.uint8), r"uint8 \[3, 300, 300\]"),
        (np.zeros((300, 300, 3), np.float32), r"float32 \[300, 300, 3\]"),
    ],
)
def test_an_invalid_frame_is_reported(perception, events, frame, description):
    with pytest.raises(alfred_ext.UserError, match=rf"`frames\[1\]` is {description}, expected uint8"):
        perception.predict([events[0].frame, frame])


def test_missing_and_corrupt_files_are_reported(overfitted_run):
    with pytest.raises(alfred_ext.UserError, match=f"has no {MODEL_FILE}"):
        alfred_ext.load_perception(".")
    message = f"{MODEL_FILE}: not the weights of `alfred-ext perception`"
    Path(MODEL_FILE).write_bytes((overfitted_run[2] / MODEL_FILE).read_bytes())
    os.truncate(MODEL_FILE, 100_000)
    with pytest.raises(alfred_ext.UserError, match=message):
        alfred_ext.load_perception(".")
    save_file({"weight": torch.ones(1)}, MODEL_FILE)
    with pytest.raises(alfred_ext.UserError, match=message):
        alfred_ext.load_perception(".")


def test_augmentation_differs_by_frame_and_keeps_the_range_and_the_layout(events):
    torch.manual_seed(0)
    images = to_images(torch.tensor(np.array([events[0].frame] * 4)))
    augmented_images = augment_images(images)
    assert (
        augmented_images.shape == images.shape and 0 <= augmented_images.min() < augmented_images.max() <= 1
    )
    assert not torch.equal(augmented_images[0], augmented_images[1])
    assert all(
        np.corrcoef(image.ravel(), images[0].ravel())[0, 1] > 0.7 for image in augmented_images.numpy()
    )

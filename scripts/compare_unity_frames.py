"""Compare the replica's images with Unity's frames of the same demonstrations.

Usage: compare_unity_frames.py FRAMES DATA [box|mesh] [PERCEPTION]

FRAMES holds classes.json, the class names by pixel value, and <split>/<task>/<trial>/{rgb,classes}/NNN.*,
the views before each action at 300 x 300. DATA is ALFRED's directory. With PERCEPTION, a run of
`alfred-ext perception`, also score the classes that it predicts from Unity's frames and from the replica's.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from alfred_ext.data.classes import CLASS_IDS
from alfred_ext.data.trajectory import FILE_NAME, read_trajectory
from alfred_ext.perception.metrics import compute_class_agreement
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.sensors import get_semantic_images
from alfred_ext.worlds.simulation import replay_demonstration


class Comparison(NamedTuple):
    room_number: int
    class_agreement: float
    """The fraction of equal classes among the pixels that have a class in either image."""
    unity_frames: np.ndarray
    replica_frames: np.ndarray
    unity_classes: np.ndarray
    replica_classes: np.ndarray


def compare_demonstrations(frames_directory: Path, data: Path, geometry: str) -> Iterator[Comparison]:
    class_ids = np.array(
        [CLASS_IDS.get(name, 0) for name in json.loads((frames_directory / "classes.json").read_text())]
    )
    for trial in sorted(frames_directory.glob("*/*/*")):
        world, trajectory = (
            Replica(geometry),
            read_trajectory(data / trial.relative_to(frames_directory) / FILE_NAME),
        )
        unity_frames, classes = (
            np.array([Image.open(path) for path in sorted((trial / name).iterdir())])
            for name in ("rgb", "classes")
        )
        views = replay_demonstration(
            world, trajectory, lambda event: (event.frame, get_semantic_images(event, 300)[0])
        )[0][: len(unity_frames)]
        unity_classes, replica_classes = class_ids[classes], np.array([view[1] for view in views])
        agreement, replica_frames = (
            compute_class_agreement(replica_classes, unity_classes),
            np.array([view[0] for view in views]),
        )
        yield Comparison(
            world.room_number, agreement, unity_frames, replica_frames, unity_classes, replica_classes
        )


def main(frames_directory: str, data: str, geometry: str = "mesh", perception: str | None = None) -> None:
    from alfred_ext import load_perception
    from alfred_ext.perception.resnet import DEFAULT_WEIGHTS, ResNet

    network, cosines = ResNet(DEFAULT_WEIGHTS, "cpu"), []
    for comparison in compare_demonstrations(Path(frames_directory), Path(data), geometry):
        (room_number, agreement), images = comparison[:2], comparison[2:4]
        unity_features, replica_features = (
            network(list(rows)).reshape(len(rows), -1).astype(float) for rows in images
        )
        cosines.append(
            (unity_features * replica_features).sum(1)
            / np.linalg.norm(unity_features, axis=1)
            / np.linalg.norm(replica_features, axis=1)
        )
        color_error = abs(images[0].astype(float) - images[1]).mean()
        print(
            f"FloorPlan{room_number}: {len(unity_features)} frames, class agreement {agreement:.3f}, "
            f"colour error {color_error:.1f} of 255, ResNet-18 cosine {cosines[-1].mean():.3f}"
        )
        if perception:
            model = load_perception(perception)
            unity_agreement, replica_agreement = (
                compute_class_agreement(model.predict(rows)[0], classes)
                for rows, classes in zip(images, comparison[4:], strict=True)
            )
            print(
                f"  predicted classes agree at {unity_agreement:.3f} in Unity "
                f"and {replica_agreement:.3f} in the replica"
            )
    print(f"All frames: ResNet-18 cosine {np.concatenate(cosines).mean():.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])

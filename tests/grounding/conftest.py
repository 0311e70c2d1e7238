import csv
import itertools
import random
from types import SimpleNamespace

import pytest
from PIL import Image, ImageDraw

from alfred_ext.grounding.folders import read_objects
from alfred_ext.grounding.percepts import Perceiver
from tests.external_data import require_directory

COLOURS = {"red": (220, 30, 30), "green": (30, 190, 50), "blue": (40, 60, 230), "yellow": (230, 220, 40)}
SIDE_COUNTS = {"triangle": 3, "square": 4, "disc": 40}


def draw_shape(path, colour, shape, seed=0):
    generator = random.Random(f"{colour} {shape} {seed}")
    image = Image.new("RGB", (64, 64))
    circle = (32, 32, generator.randint(18, 28))
    ImageDraw.Draw(image).regular_polygon(
        circle, SIDE_COUNTS[shape], generator.randrange(90), COLOURS[colour]
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def write_toy_dataset(directory):
    """Write coloured shapes. The blue triangle is omitted, to test generalization."""
    descriptions, truth_rows = [("object", "description")], [("object", "category", "colour")]
    for colour, shape in itertools.product(COLOURS, SIDE_COUNTS):
        if (colour, shape) != ("blue", "triangle"):
            name = f"{colour}_{shape}"
            texts = (f"A {colour} {shape} toy.", f"This toy is {colour}, I think", f"One of the {shape}s")
            descriptions += [(name, text) for text in texts]
            truth_rows.append((name, shape, colour))
            for view_index in range(3):
                draw_shape(directory / "images" / name / f"{view_index}.png", colour, shape, view_index)
    for name, rows in {"descriptions": descriptions, "truth": truth_rows}.items():
        with (directory / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows)
    descriptions_path, images = directory / "descriptions.csv", directory / "images"
    options = ["--descriptions", descriptions_path, "--images", images, "--resnet", "none"]
    return SimpleNamespace(
        descriptions_path=descriptions_path,
        images=images,
        truth=directory / "truth.csv",
        options=options,
        draw_shape=draw_shape,
    )


@pytest.fixture
def toy_dataset(tmp_path):
    return write_toy_dataset(tmp_path / "toy_dataset")


@pytest.fixture(scope="session")
def toy_objects(tmp_path_factory):
    toy_dataset = write_toy_dataset(tmp_path_factory.mktemp("toy_dataset"))
    return read_objects(
        toy_dataset.descriptions_path, toy_dataset.images, toy_dataset.truth, Perceiver.for_images("none")
    )


@pytest.fixture(scope="session")
def umbc72():
    return require_directory("GROUNDING_TEST_DATA", "the 72 objects: images/, descriptions.csv and truth.csv")

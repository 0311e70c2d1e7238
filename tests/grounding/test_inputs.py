"""Parsing of CSV variants, image segmentation and descriptors."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from alfred_ext.core.errors import UserError
from alfred_ext.grounding.descriptors import compute_shape_descriptor
from alfred_ext.grounding.folders import read_class_labels, read_descriptions
from alfred_ext.grounding.images import View, read_view
from alfred_ext.grounding.percepts import FEATURES, Perceiver


def parse_descriptions(text):
    Path("table.csv").write_bytes(text.encode())
    return read_descriptions(Path("table.csv"))


@pytest.mark.parametrize(
    "text",
    [
        'object,description\nlime,"green, small; round"\ncafé,a cup\n',
        '\ufeffObject;DESCRIPTION \r\nlime;"green, small; round"\r\n;\r\ncafé;a cup',
        "My objects\n\ndescription\tobject\tworker\ngreen, small; round\tlime\t7\na cup\tcafe\u0301\t8\n",
        '"Survey";""\n"object";"description"\n"lime";"green, small; round"\n"café";"a cup"\n',
        'object, description,,\nlime , "green, small; round",,\n\ncafé, a cup,,\n',
    ],
)
def test_csv_variants_parse_identically(text):
    assert parse_descriptions(text) == {"lime": ["green, small; round"], "café": ["a cup"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        ("name,text\nlime,green", "no header row with the columns object and description"),
        ("object,description\n", "no rows"),
        ("object,description\nlime,green, round", "line 2: more cells"),
        ("object,description,\nlime,green, round", "line 2: more cells"),
        ("object,description,,worker\nlime,green, round", "'round' is in no column"),
        ("object,description,object\nlime,green,plum", "differs between columns"),
        ('object,description\nlime,"green\nplum,red', "double quotes"),
        ("object,description\n,green", "line 2: the object name is empty"),
        ("object,description\nlime, \nplum,red", "every description of 'lime' is empty"),
    ],
)
def test_invalid_csv_raises_user_error(text, message):
    with pytest.raises(UserError, match=message):
        parse_descriptions(text)


@pytest.mark.parametrize("column_name", ["description", "Description 2", "description.1"])
def test_all_description_columns_are_read(column_name):
    assert parse_descriptions(f",object,description,{column_name}\n0,lime,green,sour\n1,plum,,red") == {
        "lime": ["green", "sour"],
        "plum": ["red"],
    }


@pytest.mark.parametrize("cell", ['"yellow, green"', "yellow/green", "Yellow and green", "yellow,green"])
def test_colour_separators_are_ignored(cell):
    Path("truth.csv").write_text(f"object,category,colour,colour\nb,banana,{cell}")
    assert read_class_labels(Path("truth.csv")) == {"b": ("banana", "yellow", "green")}


def test_empty_description_is_skipped_with_warning(capsys):
    assert parse_descriptions("object,description\nlime,green\nlime,\n") == {"lime": ["green"]}
    assert "empty description on line 3" in capsys.readouterr().out


@pytest.mark.parametrize("variant", ["alpha", "white", "grey", "grey16", "palette", "jpeg", "exif_rotated"])
def test_image_variants_give_same_mask(toy_dataset, tmp_path, variant):
    reference_path = toy_dataset.draw_shape(tmp_path / "reference.png", "red", "triangle")
    image, mask = Image.open(reference_path), read_view(reference_path).mask
    path, options = tmp_path / ("other.JPG" if variant == "jpeg" else "other.png"), {}
    if variant == "alpha":
        image = Image.fromarray(np.dstack([np.full((64, 64, 3), 90, np.uint8), np.uint8(255) * mask]))
    elif variant == "white":
        image = Image.fromarray(np.where(mask[..., None], image, 255).astype(np.uint8))
    elif variant == "grey16":
        image = Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257)
    elif variant == "exif_rotated":
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = 6
        image = image.rotate(90)
    elif variant != "jpeg":
        image = image.convert({"grey": "L", "palette": "P"}[variant])
    image.save(path, **options)
    actual_mask = read_view(path).mask
    assert (actual_mask & mask).sum() / (actual_mask | mask).sum() >= (0.85 if variant == "jpeg" else 1)


@pytest.mark.parametrize("noise", [0, 3])
@pytest.mark.parametrize("background", [9, 128, 245, 250, (240, 234, 214), (0, 177, 64)])
def test_uniform_background_is_removed(toy_dataset, tmp_path, background, noise):
    view = read_view(toy_dataset.draw_shape(tmp_path / "reference.png", "red", "triangle"))
    pixels = np.where(view.mask[..., None], view.pixels, np.array(background))
    noisy_pixels = pixels + np.random.default_rng(0).normal(0, noise, pixels.shape)
    Image.fromarray(noisy_pixels.clip(0, 255).astype(np.uint8)).save("other.png")
    assert np.array_equal(read_view(Path("other.png")).mask, view.mask)


def test_two_matching_corners_are_not_background():
    pixels = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    pixels[:15] = (130, 180, 240)
    Image.fromarray(pixels).save("photo.png")
    assert read_view(Path("photo.png")).mask.all()


def test_uniform_image_is_unsegmented_and_downscaled(tmp_path):
    Image.new("RGB", (1200, 600), (90, 120, 30)).save(tmp_path / "photo.png")
    mask = read_view(tmp_path / "photo.png").mask
    assert mask.all()
    assert mask.shape == (256, 512)


@pytest.mark.parametrize("region", [np.s_[5, 5], np.s_[5, :], np.s_[:, 0], np.s_[::7, ::9], np.s_[:, :]])
def test_degenerate_mask_has_finite_shape_descriptor(region):
    mask = np.zeros((30, 30), bool)
    mask[region] = True
    assert np.isfinite(compute_shape_descriptor(mask)).all()


def test_shape_descriptor_is_invariant_to_translation_and_mirroring():
    mask = np.pad(np.tri(20, 35, dtype=bool), 10)
    np.testing.assert_allclose(
        compute_shape_descriptor(np.roll(mask, 7, axis=0)[:, ::-1]), compute_shape_descriptor(mask), atol=1e-5
    )


def test_features_are_pooled_over_mask():
    mask, feature_maps = np.zeros((70, 70), bool), np.zeros((512, 7, 7), np.float16)
    mask[10:20, 40:60], feature_maps[:, 1, 4], feature_maps[:, 4, 1] = True, 6, 100
    np.testing.assert_allclose(Perceiver([FEATURES])([View(mask, None, feature_maps)])[FEATURES], 3)

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from alfred_ext.grounding.storage import load_model
from tests.factories import read_all_files

PREDICT_ARGUMENTS = ("ground", "predict", "--run", "run", "--images", "new", "--output", "scores.csv")


def read_csv_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_predict_scores_new_images_with_trained_model(cli, toy_dataset):
    output = cli("ground", "train", *toy_dataset.options, "--truth", toy_dataset.truth, "--out", "run")
    assert "no possible negative example: think, toy" in output
    assert set(load_model(Path("run")).objects[0].percepts) == {"silhouette", "colour"}
    red_row = next(row for row in read_csv_rows("run/word_by_class.csv") if row["word"] == "red")
    assert float(red_row["red"]) > 0.8 > 0.2 > float(red_row["green"])

    toy_dataset.draw_shape(Path("new/deep/a.PNG"), "blue", "triangle")
    toy_dataset.draw_shape(Path("new/=1+1.png"), "red", "disc", seed=9)
    Path("new/._a.png").write_bytes(b"AppleDouble metadata")
    cli(*PREDICT_ARGUMENTS)
    predictions = {
        (row["image"], row["word"]) for row in read_csv_rows("scores.csv") if float(row["probability"]) > 0.5
    }
    assert predictions == {
        ("deep/a.PNG", "blue"),
        ("deep/a.PNG", "triangle"),
        ("'=1+1.png", "red"),
        ("'=1+1.png", "disc"),
    }


def test_extend_equals_training_on_all_data(cli, toy_dataset):
    header, *lines = toy_dataset.descriptions_path.read_text().splitlines()
    added_lines = [line for line in lines if line.startswith("yellow")] + ["red_disc,shiny"]
    Path("first.csv").write_text("\n".join([header, *(line for line in lines if line not in added_lines)]))
    Path("added.csv").write_text("\n".join([header, *added_lines]))
    toy_dataset.descriptions_path.write_text("\n".join([header, *lines, added_lines[-1]]))
    cli("ground", "train", *toy_dataset.options, "--negatives", "all", "--out", "full")
    cli(
        "ground",
        "train",
        "--descriptions",
        "first.csv",
        *toy_dataset.options[2:],
        "--negatives",
        "all",
        "--out",
        "first",
    )
    cli(
        "ground",
        "train",
        "--extend",
        "first",
        "--descriptions",
        "added.csv",
        "--images",
        toy_dataset.images,
        "--out",
        "run",
    )
    full_model, extended_model = load_model(Path("full")), load_model(Path("run"))
    assert {"yellow", "shiny"} == set(extended_model.vocabulary) - set(load_model(Path("first")).vocabulary)
    np.testing.assert_allclose(
        extended_model.held_out_probabilities, full_model.held_out_probabilities, atol=1e-4
    )


def test_extend_adds_descriptions_without_images(cli, toy_dataset):
    cli("ground", "train", *toy_dataset.options, "--out", "run")
    shutil.rmtree(toy_dataset.images)
    Path("more.csv").write_text("object,description\nred_disc,a tomato")
    cli("ground", "train", "--extend", "run", "--descriptions", "more.csv", "--out", "run")
    assert "tomato" in load_model(Path("run")).vocabulary


def test_evaluate_compares_all_selectors(cli, toy_dataset):
    options = [
        "--truth",
        toy_dataset.truth,
        "--compare",
        "--per-object",
        2,
        "--num-seeds",
        1,
        "--vector-size",
        8,
    ]
    output = cli("ground", "evaluate", *toy_dataset.options, *options, "--out", "run")
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert metrics["held_out"]["average_precision"] > 95
    assert len(metrics["held_out_2_per_object"]["systems"]) == 7
    assert "paragraph-vectors, logistic" in output
    assert read_csv_rows("run/held_out/word_by_class.csv")


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (
            lambda toy_dataset: shutil.rmtree(toy_dataset.images / "red_disc"),
            "the object 'red_disc' has no images",
        ),
        (lambda toy_dataset: shutil.rmtree(toy_dataset.images), "no such directory"),
        (
            lambda toy_dataset: (toy_dataset.images / "red_disc/1.png").write_text("text"),
            "1.png: cannot read this image",
        ),
        (
            lambda toy_dataset: Image.new("RGB", (9, 9)).save(toy_dataset.images / "red_disc/1.png"),
            "the object mask is empty",
        ),
        (
            lambda toy_dataset: toy_dataset.descriptions_path.write_text("object,description\nred_disc,red"),
            "expected at least 2",
        ),
        (
            lambda toy_dataset: toy_dataset.descriptions_path.write_text(
                "object,description\nred_disc,red\nred_square,red"
            ),
            "no possible negative example: red",
        ),
    ],
)
def test_invalid_input_fails_before_writing_output(cli, toy_dataset, corrupt_input, message):
    corrupt_input(toy_dataset)
    assert message in cli("ground", "train", *toy_dataset.options, "--out", "run", status=1)
    assert not Path("run").exists()


def test_predict_rejects_missing_corrupt_or_newer_model(cli):
    assert "cannot read a model" in cli(*PREDICT_ARGUMENTS, status=1)
    Path("run").mkdir()
    Path("run/words.safetensors").write_text("something else")
    assert "not a model" in cli(*PREDICT_ARGUMENTS, status=1)
    save_file({"index": np.frombuffer(b'{"format": 2}', np.uint8)}, "run/words.safetensors")
    assert "has format 2" in cli(*PREDICT_ARGUMENTS, status=1)


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_finished_run_requires_overwrite(cli, toy_dataset, command):
    arguments = ("ground", command, *toy_dataset.options, "--truth", toy_dataset.truth, "--out", "run")
    arguments += ("--num-seeds", 1) * (command == "evaluate")
    cli(*arguments)
    cli(*arguments)
    initial_files = read_all_files(Path("run"))
    assert "other settings" in cli(*arguments, "--negatives", "all", status=1)
    toy_dataset.descriptions_path.write_text(toy_dataset.descriptions_path.read_text() + "red_disc,a tomato")
    assert "other data" in cli(*arguments, status=1)
    assert read_all_files(Path("run")) == initial_files
    cli(*arguments, "--overwrite")


def test_predict_preserves_inputs_and_warns_of_unsegmented_images(cli, toy_dataset):
    cli("ground", "train", *toy_dataset.options, "--out", "run")
    toy_dataset.draw_shape(Path("new/a.png"), "red", "disc")
    Image.new("RGB", (9, 9), "teal").save("new/blank.png")
    initial_files = read_all_files(Path())
    for output in ("new/a.png", "run/words.safetensors", "run/words.csv"):
        assert "would replace the input" in cli(*PREDICT_ARGUMENTS, "--output", output, status=1)
    assert read_all_files(Path()) == initial_files
    assert "1 image(s), such as new/blank.png" in cli(*PREDICT_ARGUMENTS)


def test_predict_rejects_different_resnet_weights(cli, toy_dataset):
    from safetensors.torch import save_file
    from torchvision.models import resnet18

    for name in ("one", "other"):
        save_file(resnet18().state_dict(), name)
    Path("two.csv").write_text("object,description\nred_disc,red\nblue_disc,blue")
    cli(
        "ground",
        "train",
        "--descriptions",
        "two.csv",
        "--images",
        toy_dataset.images,
        "--resnet",
        "one",
        "--out",
        "run",
    )
    toy_dataset.draw_shape(Path("new/a.png"), "red", "disc")
    assert "not the ResNet-18 weights" in cli(*PREDICT_ARGUMENTS, "--resnet", "other", status=1)
    shutil.copy("one", "copy")
    cli(*PREDICT_ARGUMENTS, "--resnet", "copy")


def test_partial_config_inherits_extended_run_settings(cli, toy_dataset):
    cli("ground", "train", *toy_dataset.options, "--negatives", "all", "--out", "first")
    Path("seed.toml").write_text("[learning]\nseed = 4")
    cli("ground", "train", *toy_dataset.options, "--extend", "first", "--config", "seed.toml", "--out", "run")
    settings = load_model(Path("run")).settings
    assert (settings.negatives, settings.seed) == ("all", 4)


def test_train_does_not_overwrite_descriptions_file(cli, toy_dataset):
    shutil.copy(toy_dataset.descriptions_path, "words.csv")
    cli("ground", "train", *toy_dataset.options, "--descriptions", "words.csv", "--out", ".", status=1)
    assert Path("words.csv").read_bytes() == toy_dataset.descriptions_path.read_bytes()

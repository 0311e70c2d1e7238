"""The Parquet export and the dataset's frames, against the JSON files and images that they come from."""

import io
import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image

import alfred_ext
from alfred_ext.training import parquet_export
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.simulation import replay_frames
from tests.factories import edit_json, write_data
from tests.world_fixtures import SAMPLE_CAVEATS, copy_shortest_lamp_task

GOAL = '=SUM(1) "tasse" à café\n東京'


@pytest.fixture
def trial_paths(data):
    """Trials whose frame before action i is a uniform image of gray level 3 * i."""

    def add_images(content):
        action_count = len(content["plan"]["low_actions"])
        content["images"] = [{"image_name": f"{i:09d}.png", "low_idx": i} for i in range(action_count)]
        content["turk_annotations"]["anns"][0]["task_desc"] = GOAL
        (path.parent / "raw_images").mkdir()
        for index in range(action_count + 1):
            Image.new("RGB", (8, 8), (3 * index,) * 3).save(path.parent / "raw_images" / f"{index:09d}.png")

    for path in (paths := write_data(data, train=2, valid=1)):
        edit_json(path, add_images)
    alfred_ext.segment(data, method="kind")
    return paths


@pytest.fixture
def export(cli, data, trial_paths):
    return lambda *arguments, **options: cli(
        "export", "--data", data, "--name", "kind", *arguments, **options
    )


def decode_image(image):
    return np.asarray(Image.open(io.BytesIO(image["bytes"])))


def test_rows_reproduce_the_trajectory_files(export, data, trial_paths):
    export("--output", "new/x.parquet")
    rows = pq.read_table("new/x.parquet").to_pylist()
    assert sum(row["goal"] == GOAL and row["subtask"] == 0 for row in rows) == len(trial_paths)
    for path in trial_paths:
        content = json.loads(path.read_text())
        low_actions = content["plan"]["low_actions"]
        for index, annotation in enumerate(content["turk_annotations"]["anns"]):
            selected = [row for row in rows if row["id"] == f"{content['task_id']}/{index}"]
            assert {row["split"] for row in selected} == {path.relative_to(data).parts[0]}
            actions = [action for row in selected for action in row["actions"]]
            assert actions == [low["discrete_action"]["action"] for low in low_actions]
            targets = [low["api_action"].get("objectId", "").partition("|")[0] or None for low in low_actions]
            assert [name for row in selected for name in row["objects"]] == targets
            for row in selected:
                assert (
                    row["text"] == annotation["high_descs"][row["step"]][row["char_start"] : row["char_end"]]
                )


def test_frames_span_each_subtask_across_row_groups(export, monkeypatch):
    monkeypatch.setattr(parquet_export, "_ROW_GROUP_BYTES", 5000)
    export("--output", "x.parquet", "--frames", "--frame-size", 4, "--split", "valid_seen")
    assert pq.ParquetFile("x.parquet").num_row_groups > 1
    for row in pq.read_table("x.parquet").to_pylist():
        images = np.array([decode_image(image) for image in row["frames"]])
        assert (row["split"], images.shape[1:], row["replay_failed"]) == ("valid_seen", (4, 4, 3), False)
        np.testing.assert_allclose(
            images.mean((1, 2, 3)), 3 * np.arange(row["start"], row["end"] + 1), atol=1
        )


@pytest.mark.parametrize("flags", [(), ("--frames", "--frame-size", 4)])
def test_foreign_output_requires_overwrite(export, flags):
    Path("x.parquet").write_text("user data")
    assert "--overwrite" in export("--output", "x.parquet", *flags, status=1)
    assert Path("x.parquet").read_text() == "user data"
    export("--output", "x.parquet", "--overwrite", *flags)
    export("--output", "x.parquet", *flags)


def test_invalid_requests_name_the_cause(export, trial_paths):
    assert "--frames requires a .parquet file" in export("--output", "x.csv", "--frames", status=1)
    assert "require --frames" in export("--output", "x.parquet", "--world", "replica", status=1)
    assert "in the trian split" in export("--output", "x.parquet", "--split", "train", "trian", status=1)
    directory = trial_paths[0].with_name("raw_images")
    (directory / "000000001.png").write_text("not an image")
    assert "000000001.png: cannot read an image" in export("--output", "x.parquet", "--frames", status=1)
    directory.rename(directory.with_name("moved"))
    assert f"{directory}: no such directory" in export("--output", "x.parquet", "--frames", status=1)
    assert not list(Path().glob("x.*"))


def test_dataset_yields_and_pads_frames(data, trial_paths):
    dataset = alfred_ext.SubtaskDataset(data, segments="kind", frames=True, frame_size=4)
    batch = dataset.collate([dataset[index] for index in range(len(dataset))])
    assert batch["frames"].shape == (*batch["actions"].shape, 4, 4, 3)
    for frames, step_count in zip(batch["frames"], batch["num_steps"].tolist(), strict=True):
        assert frames[:, 0, 0, 0].tolist() == [3 * i * (i < step_count) for i in range(len(frames))]
    with pytest.raises(alfred_ext.UserError, match="require frames=True"):
        alfred_ext.SubtaskDataset(data, segments="kind", world="replica")


def test_missing_frames_are_rendered_and_labelled(cli, small_sample):
    trajectory = copy_shortest_lamp_task(small_sample, Path("sample"))
    alfred_ext.segment("sample", method="kind")
    expected = np.array(replay_frames(Replica(), trajectory))
    dataset = alfred_ext.SubtaskDataset("sample", segments="kind", frames=True)
    assert np.array_equal(dataset[0]["frames"], expected)
    assert np.array_equal(pickle.loads(pickle.dumps(dataset))[0]["frames"], expected)
    assert list(dataset.frame_caveats) == SAMPLE_CAVEATS

    cli("export", "--data", "sample", "--name", "kind", "--output", "x.parquet", "--frames")
    table = pq.read_table("x.parquet")
    assert json.loads(table.schema.metadata[b"alfred_ext"])["caveats"] == SAMPLE_CAVEATS
    for row in table.to_pylist():
        assert abs(decode_image(row["frames"][-1]).astype(int) - expected[row["end"]]).mean() < 3

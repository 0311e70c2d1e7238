"""Data directory layouts of ALFRED and of related projects."""

import json
from pathlib import Path

import pytest

from alfred_ext.core.errors import UserError
from alfred_ext.core.run_directory import read_metrics
from alfred_ext.data.corpus import read_corpus
from tests.factories import make_trajectory, read_all_files

DATA_ROOT = Path("data")


def write_json(name, content):
    path = DATA_ROOT / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_trial(directory, seed=0, **changes):
    return write_json(f"{directory}/traj_data.json", make_trajectory(seed) | changes)


def write_preprocessed(directory, split):
    copies = (make_trajectory(0) | {"split": split, "repeat_idx": index} for index in range(2))
    return [write_json(f"{directory}/pp/ann_{index}.json", content) for index, content in enumerate(copies)]


def read_episode_ids(*arguments):
    return {
        split: [episode.id for episode in episodes]
        for split, episodes in read_corpus(DATA_ROOT, *arguments).episodes.items()
    }


def is_aligned(path):
    return "kind" in json.loads(path.read_bytes()).get("subtasks", {}).get("methods", {})


@pytest.fixture
def run_segment(cli):
    return lambda *arguments, **options: cli(
        "segment", "--data", DATA_ROOT, "--method", "kind", *arguments, **options
    )


def test_preprocessed_files_are_read_without_originals(run_segment):
    paths = write_preprocessed("task/trial_0", "valid_seen")
    original_files = read_all_files(DATA_ROOT)
    assert read_episode_ids() == {"valid_seen": ["trial_0/0", "trial_0/1"]}
    run_segment("--copy-to", "copy")
    assert read_all_files(DATA_ROOT) == original_files and is_aligned(Path("copy/task/trial_0/pp/ann_1.json"))
    assert "2 instructions of 1 trajectories" in run_segment()
    assert all(map(is_aligned, paths))


def test_preprocessed_copies_beside_the_splits_count_once(capsys):
    write_trial("train/task/trial_0")
    write_preprocessed("task/trial_0", "train")
    assert read_episode_ids() == {"train": ["trial_0/0", "trial_0/1"]}
    assert not capsys.readouterr().out


@pytest.mark.parametrize("directory", ["task/trial_0", "trial_0", "."])
def test_directory_without_splits_uses_the_fallback_split(run_segment, cli, directory):
    path = write_trial(directory)
    assert read_episode_ids() == {"all": ["trial_0/0", "trial_0/1"]}
    run_segment()
    assert is_aligned(path)
    cli("report", "--data", DATA_ROOT)
    assert "trial_0/1" in Path("report.html").read_text()


def test_template_fallback_is_used_and_logged(run_segment):
    steps = make_trajectory(1)["turk_annotations"]["anns"][0]["high_descs"]
    template = {"task_desc": "Tidy up.", "high_descs": [*steps, ""]}
    write_trial("train/task/trial_0", template=template)
    path = write_trial("train/task/trial_1", 1, template=template, turk_annotations={"anns": []})
    assert "`template` instructions of 1 " in run_segment("--out", "run")
    assert is_aligned(path) and read_metrics(Path("run"))["train"]["episodes"] == 3


def test_custom_splits_and_nested_trials_are_aligned_copied_and_scored(run_segment):
    paths = [
        write_trial("train/task/trial_0"),
        write_trial("valid_train/task/trial_1", 1),
        write_trial("train/a/b/trial_2", 2),
    ]
    assert "valid_train" in run_segment("--copy-to", "copy")
    assert all(is_aligned("copy" / path.relative_to(DATA_ROOT)) for path in paths)


def test_skipped_trials_are_logged_by_reason(run_segment):
    write_trial("train/task/trial_0")
    write_trial("train/task/trial_1", 1, turk_annotations={})
    write_trial("hidden/trial_2", 2, plan=None)
    for name in ("train/task/trial_3/raw_images", "train/task/trial_4", "features/old"):
        (DATA_ROOT / name).mkdir(parents=True)
    (DATA_ROOT / "train/task/trial_5").symlink_to("gone")
    (DATA_ROOT / "train/task/loop").symlink_to("..")
    lines = [line for line in run_segment().splitlines() if line.startswith("Skipping")]
    assert sorted(lines) == [
        "Skipping 1 trial, data/hidden/trial_2/traj_data.json: no actions under plan.low_actions.",
        "Skipping 1 trial, data/train/task/trial_1/traj_data.json: "
        "no instructions under turk_annotations or template.",
        "Skipping 1 trial, data/train/task/trial_5: broken symbolic link.",
        "Skipping 2 trials, such as data/train/task/trial_3: no traj_data.json.",
    ]
    (DATA_ROOT / "valid_seen").symlink_to("unmounted")
    assert "valid_seen is a link to unmounted" in run_segment(status=1)


def test_subgoal_type_accepts_a_list():
    content = make_trajectory(0)
    content["plan"]["high_pddl"][0]["discrete_action"]["action"] = ["GotoLocation", "Look"]
    write_json("train/task/trial_0/traj_data.json", content)
    (trajectory,) = read_corpus("data").list_trajectories()
    assert trajectory.planned_subgoals[0].type == "GotoLocation+Look"
    assert trajectory.read_details().plan.high_pddl[0].discrete_action.action == "GotoLocation+Look"


def test_split_entries_resolve_across_split_directories():
    write_trial("valid_seen/task/trial_0")
    write_trial("train/task/trial_1", 1)
    first_entry, second_entry = ({"task": f"task/trial_{index}", "repeat_idx": 1} for index in range(2))
    assert read_episode_ids(write_json("s.json", [first_entry])) == {"valid_seen": ["trial_0/1"]}
    assert read_episode_ids(write_json("s.json", {"easy": [first_entry, second_entry]})) == {
        "easy": ["trial_0/1", "trial_1/1"]
    }
    split_file = write_json("s.json", {"train": [first_entry], "valid_seen": [second_entry]})
    assert read_episode_ids(split_file, ["valid_seen"]) == {"valid_seen": ["trial_1/1"]}
    assert read_episode_ids(split_file) == {"train": ["trial_0/1"], "valid_seen": ["trial_1/1"]}
    missing_entry = {"task": "task/trial_9", "repeat_idx": 0}
    assert read_episode_ids(
        write_json("s.json", {"train": [second_entry], "valid_unseen": [missing_entry]})
    ) == {"train": ["trial_1/1"]}
    with pytest.raises(UserError, match=r"trial_9/traj_data\.json, which does not exist"):
        read_episode_ids(write_json("s.json", {"easy": [missing_entry]}))

import json
import random
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, pairwise

import msgspec
import numpy as np
import pytest
from PIL import Image

from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import ACTIONS, INTERACTIONS
from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.layout import SPLITS
from alfred_ext.data.masks import decode_mask
from alfred_ext.data.trajectory import read_scene_number
from alfred_ext.sample import built_in_sample, dataset, generator, true_spans, write_sample
from alfred_ext.sample.dataset import render_missing_frames
from alfred_ext.sample.expert import DemonstrationError, list_actions
from alfred_ext.sample.instructions import NUMBER_WORDS
from alfred_ext.sample.tasks import create_scene, generate_demonstration, verify_demonstration
from alfred_ext.worlds.goals import HEAT_TASK, SIMPLE_TASK, TASK_TYPES, Goal
from alfred_ext.worlds.layouts import get_layout_path, read_layout
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.replica.geometry import create_matrix, create_rotation
from alfred_ext.worlds.replica.objects import read_item_pose
from alfred_ext.worlds.replica.rooms import Placement
from alfred_ext.worlds.simulation import ReplayError, replay_frames
from tests.factories import read_all_files
from tests.package_copy import SOURCE_ROOT, run_python
from tests.world_fixtures import copy_shortest_lamp_task


def test_the_smallest_sample_has_every_split_and_task_type(cli, tmp_path):
    cli("sample", "--out", tmp_path / "s", "--size", 7, "--no-frames")
    corpus = read_corpus(tmp_path / "s", tmp_path / "s" / "splits.json", SPLITS)
    assert corpus.is_sample
    assert tuple(corpus.episodes) == SPLITS
    for split in SPLITS[:3]:
        assert {trajectory.task_type for trajectory in corpus.trajectories[split]} == set(TASK_TYPES)
    assert not any(trajectory.actions for trajectory in corpus.trajectories["tests_seen"])
    rooms = {
        split: {trajectory.read_details().scene.scene_num for trajectory in corpus.trajectories[split]}
        for split in SPLITS
    }
    assert rooms["valid_seen"] | rooms["tests_seen"] <= rooms["train"]
    assert not (rooms["valid_unseen"] | rooms["tests_unseen"]) & rooms["train"]
    assert not set().union(*rooms.values()) & {9, 29, 215, 226, 315, 325, 404, 425}
    for room_number in set().union(*rooms.values()):
        cells = read_layout(get_layout_path(tmp_path / "s" / "layouts", room_number))
        assert set(map(tuple, cells.tolist())) == Replica().geometry.rooms[room_number].walkable


def test_sample_excludes_the_rooms_of_tests_unseen(real_data):
    corpus = read_corpus(real_data / "json_2.1.0", splits=["tests_unseen"])
    test_rooms = {read_scene_number(trajectory.path) for trajectory in corpus.list_trajectories()}
    assert test_rooms == set(generator._ALFRED_TEST_ROOMS)
    assert not test_rooms & set(generator._select_training_rooms(Replica())).union(
        *generator._UNSEEN_ROOMS.values()
    )


def test_items_start_at_their_default_poses():
    room = Replica().geometry.rooms[1]
    tilted_pose = create_matrix((1, 1, 1), create_rotation(30, 90, 10))
    items = [*room.items, Placement("Mug_0", room.items[0].model, tilted_pose)]
    entries = create_scene(room, 1, items, random.Random(0)).object_poses
    assert np.allclose(list(map(read_item_pose, entries)), [item.pose for item in items], atol=0.01)


def test_verification_rejects_an_unmet_goal_and_a_failed_action():
    world = Replica()
    demonstration = generate_demonstration(world, SIMPLE_TASK, False, range(1, 9), random.Random(0))
    verify_actions = partial(
        verify_demonstration, world, demonstration.scene, Goal(SIMPLE_TASK, demonstration.targets)
    )
    actions = [action for _, action in list_actions(demonstration.subgoals)]
    names = [action.name for action in actions]
    assert [mask is not None for mask in verify_actions(actions)] == [name in INTERACTIONS for name in names]
    with pytest.raises(DemonstrationError, match="goal does not hold"):
        verify_actions(actions[: names.index("PutObject")])
    with pytest.raises(DemonstrationError, match="PutObject failed"):
        verify_actions([action for action in actions if action.name != "PickupObject"])


def test_error_names_the_rooms_of_an_infeasible_task():
    with pytest.raises(UserError, match=f"{HEAT_TASK} succeeded in .* rooms 301"):
        generate_demonstration(Replica(), HEAT_TASK, False, [301], random.Random(0))


def test_all_twelve_actions_are_demonstrated(small_corpus):
    assert {
        action for trajectory in small_corpus.trajectories["train"] for action in trajectory.actions
    } == set(ACTIONS)


def test_generation_is_deterministic_for_a_seed(tmp_path, small_sample):
    write_sample(tmp_path / "a", 7, 1)
    arguments = ("sample", "--out", tmp_path / "b", "--size", 7, "--seed", 1, "--no-frames")
    run_python(SOURCE_ROOT, "-m", "alfred_ext", *arguments, PYTHONHASHSEED="1")
    assert read_all_files(tmp_path / "a") == read_all_files(tmp_path / "b")
    first_trajectories, other_trajectories = (
        read_corpus(root).trajectories["train"] for root in (tmp_path / "a", small_sample)
    )
    assert not {item.annotations for item in first_trajectories} & {
        item.annotations for item in other_trajectories
    }


def test_generated_files_have_the_keys_of_alfred_files(small_corpus, real_data):
    def list_key_paths(value):
        if isinstance(value, dict):
            return {(key, *subpath) for key in value for subpath in list_key_paths(value[key]) | {()}}
        return set().union(*map(list_key_paths, value)) if isinstance(value, list) else set()

    real_trajectories = [
        json.loads(path.read_bytes())
        for path in sorted(real_data.glob("json_2.1.0/valid_seen/*/*/*.json"))[::10]
    ]
    generated_trajectories = [
        json.loads(trajectory.path.read_bytes()) for trajectory in small_corpus.trajectories["valid_seen"]
    ]
    assert list_key_paths(generated_trajectories) <= list_key_paths(real_trajectories)
    assert all(
        {"planner_action", "api_action"} & set(path)
        for path in list_key_paths(real_trajectories) - list_key_paths(generated_trajectories)
    )


def test_json_formatting_matches_alfred(small_corpus):
    text = small_corpus.trajectories["train"][0].path.read_text()
    assert text == json.dumps(json.loads(text), indent=4, sort_keys=True)


def test_true_spans_cover_the_actions_and_the_words(small_corpus):
    for trajectory in small_corpus.list_trajectories():
        for annotation, subtasks in zip(trajectory.annotations, true_spans(trajectory), strict=True):
            assert (subtasks[0].start, subtasks[-1].end) == (0, len(trajectory.actions))
            assert all(
                previous_subtask.start < previous_subtask.end == next_subtask.start
                for previous_subtask, next_subtask in pairwise(subtasks)
            )
            for index, (text, subgoal) in enumerate(
                zip(annotation.steps, trajectory.planned_subgoals, strict=True)
            ):
                step_subtasks = [subtask for subtask in subtasks if subtask.step == index]
                assert (step_subtasks[0].start, step_subtasks[-1].end) == (subgoal.start, subgoal.end)
                assert [subtask.text for subtask in step_subtasks] == [
                    part.strip() for part in re.split(r"[,.]|\band\b|\b[Tt]hen\b", text) if part.strip()
                ]


def test_phrases_match_their_actions(small_corpus):
    counts, checked_count = {f"{word} step": count for count, word in NUMBER_WORDS.items()}, 0
    for trajectory in small_corpus.list_trajectories():
        for subtask in chain.from_iterable(true_spans(trajectory)):
            actions, text = trajectory.actions[subtask.start : subtask.end], subtask.text.lower()
            for words, count in counts.items():
                if words in text:
                    assert actions.count("MoveAhead_25") == count
                    checked_count += 1
            if direction_match := re.match(r"(?:turn|make|face).*(left|right)", text):
                assert [action for action in actions if "Rotate" in action] == [
                    f"Rotate{direction_match[1].title()}_90"
                ]
            assert actions[-1] != "OpenObject" or "open" in text
    assert checked_count > 100


def test_stored_frames_match_a_replay_and_masks_cover_the_item(small_sample):
    trajectory = copy_shortest_lamp_task(small_sample, "data")
    render_missing_frames(read_corpus("data"))
    details, frames = trajectory.read_details(), replay_frames(Replica(), trajectory)
    files = sorted((trajectory.directory / "raw_images").iterdir())
    assert [path.name for path in files[:-1]] == [image.image_name for image in details.images]
    assert np.array_equal([Image.open(path) for path in files], frames)
    for index, low_action in enumerate(details.plan.low_actions):
        assert (low_action.discrete_action.args.mask is not None) == (
            low_action.discrete_action.action in INTERACTIONS
        )
        if low_action.discrete_action.action == "PickupObject":
            is_changed = (frames[index] != frames[index + 1]).any(axis=2)
            assert is_changed[decode_mask(low_action.discrete_action.args.mask)].mean() > 0.5


def test_the_command_renders_frames_and_resumes_after_an_interruption(cli, small_sample, monkeypatch):
    def raise_interrupt(*_, **__):
        raise KeyboardInterrupt

    trajectory = copy_shortest_lamp_task(small_sample, "data")
    command = ("sample", "--out", "data", "--size", 21)
    with monkeypatch.context() as patch:
        patch.setattr(Image.Image, "save", raise_interrupt)
        cli(*command, status=130)
    assert not (trajectory.directory / "raw_images").exists()
    assert "Rendering the frames of 1 " in cli(*command)
    assert sorted(path.name for path in trajectory.directory.iterdir()) == ["raw_images", "traj_data.json"]
    assert "Rendering" not in cli(*command)


def test_replay_error_names_the_file_and_the_action(small_corpus, tmp_path):
    trial = json.loads(small_corpus.trajectories["train"][0].path.read_text())
    trial["plan"]["low_actions"][1]["api_action"] = {"action": "PickupObject", "objectId": "Ghost|0|0|0"}
    path = tmp_path / "train" / "task" / "trial" / "traj_data.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(trial))
    with pytest.raises(ReplayError, match=r"traj_data.json: action 1 .* is out of reach"):
        replay_frames(Replica(), read_corpus(tmp_path).trajectories["train"][0])


def test_existing_files_are_not_overwritten(cli, tmp_path):
    (tmp_path / "existing").mkdir()
    (tmp_path / "existing" / "notes.txt").write_text("keep")
    assert "contains other files" in cli("sample", "--out", "existing", "--size", 7, status=1)
    assert "contains other files" in cli("sample", "--out", "existing/notes.txt", "--size", 7, status=1)
    assert (tmp_path / "existing" / "notes.txt").read_text() == "keep"
    cli("sample", "--out", "new", "--size", 7, "--no-frames")
    (tmp_path / "new" / "notes.txt").write_text("keep")
    cli("sample", "--out", "new", "--size", 7, "--no-frames")
    assert "another size, seed or release" in cli("sample", "--out", "new", "--size", 8, status=1)
    assert (tmp_path / "new" / "notes.txt").exists()


def test_interrupted_generation_leaves_no_directory(tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(np, "save", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_sample(tmp_path / "s", 7)
    assert not [path for path in tmp_path.iterdir() if path.is_dir()]


@pytest.fixture
def written_roots(tmp_path, monkeypatch):
    """Replace the generator by one that writes only the marker, and list its calls."""
    roots = []

    def write_marker(root, marker):
        roots.append(root)
        root.mkdir()
        (root / "generated_sample.json").write_bytes(msgspec.json.encode(marker))

    monkeypatch.setenv("ALFRED_EXT_CACHE", str(tmp_path))
    monkeypatch.setattr(generator, "write_splits", write_marker)
    return roots


def test_concurrent_callers_generate_the_built_in_sample_once(written_roots, tmp_path, capsys):
    with ThreadPoolExecutor(2) as pool:
        first_root, second_root = pool.map(lambda _: built_in_sample(), range(2))
    assert (first_root, first_root.parent) == (second_root, tmp_path)
    assert len(written_roots) == 1
    assert "Generating the built-in sample" in capsys.readouterr().out


def test_built_in_sample_path_depends_on_the_simulator_fingerprint(written_roots, monkeypatch):
    first_root = built_in_sample()
    monkeypatch.setattr(dataset, "fingerprint_simulator", lambda _: {"simulator": "changed"})
    assert built_in_sample() != first_root
    assert first_root.is_dir()
    with pytest.raises(UserError, match="another size, seed or release"):
        write_sample(first_root)


def test_newer_sample_format_is_rejected(cli, small_sample, tmp_path):
    shutil.copytree(small_sample / "valid_seen", tmp_path / "s" / "valid_seen")
    (tmp_path / "s" / "generated_sample.json").write_text('{"format": 99}')
    assert "format 99" in cli("rollout", "--expert", "--data", "s", status=1)
    with pytest.raises(UserError, match="format 99"):
        true_spans(read_corpus(tmp_path / "s").list_trajectories()[0])

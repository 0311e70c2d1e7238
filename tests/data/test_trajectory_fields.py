"""Missing and mistyped fields of a trajectory give an error that names the file and the field."""

import pickle

import pytest

from alfred_ext import UserError, read_corpus
from tests.factories import edit_json

OBJECT_POSE = {
    "objectName": "Mug_1",
    "position": dict.fromkeys("xyz", 0),
    "rotation": dict.fromkeys("xyz", 0),
}


def read_details(data):
    return read_corpus(data).list_trajectories()[0].read_details()


@pytest.mark.parametrize(
    "fields, error_pattern",
    [
        ({"init_action": {"x": "1.5"}}, r"scene\.init_action: .* got `str` - at `\$\.x`"),
        ({"init_action": {"horizon": None}}, r"scene\.init_action: .*\$\.horizon"),
        (
            {"object_poses": [OBJECT_POSE, OBJECT_POSE | {"position": {"x": 0}}]},
            r"scene\.object_poses: .* field `y`",
        ),
        ({"object_poses": [OBJECT_POSE | {"rotation": 90}]}, r"scene\.object_poses: .*\$\[0\]\.rotation"),
        ({"object_toggles": [{"isOn": "false"}]}, r"scene\.object_toggles: .*\$\[0\]\.isOn"),
    ],
)
def test_error_names_a_mistyped_scene_field(data, files, fields, error_pattern):
    edit_json(files[0], lambda content: content["scene"].update(fields))
    with pytest.raises(UserError, match=rf"trial_0/traj_data\.json, {error_pattern}"):
        read_details(data)


def test_error_names_a_malformed_location(data, files):
    edit_json(
        files[0], lambda content: content["plan"]["high_pddl"][0]["planner_action"].update(location="loc|1")
    )
    with pytest.raises(UserError, match=r"plan\.high_pddl\[0\]\.planner_action: .*\$\.location"):
        read_details(data)


def test_error_names_the_index_of_a_mistyped_action(data, files):
    edit_json(files[0], lambda content: content["plan"]["low_actions"][2]["api_action"].update(forceAction=7))
    with pytest.raises(UserError, match=r"plan\.low_actions\[2\]\.api_action: .*\$\.forceAction"):
        read_details(data)


def test_unknown_action_is_rejected(data, files):
    edit_json(
        files[0], lambda content: content["plan"]["low_actions"][0]["discrete_action"].update(action="Fly")
    )
    with pytest.raises(UserError, match="has 'Fly', expected one of MoveAhead_25"):
        read_corpus(data)


def test_missing_command_field_raises_on_access(data, files):
    details = pickle.loads(pickle.dumps(read_details(data)))
    with pytest.raises(UserError, match=r"low_actions\[0\]\.api_action: missing required field `objectId`"):
        details.plan.low_actions[0].api_action["objectId"]


def test_training_names_a_trajectory_without_scene_num(cli, data, files):
    edit_json(files[0], lambda content: content["scene"].pop("scene_num"))
    message = cli("train", "--data", data, "--config", "replica", "--pm", "time", status=1)
    assert str(files[0]) in message and "`scene_num`" in message


def test_empty_goal_target_is_rejected(data, files):
    targets = dict.fromkeys(["object_target", "parent_target", "mrecep_target", "toggle_target"], "")
    edit_json(files[0], lambda content: content.update(pddl_params=targets | {"object_sliced": False}))
    with pytest.raises(UserError, match=r"pddl_params\.object_target"):
        read_details(data)

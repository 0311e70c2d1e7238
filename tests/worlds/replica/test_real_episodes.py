"""ALFRED's validation demonstrations in the bundled rooms."""

import json
import random

import numpy as np
import pytest

from alfred_ext.data.actions import ACTIONS
from alfred_ext.data.corpus import read_corpus
from alfred_ext.worlds.alfred_env import AlfredEnv
from alfred_ext.worlds.contract import Sensors
from alfred_ext.worlds.goals import TWO_OBJECT_TASK, create_goal
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.simulation import Simulation, decode_recorded_mask


@pytest.fixture(scope="module", params=["valid_seen", "valid_unseen"])
def trajectories(request, real_data):
    return read_corpus(real_data / "json_2.1.0", splits=[request.param]).list_trajectories()


def test_expert_succeeds_only_with_its_last_subgoal(trajectories):
    world, successes, prematurely_satisfied_paths = Replica(), [], []
    for trajectory in trajectories:
        details = trajectory.read_details()
        goal, simulation, is_satisfied = (
            create_goal(trajectory, details),
            Simulation(world, details.scene),
            [],
        )
        last_subgoal_start = trajectory.planned_subgoals[-1].start
        for segment in (
            details.plan.low_actions[:last_subgoal_start],
            details.plan.low_actions[last_subgoal_start:],
        ):
            for low_action in segment:
                simulation.act(low_action.discrete_action.action, decode_recorded_mask(low_action))
            is_satisfied.append(goal.is_satisfied(simulation.metadata, simulation.object_states))
        # Slicing inside the target receptacle satisfies a two-slice goal early.
        needs_two_slices = goal.task_type == TWO_OBJECT_TASK and goal.targets.object_sliced
        prematurely_satisfied_paths += [trajectory.path] * (is_satisfied[0] and not needs_two_slices)
        successes.append(is_satisfied[1])
    assert np.mean(successes) >= 0.87
    assert prematurely_satisfied_paths == []


def test_random_policy_satisfies_no_goal(trajectories):
    world, rng = Replica(), random.Random(0)
    for trajectory in trajectories:
        details = trajectory.read_details()
        simulation, failure_count = Simulation(world, details.scene), 0
        goal = create_goal(trajectory, details)
        for _ in range(1000):
            mask, row, column = np.zeros((300, 300), bool), rng.randrange(260), rng.randrange(260)
            mask[row : row + 40, column : column + 40] = True
            failure_count += not simulation.act(rng.choice(ACTIONS), mask).success
            if failure_count == 10:
                break
        assert not goal.is_satisfied(simulation.metadata, simulation.object_states)


def test_every_recorded_object_id_exists(trajectories):
    world = Replica()
    for details in (trajectory.read_details() for trajectory in trajectories):
        Simulation(world, details.scene)
        referenced_ids = {
            low_action.api_action.get("objectId") for low_action in details.plan.low_actions
        } - {None}
        assert all(world.find_object(object_id) for object_id in referenced_ids if "Sliced" not in object_id)


def test_scene_is_independent_of_the_plan_and_goal(trajectories, tmp_path):
    first_content, other_content = (
        json.loads(trajectory.path.read_text()) for trajectory in (trajectories[0], trajectories[-1])
    )
    assert first_content["pddl_params"] != other_content["pddl_params"]
    observations = []
    for index, content in enumerate((first_content, other_content | {"scene": first_content["scene"]})):
        (directory := tmp_path / str(index) / "valid_seen/task/trial").mkdir(parents=True)
        (directory / "traj_data.json").write_text(json.dumps(content))
        env = AlfredEnv(tmp_path / str(index), world="replica", sensors=Sensors(semantic_size=50))
        frame = env.reset(options={"episode": 0})[0]["frame"]
        observations.append((frame.tobytes(), list(map(dict, env.simulation.metadata["objects"]))))
    assert observations[0] == observations[1]

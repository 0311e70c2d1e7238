"""`scripts/rollout_chains.py`, with the bundled agent on synthetic tasks."""

import runpy

import pytest

import alfred_ext
from tests.package_copy import SOURCE_ROOT


@pytest.fixture(scope="module")
def chain_script():
    return runpy.run_path(str(SOURCE_ROOT / "scripts/rollout_chains.py"))


@pytest.fixture(scope="module")
def chains(chain_script, task_data):
    return chain_script["sample_chains"](alfred_ext.read_corpus(task_data).episodes["train"], 2, 6)


def test_each_task_keeps_the_pose_of_its_item(chain_script, chains):
    for chain in chains:
        merged_poses = chain_script["merge_scenes"](chain).object_poses
        assert len(merged_poses) == 3
        for episode in chain:
            details = episode.trajectory.read_details()
            name = f"{details.pddl_params.object_target}_1"
            assert (
                next(pose for pose in details.scene.object_poses if pose["objectName"] == name)
                in merged_poses
            )


def test_the_effect_pointer_completes_single_tasks(chain_script, chains):
    policy = chain_script["EffectPointerPolicy"](alfred_ext.load_agent("alfred"))
    assert sum(map(all, chain_script["run_chains"](policy, [chain[:1] for chain in chains]))) >= 4


def test_the_agent_continues_with_the_next_task(chain_script, chains):
    policy = chain_script["TaskByTaskPolicy"](alfred_ext.load_agent("alfred"), chains)
    assert sum(map(all, chain_script["run_chains"](policy, chains))) >= 3

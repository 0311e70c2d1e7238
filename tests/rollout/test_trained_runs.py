import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import alfred_ext.agents
from alfred_ext.agents.trained_runs import find_run
from alfred_ext.rollout import RolloutSettings
from alfred_ext.rollout.settings_resolver import resolve_settings
from alfred_ext.worlds.settings import WorldSettings


def write_weights(directory, **provenance):
    Path(directory).mkdir()
    header = {"seq2seq": json.dumps({"provenance": provenance})}
    save_file({"weight": np.zeros(1)}, f"{directory}/agent.safetensors", header)
    return Path(directory)


def test_alfred_resolves_to_the_bundled_agent_unless_that_directory_exists():
    assert find_run(Path("alfred")) == Path(alfred_ext.agents.__file__).with_name("pretrained")
    assert find_run(write_weights("alfred")) == Path("alfred")


@pytest.mark.parametrize(
    ("provenance", "requested_world", "expected_world"),
    [({"world": "replica"}, None, "replica"), ({"world": "replica"}, "thor", "thor"), ({}, None, "thor")],
)
def test_world_defaults_to_the_training_world(provenance, requested_world, expected_world):
    run_directory = write_weights("run", **provenance)
    settings = RolloutSettings(run=run_directory, data=Path(), simulator=WorldSettings(world=requested_world))
    assert resolve_settings(settings).simulator.world == expected_world


@pytest.mark.parametrize("world", ["replica", "sandbox", None])
def test_sample_data_selects_the_box_geometry_for_any_agent(small_sample, world):
    simulator = resolve_settings(
        RolloutSettings(run=write_weights("run", world=world), data=small_sample)
    ).simulator
    assert (simulator.world, simulator.room_geometry) == ("replica", "box")

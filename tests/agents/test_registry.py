"""Adding an agent through the registry, and the semantic agent's ablations."""

import json
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import alfred_ext
from alfred_ext.agents import registry
from alfred_ext.agents.semantic import SemanticAgent, SemanticPolicy
from alfred_ext.agents.trained_runs import find_run
from alfred_ext.worlds.contract import Sensors
from seq2seq.checkpoint import BEST_CHECKPOINT_FILE, load_checkpoint, load_header
from seq2seq.models.semantic import SemanticModel
from seq2seq.observation_schema import BEARINGS, OBJECTS, STATUS, BearingColumn, ObjectColumn, StatusColumn
from tests.world_fixtures import copy_shortest_lamp_task

OPTIONS = {"pm": "time", "encoder_size": 8, "epochs": 2, "advised_episodes": 1, "play_share": 0}
ROLLOUT_OPTIONS = {"data": "sample", "split": "train", "limit": 1, "max_steps": 3}


@pytest.fixture
def sample(small_sample):
    copy_shortest_lamp_task(small_sample, "sample")
    return "sample"


class CallbackPolicy(SemanticPolicy):
    def __init__(self, run_directory, checkpoint, *, on_observations=None, **options):
        super().__init__(run_directory, checkpoint, **options)
        self._on_observations = on_observations

    @property
    def sensors(self):
        return Sensors(frame=True, semantic_size=super().sensors.semantic_size)

    def predict_classes_and_depth(self, observations):
        self._on_observations(observations)
        return observations


class CallbackAgent(SemanticAgent):
    policy_class = CallbackPolicy
    caveats = ("custom perception",)


def test_registered_agent_trains_and_acts_with_its_own_sensors_and_options(sample, monkeypatch):
    spec = registry.AGENTS["semantic"]._replace(entry_point="alfred_ext.agents.semantic:CallbackAgent")
    monkeypatch.setattr("alfred_ext.agents.semantic.CallbackAgent", CallbackAgent, raising=False)
    monkeypatch.setitem(registry.AGENTS, "custom", spec)
    Path("custom.toml").write_text('[model]\nvision = "custom"')
    assert (
        "custom perception" in alfred_ext.train(sample, config="custom.toml", out="run", **OPTIONS)["caveats"]
    )
    observations = []
    policy = alfred_ext.load_agent("run", on_observations=observations.extend)
    assert isinstance(policy.model, SemanticModel)
    assert alfred_ext.rollout(policy, **ROLLOUT_OPTIONS)["train"]["errors"] == 0
    assert observations[0]["frame"].shape == (300, 300, 3)
    with pytest.raises(alfred_ext.UserError, match="accepts no `on_observations`"):
        alfred_ext.load_agent("alfred", on_observations=print)


@pytest.mark.parametrize("advice", [False, True])
def test_advice_adds_the_oracle_head_and_dagger_rounds(sample, advice):
    alfred_ext.train(sample, advice=advice, out="run", **OPTIONS)
    policy = alfred_ext.load_agent("run")
    assert any("oracle_head" in name for name in policy.model.state_dict()) == advice
    assert len(list(Path("run").glob("advised/*.npy"))) == 2 * advice
    assert alfred_ext.rollout(policy, **ROLLOUT_OPTIONS)["train"]["errors"] == 0


@pytest.mark.parametrize("memory", [False, True])
def test_no_memory_removes_the_map_from_training_and_acting(sample, monkeypatch, memory):
    uses_map, decode = {}, SemanticModel.decode

    def record_inputs(self, encoded_instruction, state, observations):
        objects = observations.arrays[OBJECTS]
        is_remembered = objects[..., ObjectColumn.IS_KNOWN] > objects[..., ObjectColumn.IS_VISIBLE]
        map_inputs = is_remembered, objects[..., ObjectColumn.ROUTE_COST], observations.arrays[BEARINGS]
        uses_map[self.training] = uses_map.get(self.training, False) or any(
            values.any() for values in map_inputs
        )
        return decode(self, encoded_instruction, state, observations)

    monkeypatch.setattr(SemanticModel, "decode", record_inputs)
    alfred_ext.train(sample, memory=memory, out="run", **OPTIONS)
    assert uses_map == {True: memory, False: memory}
    uses_map.clear()
    alfred_ext.rollout("run", workers=1, **ROLLOUT_OPTIONS)
    assert uses_map == {False: memory}


def test_schema_names_every_column_of_the_bundled_agent():
    shapes = load_header(find_run(Path("alfred")) / BEST_CHECKPOINT_FILE).shapes
    expected = [len(ObjectColumn), len(StatusColumn), len(BearingColumn)]
    assert [shapes[name][-1] for name in (OBJECTS, STATUS, BEARINGS)] == expected


def test_format_3_checkpoint_with_the_attention_loss_loads_with_a_caveat():
    path = find_run(Path("alfred")) / BEST_CHECKPOINT_FILE
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["seq2seq"])
    header["format"], header["training"]["attention_weight"] = 3, 0.2
    save_file(load_file(path), BEST_CHECKPOINT_FILE, metadata={"seq2seq": json.dumps(header)})
    assert load_checkpoint(Path(BEST_CHECKPOINT_FILE)).header.removed_settings == {"attention_weight": 0.2}
    assert "trained with --attention-weight 0.2" in alfred_ext.load_agent(".").caveats

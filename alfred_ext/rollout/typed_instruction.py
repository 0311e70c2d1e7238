"""`rollout --room --instruction`: one unscored episode in a room of the replica, without a data set."""

import random
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from alfred_ext.agents.trained_runs import find_run
from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import write_json
from alfred_ext.core.run_directory import METRICS_FILE, open_run_directory, write_metrics
from alfred_ext.data.actions import STOP
from alfred_ext.data.schema import Annotation
from alfred_ext.data.trajectory import Episode, read_trajectory
from alfred_ext.rollout.caveats import list_policy_caveats
from alfred_ext.rollout.recording import RecordedRun
from alfred_ext.rollout.settings import RolloutSettings
from alfred_ext.rollout.settings_resolver import find_training_world
from alfred_ext.rollout.worker import load_policy
from alfred_ext.sample.tasks import create_scene
from alfred_ext.worlds.alfred_env import AlfredEnv
from alfred_ext.worlds.contract import BatchPolicy, Policy
from alfred_ext.worlds.episode_runner import SingleEpisodeAdapter, execute_runs
from alfred_ext.worlds.factory import select_room_geometry
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.settings import REPLICAS, get_room_geometry, list_geometry_caveats

_ANIMATION_FILE, _TRIAL_FILE = "animation.gif", "typed_trial.json"
_DEFAULT_RUN = Path("alfred")
_DATA_SET_OPTIONS = ("expert", "data", "splits", "split", "subgoals", "goal_only", "leaderboard", "limit")


class _InstructionRun(RecordedRun):
    def __init__(self, episode: Episode, caveats: list[str]) -> None:
        super().__init__(episode)
        self._caveats = caveats

    def reset(self, env: AlfredEnv) -> None:
        super().reset(env)
        self.start_animation(env, self._caveats, None)


def follow_instruction(
    settings: RolloutSettings, output_directory: Path | None, policy: BatchPolicy | Policy | None
) -> dict[str, Any]:
    """Write the scene, the animation and `metrics.json`, and return the content of the last."""
    _validate_settings(settings, policy is not None)
    if policy is None:
        settings = replace(settings, run=find_run(settings.run or _DEFAULT_RUN))
    trained_in = find_training_world(settings, policy)
    geometry = select_room_geometry(settings.simulator.room_geometry or get_room_geometry(trained_in))
    world, world_spec = Replica(geometry), REPLICAS[geometry]
    assert settings.room is not None
    room = world.geometry.get_room(settings.room)
    scene = create_scene(room, settings.room, room.items, random.Random(settings.seed))
    annotation = Annotation(settings.instruction[0], settings.instruction[1:])
    policy = policy or load_policy(settings)
    caveats = [
        *world_spec.caveats,
        *list_policy_caveats(policy),
        *list_geometry_caveats(trained_in, world_spec.name),
        "a typed instruction, not scored",
    ]
    caveats = list(dict.fromkeys(caveats))
    batch_policy = policy if isinstance(policy, BatchPolicy) else SingleEpisodeAdapter(policy)
    patterns = (METRICS_FILE, _ANIMATION_FILE)
    with open_run_directory(
        "instruction", output_directory, settings, "resume", result_patterns=patterns
    ) as directory:
        trial = {"task_id": "instruction", "scene": scene, "turk_annotations": {"anns": [annotation]}}
        write_json(directory / _TRIAL_FILE, trial)
        run = _InstructionRun(Episode(read_trajectory(directory / _TRIAL_FILE), 0), caveats)
        with AlfredEnv(
            directory, world=world, sensors=batch_policy.sensors, max_steps=settings.max_steps, scored=False
        ) as env:
            execute_runs([env], batch_policy, [run])
        assert run.animation
        run.animation.save(directory / _ANIMATION_FILE)
        trace = run.tracer.attach_trace(run.record).trace or []
        metrics = {
            "world": world_spec.name,
            "steps": len(trace),
            "has_stopped": trace[-1].action == STOP,
            "interactions": [
                f"{step.action} {step.target}" for step in trace if step.target and not step.error
            ],
            "room_objects": sorted({placement.type for placement in (*room.items, *room.furniture)}),
            "caveats": caveats,
        }
        write_metrics(directory, metrics)
    log_message(f"The animation is {directory / _ANIMATION_FILE}.")
    return metrics


def _validate_settings(settings: RolloutSettings, has_policy_object: bool) -> None:
    if settings.room is None or not settings.instruction:
        raise UserError("--room and --instruction need each other, as in --room 308 --instruction TEXT")
    if not all(text.strip() for text in settings.instruction):
        raise UserError("--instruction has an empty text")
    if len(settings.instruction) > 1 and not any(" " in text.strip() for text in settings.instruction):
        raise UserError("--instruction got single words; put quotes around the goal and around each step")
    defaults = RolloutSettings()
    for name in _DATA_SET_OPTIONS:
        if getattr(settings, name) != getattr(defaults, name):
            raise UserError(f"--{name.replace('_', '-')} is for a data set, and excludes --instruction")
    if settings.simulator.world not in (None, "replica") or settings.simulator.player:
        raise UserError("--instruction runs only in the replica; omit --world and --player")
    if has_policy_object and settings.run:
        raise UserError("pass either `run` or a policy object")

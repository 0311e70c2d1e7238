"""Validation of rollout settings, and resolution of their defaults."""

import os
from pathlib import Path

from msgspec.structs import replace

from alfred_ext.agents.trained_runs import find_run, read_default_world, read_input_paths
from alfred_ext.core.errors import UserError
from alfred_ext.core.parallel import count_cores_per_rank
from alfred_ext.data.layout import TEST_SPLITS
from alfred_ext.data.splits import select_default_splits
from alfred_ext.rollout.settings import RolloutSettings
from alfred_ext.sample import built_in_sample
from alfred_ext.worlds import get_world_spec, resolve_world
from alfred_ext.worlds.layouts import find_layouts
from alfred_ext.worlds.rewards import SUBGOAL_TYPES
from alfred_ext.worlds.settings import OFFICIAL_MAX_STEPS

_MAX_DEFAULT_WORKERS = 4


def validate_settings(settings: RolloutSettings, has_policy_object: bool = False) -> None:
    if (settings.run is not None) + settings.expert + has_policy_object != 1:
        raise UserError("pass either --run, with a trained agent's directory, or --expert")
    for name in ("detector", "perception"):
        if getattr(settings, name) and settings.run is None:
            raise UserError(f"--{name} requires --run; from Python, pass it to `load_agent`")
    if has_policy_object and (settings.workers or 1) > 1:
        raise UserError(f"workers={settings.workers}, but a policy object requires 1; use torchrun instead")
    if settings.leaderboard and settings.subgoals is not None:
        raise UserError("--leaderboard and --subgoals are separate runs; pass one of them")
    if settings.leaderboard and settings.max_steps not in (None, OFFICIAL_MAX_STEPS):
        raise UserError(f"--max-steps {settings.max_steps}: --leaderboard requires {OFFICIAL_MAX_STEPS}")
    valid_subgoals = (*SUBGOAL_TYPES, "all")
    if unknown_subgoals := set(settings.subgoals or ()) - set(valid_subgoals):
        raise UserError(f"--subgoals: {min(unknown_subgoals)!r} is none of {', '.join(valid_subgoals)}")
    if test_splits := [split for split in _get_requested_splits(settings) if split in TEST_SPLITS]:
        if settings.expert:
            raise UserError(f"{test_splits[0]} has no demonstrations for --expert to replay")
        if not settings.leaderboard:
            raise UserError(
                f"{test_splits[0]} has no goals to score; --leaderboard writes its file of actions"
            )


def _inherit_training_data(settings: RolloutSettings) -> RolloutSettings:
    """Default to the training run's data directory, and to its split file only if that data is used."""
    if settings.run is None:
        return settings
    settings = replace(settings, run=(run_directory := find_run(settings.run)))
    inputs = read_input_paths(run_directory, settings.data)
    return replace(
        settings, data=inputs.get("data", settings.data), splits=settings.splits or inputs.get("splits")
    )


def find_training_world(settings: RolloutSettings, policy: object) -> str | None:
    """Return the world that `settings.run` or else `policy` runs in by default."""
    if settings.run:
        return read_default_world(settings.run, settings.perception)
    return getattr(policy, "trained_in", None)


def resolve_settings(settings: RolloutSettings, policy: object = None) -> RolloutSettings:
    """Fill in defaults and make paths absolute, so that a run can be resumed from any working directory."""
    settings = _inherit_training_data(settings)
    training_world = find_training_world(settings, policy)
    data_directory = (
        Path(settings.data or os.environ.get("ALFRED_DATA") or built_in_sample()).expanduser().resolve()
    )
    simulator = resolve_world(settings.simulator, data_directory, training_world)
    subgoals = settings.subgoals
    if subgoals is not None:
        subgoals = tuple(
            name for name in SUBGOAL_TYPES if name in subgoals or "all" in subgoals or not subgoals
        )
    is_parallel = policy is None and simulator.world != "thor"
    default_worker_count = min(count_cores_per_rank(), _MAX_DEFAULT_WORKERS) if is_parallel else 1
    return replace(
        settings,
        run=settings.run and settings.run.resolve(),
        detector=settings.detector and settings.detector.resolve(),
        perception=settings.perception and find_run(settings.perception).resolve(),
        data=data_directory,
        splits=settings.splits and settings.splits.resolve(),
        split=_get_requested_splits(settings) or select_default_splits(data_directory, settings.splits),
        subgoals=subgoals,
        max_steps=settings.max_steps or get_world_spec(simulator, data_directory).max_steps,
        layouts=find_layouts(data_directory, settings.layouts, required=subgoals is not None),
        workers=settings.workers or default_worker_count,
        simulator=simulator,
    )


def _get_requested_splits(settings: RolloutSettings) -> tuple[str, ...]:
    return tuple(dict.fromkeys(settings.split)) or (TEST_SPLITS if settings.leaderboard else ())

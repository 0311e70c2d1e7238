"""Caveats that accompany a rollout's scores and animations."""

from collections.abc import Sequence

from alfred_ext.agents.registry import GOAL_ONLY_CAVEAT
from alfred_ext.core.errors import UserError
from alfred_ext.data.corpus import read_corpus
from alfred_ext.rollout.settings import RolloutSettings
from alfred_ext.worlds import get_world_spec
from alfred_ext.worlds.alfred_env import TRUE_SENSORS_CAVEAT, TRUE_TARGETS_CAVEAT, Record
from alfred_ext.worlds.contract import BatchPolicy, Policy
from alfred_ext.worlds.settings import MOCK_PLAYER, OFFICIAL_MAX_STEPS

MOCK_PLAYER_CAVEAT = "stand-in player, not Unity"
DRY_RUN_CAVEAT = "rehearsal, not a submission: these actions were not taken in AI2-THOR"


def is_leaderboard_dry_run(settings: RolloutSettings) -> bool:
    """Return whether the resolved `settings` request a leaderboard file from a simulator other than Unity."""
    simulator = settings.simulator
    return settings.leaderboard and (simulator.world == "replica" or simulator.player == MOCK_PLAYER)


def list_policy_caveats(policy: BatchPolicy | Policy) -> list[str]:
    is_privileged = isinstance(policy, BatchPolicy) and bool(policy.sensors.semantic_size)
    return [TRUE_SENSORS_CAVEAT] * is_privileged + list(getattr(policy, "caveats", []))


def list_run_caveats(
    settings: RolloutSettings, policy_caveats: Sequence[str], records: Sequence[Record]
) -> list[str]:
    assert settings.data
    errors = [record.error for record in records if record.error]
    caveats = [*get_world_spec(settings.simulator, settings.data).caveats, *policy_caveats]
    if is_leaderboard_dry_run(settings):
        caveats.append(DRY_RUN_CAVEAT)
    if any(record.class_targets for record in records) and TRUE_SENSORS_CAVEAT not in caveats:
        caveats.append(TRUE_TARGETS_CAVEAT)
    if settings.splits and records:
        caveats += read_corpus(settings.data, settings.splits, settings.split).split_caveats
    if settings.goal_only:
        caveats.append(GOAL_ONLY_CAVEAT)
    if settings.expert:
        caveats.append("the expert's demonstrations, not an agent")
    if records and settings.limit:
        caveats.append(f"at most {settings.limit:,} episodes of each split")
    if settings.max_steps != OFFICIAL_MAX_STEPS:
        caveats.append(f"{settings.max_steps:,} steps allowed, not the official {OFFICIAL_MAX_STEPS}")
    if errors:
        caveats.append(
            f"{len(errors):,} of {len(records):,} ended in an error and count as failed; first: {errors[0]}"
        )
    return list(dict.fromkeys(caveats))


def check_leaderboard_rules(settings: RolloutSettings, caveats: Sequence[str]) -> None:
    """Raise if `settings` request a leaderboard file and `caveats` show a use of privileged inputs."""
    for caveat in (TRUE_SENSORS_CAVEAT, TRUE_TARGETS_CAVEAT):
        if settings.leaderboard and caveat in caveats:
            raise UserError(f"the leaderboard allows only colour frames and masks; this policy has {caveat}")

"""Closed-loop evaluation: a policy acts in a world, and is scored by ALFRED's rules."""

import sys
from os import PathLike
from types import ModuleType
from typing import TYPE_CHECKING, Any

from alfred_ext.core.file_io import to_optional_path
from alfred_ext.rollout.settings import RolloutSettings, parse_settings

if TYPE_CHECKING:
    from alfred_ext.worlds.contract import BatchPolicy, Policy

__all__ = ["RolloutSettings", "rollout", "run_rollouts"]


def rollout(
    run: "str | PathLike[str] | BatchPolicy | Policy | None" = None,
    *,
    out: str | PathLike[str] | None = None,
    policy: "BatchPolicy | Policy | None" = None,
    **options: Any,
) -> dict[str, Any]:
    """Run `alfred-ext rollout`, and return the content of its `metrics.json`.

    `run` is a trained agent's directory, the name of a bundled agent, or a policy object. `options` are
    the command's flags, such as `data`, `split`, `world`, `limit` and `expert`.
    """
    if not isinstance(run, str | PathLike | None):
        run, policy = None, run
    return run_rollouts(parse_settings(run=run, **options), out, policy)


def run_rollouts(
    settings: RolloutSettings, out: str | PathLike[str] | None, policy: "BatchPolicy | Policy | None" = None
) -> dict[str, Any]:
    """Run or resume the rollouts in the directory `out`, and return the content of its `metrics.json`.

    `policy` replaces `settings.run` or `settings.expert`, and runs in this process.
    """
    # The imports are deferred, so that `--help` is fast.
    if settings.instruction or settings.room is not None:
        from alfred_ext.rollout.typed_instruction import follow_instruction

        return follow_instruction(settings, to_optional_path(out), policy)
    from alfred_ext.rollout.coordinator import execute_run

    return execute_run(settings, out, policy)


class _CallablePackage(ModuleType):
    """Makes the package `alfred_ext.rollout` callable as its `rollout` function."""

    __call__ = staticmethod(rollout)


sys.modules[__name__].__class__ = _CallablePackage

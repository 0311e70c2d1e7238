"""Rollout settings. This module has few imports, so that `--help` is fast."""

import os
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, field, to_builtins

from alfred_ext.core.config import convert_settings
from alfred_ext.core.errors import UserError
from alfred_ext.worlds.settings import WorldSettings

PositiveInt = Annotated[int, Meta(ge=1)]


class RolloutSettings(Struct, kw_only=True, forbid_unknown_fields=True):
    """The policy to evaluate, the episodes and the simulator."""

    run: Path | None = None
    """A trained agent's directory, or a bundled agent: `alfred-rgb`, or `alfred` (true classes and depth)."""
    expert: bool = False
    """Replay the demonstrations' actions and masks instead of running an agent, to test the installation."""
    data: Path | None = None
    """Directory with valid_seen/ and other splits. Default: the run's, else $ALFRED_DATA, else the sample."""
    splits: Path | None = None
    """ALFRED's split file. Default: the run's; without one, every annotation on disk is used."""
    split: tuple[str, ...] = ()
    """Splits to evaluate. Default: both validation splits, or both test splits with --leaderboard."""
    subgoals: tuple[str, ...] | None = None
    """Score single subgoals after replaying the expert prefix. Takes types, such as PickupObject, or all."""
    goal_only: bool = False
    """Give the policy the goal sentence without the steps, as in ALFRED's second standard setting."""
    leaderboard: bool = False
    """Write the leaderboard's action file instead of scores. Without Unity, it cannot be submitted."""
    limit: PositiveInt | None = None
    """Maximum number of episodes per split, stratified by task type and trajectory."""
    max_steps: PositiveInt | None = None
    """Maximum actions per episode. Default: the official 1000, or 200 on a sample."""
    animate: Annotated[int, Meta(ge=0)] = 0
    """Save this many rollouts of each split as animated GIFs."""
    failure_views: Annotated[int, Meta(ge=0)] = 10
    """Keep the agent's view at each step, for the report, in this many failed rollouts of each split."""
    room: int | None = None
    """With --instruction, the number of one of ALFRED's rooms: 1-30, 201-230, 301-330 or 401-430."""
    instruction: tuple[str, ...] = ()
    """Follow this goal, and any further texts as its steps, in --room. It needs no data, and has no score."""
    seed: Annotated[int, Meta(ge=0)] = 0
    """With --instruction, seeds the start pose."""
    layouts: Path | None = None
    """Directory of FloorPlan*-layout.npy, for subgoals and rewards. Default: layouts/ in or beside --data."""
    workers: Annotated[int, Meta(ge=1, le=256)] | None = None
    """Number of worker processes. Default: up to 4 in the replica, and otherwise 1."""
    batch_size: Annotated[int, Meta(ge=1, le=512)] = 64
    """Concurrent episodes per worker in the replica. AI2-THOR runs one at a time."""
    device: str = "auto"
    """The agent's device: auto, cpu, cuda or cuda:N."""
    resnet: str | None = None
    """ResNet-18 weights: a Hugging Face model or a safetensors file. Default: those the agent trained on."""
    detector: Path | None = None
    """MOCA's or E.T.'s Mask R-CNN. It predicts the classes for --vision rgb, or masks for --class-targets."""
    perception: Path | None = None
    """For --vision rgb, a run of `alfred-ext perception`. Default: the network that --run contains."""
    simulator: WorldSettings = field(default_factory=WorldSettings)


def parse_settings(**options: Any) -> RolloutSettings:
    """Build settings from the command's flags as keywords. A path or a list of one item may be a string."""
    if simulator := {name: options.pop(name) for name in WorldSettings.__struct_fields__ if name in options}:
        options["simulator"] = simulator
    for name in ("split", "subgoals", "instruction"):
        if isinstance(options.get(name), str):
            options[name] = [options[name]]
    try:
        return convert_settings(RolloutSettings, to_builtins(options, enc_hook=os.fspath), "invalid option")
    except TypeError as error:
        raise UserError(f"invalid option: {error}") from error

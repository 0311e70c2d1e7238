"""ALFRED episodes in any world, with `Observation` and `Decision` types. See also `gymnasium_env`."""

from collections import deque
from contextlib import ExitStack
from copy import deepcopy
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

import gymnasium
from msgspec import Struct

from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import INTERACTIONS, STOP
from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.layout import TEST_SPLITS
from alfred_ext.data.schema import LowAction, TrajectoryDetails
from alfred_ext.data.trajectory import Episode
from alfred_ext.worlds.contract import ApiAction, Decision, EpisodeError, Observation, Sensors, World
from alfred_ext.worlds.factory import get_world_spec, open_world, resolve_world
from alfred_ext.worlds.goals import Goal, create_goal
from alfred_ext.worlds.layouts import Layout, find_layouts, get_layout_path
from alfred_ext.worlds.rewards import RewardTracker
from alfred_ext.worlds.sensors import create_observation
from alfred_ext.worlds.settings import (
    OFFICIAL_MAX_STEPS,
    WORLDS,
    RoomGeometryName,
    WorldSettings,
    parse_world_settings,
)
from alfred_ext.worlds.simulation import Simulation, decode_recorded_mask

MAX_FAILURES = 10
TRUE_SENSORS_CAVEAT = "true classes and depth"
TRUE_TARGETS_CAVEAT = "targets chosen by their true classes, not by masks"
NO_LAYOUTS_CAVEAT = "no floor layouts, so the reward has no subgoal terms"

Info = dict[str, Any]

_ENVS_BY_WORLD_ID: "WeakValueDictionary[int, AlfredEnv]" = WeakValueDictionary()
"""The open environments that were constructed with a world object."""


class Record(Struct):
    """The outcome of an episode."""

    success: bool = False
    steps: int = 0
    """Failed actions count, except the last allowed one. A stop counts in a subgoal and not in a task."""
    failed_actions: int = 0
    conditions_met: int = 0
    num_conditions: int = 0
    reward: float | None = None
    """None without floor layouts."""
    actions: list[ApiAction] = []
    """In the leaderboard's format."""
    class_targets: int = 0
    """The number of interactions that had a `target_class` instead of a mask."""
    error: str | None = None
    traceback: str | None = None


class AlfredEnv:
    """`reset` takes the options `episode`, an `Episode` or an index into `episodes` (0), and `subgoal`.

    With a subgoal index, the expert first acts up to that subgoal: while `info["watching"]` is true, `step`
    ignores its argument and executes the expert's action. No return value exposes the plan or the goal's
    parameters. A deep copy or an unpickled environment has its own world and continues independently.
    """

    def __init__(
        self,
        data: str | PathLike[str],
        split: str = "valid_seen",
        world: str | WorldSettings | World | None = None,
        *,
        room_geometry: RoomGeometryName | None = None,
        splits: str | PathLike[str] | None = None,
        sensors: Sensors = Sensors(),  # noqa: B008  (frozen)
        max_steps: int | None = None,
        layouts: str | PathLike[str] | None = None,
        scored: bool | None = None,
    ) -> None:
        """`scored` defaults to whether the split has goals. `room_geometry` implies the replica."""
        self._data, self._split = Path(data).expanduser().resolve(), split
        self._split_file = Path(splits).expanduser().resolve() if splits else None
        self._layout_directory = find_layouts(self._data, Path(layouts) if layouts else None, required=False)
        self.scored = split not in TEST_SPLITS if scored is None else scored
        self._resources = ExitStack()
        self._caveats = [TRUE_SENSORS_CAVEAT] if sensors.semantic_size else []
        self._has_physics, default_steps = True, OFFICIAL_MAX_STEPS
        if isinstance(world, str | None):
            world = parse_world_settings(world, room_geometry)
        elif room_geometry:
            raise UserError(
                f"room_geometry={room_geometry!r} requires `world` to be a name. "
                f"A {type(world).__name__} object selects its own geometry"
            )
        if isinstance(world, WorldSettings):
            settings = resolve_world(world, self._data)
            spec = get_world_spec(settings, self._data)
            self._caveats[:0], default_steps = spec.caveats, spec.max_steps
            self._has_physics = not WORLDS[str(settings.world)].is_in_process
            world = self._resources.enter_context(open_world(settings))
        else:
            world = self._acquire_world(world)
            if geometry := getattr(world, "geometry", None):  # Importing `Replica` would load numba.
                settings = WorldSettings(world="replica", room_geometry=geometry.name)
                self._caveats[:0] = get_world_spec(settings, self._data).caveats
        self.world, self.sensors = world, sensors
        self.max_steps = max_steps or default_steps
        self._is_running = False
        self._prefix: deque[LowAction] = deque()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_resources"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _resources=ExitStack())
        self._register_world_cleanup(self.world)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if "episodes" in vars(self):  # Episodes are immutable, and a split has up to 21,000 of them.
            memo[id(self.episodes)] = list(self.episodes)
        copied = memo[id(self)] = object.__new__(type(self))
        copied.__setstate__(deepcopy(self.__getstate__(), memo))
        return copied

    @cached_property
    def episodes(self) -> list[Episode]:
        return read_corpus(self._data, self._split_file, [self._split]).require_episodes(self._split)

    @property
    def watching(self) -> bool:
        """Whether `step` still executes the expert's actions that precede the subgoal."""
        return bool(self._prefix)

    def reset(self, *, options: Info | None = None) -> tuple[Observation, Info]:
        self._is_running, options = False, options or {}
        if unknown_options := options.keys() - {"episode", "subgoal"}:
            raise UserError(f"options has the key {min(unknown_options)!r}, expected episode or subgoal")
        episode = self._get_episode(options.get("episode", 0))
        details = episode.trajectory.read_details()
        self._subgoal: int | None = options.get("subgoal")
        goal = create_goal(episode.trajectory, details) if self.scored else None
        self.simulation = Simulation(self.world, details.scene)
        self._goal = goal.exclude_initial_state(self.simulation.metadata) if goal else None
        self._tracker = self._create_tracker(details, self._goal)
        self._prefix = self._read_expert_prefix(episode, details)
        self.record = Record(
            num_conditions=self._goal.num_conditions if self._goal else 0,
            reward=0.0 if self._tracker and self._layout_directory else None,
        )
        self._is_running = True
        caveats = self._caveats + [NO_LAYOUTS_CAVEAT] * (self.scored and not self._layout_directory)
        info = {"episode_id": episode.id, "instruction": episode.annotation, "caveats": caveats}
        return self._observe(None), info | {"watching": self.watching}

    def step(self, decision: Decision) -> tuple[Observation, float, bool, bool, Info]:
        if not self._is_running:
            raise gymnasium.error.ResetNeeded("the episode has ended; call reset")
        if self._prefix:
            name = self._step_expert(self._prefix.popleft())
            return (self._observe(name), 0.0, False, False, self._create_info(""))
        record, name, reward, error = self.record, decision.action, 0.0, ""
        if name == STOP:
            terminated, is_counted = True, self._subgoal is not None
        else:
            outcome = self.simulation.act(name, decision.mask, decision.target_class)
            error = "" if outcome.success else outcome.error or "the action failed"
            record.failed_actions += not outcome.success
            record.class_targets += decision.target_class is not None and name in INTERACTIONS
            terminated = record.failed_actions == MAX_FAILURES
            if (is_counted := not terminated) and outcome.api_action:
                record.actions.append(outcome.api_action)
        if is_counted:
            record.steps += 1
            if self._tracker:
                reward = self._update_tracker(name)
                record.reward = None if record.reward is None else record.reward + reward
                record.success = self._tracker.last_passed_index == self._subgoal
        terminated = terminated or record.success
        truncated = not terminated and record.steps >= self.max_steps
        info = self._create_info(error) | (self._finish_episode() if terminated or truncated else {})
        return (self._observe(name), reward, terminated, truncated, info)

    def close(self) -> None:
        self._resources.close()

    def _acquire_world(self, world: World) -> World:
        """Return `world`, or a copy if another environment uses it, as in a synchronous vector."""
        if id(world) not in _ENVS_BY_WORLD_ID:
            _ENVS_BY_WORLD_ID[id(world)] = self
            self._resources.callback(_ENVS_BY_WORLD_ID.pop, id(world))
            return world
        try:
            copied = deepcopy(world)
        except TypeError as error:
            raise UserError(
                f"another open environment uses this {type(world).__name__}, and it cannot be copied "
                f"({error}). Pass each environment its own `world`"
            ) from error
        self._register_world_cleanup(copied)
        return copied

    def _register_world_cleanup(self, world: World) -> None:
        """Close `world`, a copy, with this environment. The caller closes a world that it passed."""
        if hasattr(world, "close"):
            self._resources.callback(world.close)

    def _get_episode(self, episode: Episode | int) -> Episode:
        if isinstance(episode, Episode):
            return episode
        if episode not in range(len(self.episodes)):
            raise UserError(
                f"episode is {episode!r}, expected 0 to {len(self.episodes) - 1} in {self._split}"
            )
        return self.episodes[episode]

    def _create_tracker(self, details: TrajectoryDetails, goal: Goal | None) -> RewardTracker | None:
        if not (goal and details.plan and details.plan.high_pddl):
            return None
        layout = (
            Layout(get_layout_path(self._layout_directory, details.scene.scene_num))
            if self._layout_directory
            else None
        )
        return RewardTracker(details.plan, goal, layout, self.simulation.metadata)

    def _read_expert_prefix(self, episode: Episode, details: TrajectoryDetails) -> deque[LowAction]:
        if self._subgoal is None:
            return deque()
        subgoals = episode.trajectory.planned_subgoals
        if self._subgoal not in range(len(subgoals)):
            raise UserError(
                f"{episode.trajectory.path}: subgoal is {self._subgoal!r}, expected 0 to {len(subgoals) - 1}"
            )
        if not (self._tracker and self._layout_directory and details.plan):
            raise UserError(f"{self._data}: the subgoal option requires goals, a plan and floor layouts")
        return deque(details.plan.low_actions[: subgoals[self._subgoal].start])

    def _step_expert(self, low_action: LowAction) -> str:
        name = low_action.discrete_action.action
        if not (outcome := self.simulation.act(name, decode_recorded_mask(low_action))).success:
            self._is_running = False
            raise EpisodeError(f"the expert's {name} failed before the subgoal: {outcome.error}")
        self._update_tracker(name)
        if not self._prefix:
            assert self._tracker and self._subgoal is not None
            self._tracker.start_subgoal(self._subgoal, self.simulation.metadata)
        return name

    def _update_tracker(self, action: str) -> float:
        assert self._tracker
        objects_changed = self._has_physics or action in INTERACTIONS
        return self._tracker.update(self.simulation.metadata, self.simulation.object_states, objects_changed)

    def _observe(self, previous_action: str | None) -> Observation:
        return create_observation(self.simulation.event, self.sensors, previous_action)

    def _create_info(self, error: str) -> Info:
        return {"watching": self.watching, "error": error}

    def _finish_episode(self) -> Info:
        self._is_running, record = False, self.record
        caveats = self._caveats + [TRUE_TARGETS_CAVEAT] * bool(record.class_targets)
        if self._goal is None:
            return {"caveats": caveats}
        record.conditions_met = self._goal.count_met_conditions(
            self.simulation.metadata, self.simulation.object_states
        )
        if self._subgoal is None:
            record.success = record.steps > 0 and record.conditions_met == record.num_conditions
        scores = {key: getattr(record, key) for key in ("success", "conditions_met", "num_conditions")}
        return scores | {"caveats": caveats}

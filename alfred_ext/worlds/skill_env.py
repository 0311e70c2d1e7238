"""A Gymnasium environment for planners, whose actions are skills as text, such as "find a mug"."""

import string
from collections.abc import Iterator
from numbers import Integral
from os import PathLike
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from alfred_ext.core.errors import UserError
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.data.trajectory import Episode
from alfred_ext.worlds.alfred_env import NO_LAYOUTS_CAVEAT, AlfredEnv, Info
from alfred_ext.worlds.contract import Sensors
from alfred_ext.worlds.sensors import get_color_image
from alfred_ext.worlds.skill_executor import API_ACTIONS, SkillExecutor
from alfred_ext.worlds.skills import DONE, FIND, MAX_SKILL_LENGTH, PUT_DOWN, SLICE, SkillError, parse_skill
from alfred_ext.worlds.spaces import EncodedObservation

SKILLS_CAVEAT = "skills that teleport and select objects by name, not ALFRED's actions"
_VERBS_BY_API_ACTION = {action: verb for verb, action in API_ACTIONS.items()}


class SkillEnv(gymnasium.Env[EncodedObservation, str]):
    """`reset` takes the option `episode`, an `Episode` or an index into `episodes`, or else samples one.

    An observation has `skill_succeeded` and, unless `frame_size` is None, `frame`. Text is in `info`:
    `instruction`, `feedback`, `skills` and `admissible_skills`. The reward is 1 on success and otherwise 0.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012  (as Gymnasium declares it)

    def __init__(
        self,
        data: str | PathLike[str],
        *,
        frame_size: int | None = 500,
        max_steps: int = 30,
        max_failures: int = 10,
        render_mode: str | None = None,
        **env_options: Any,
    ) -> None:
        """The defaults are EB-ALFRED's. Pass `data` and `env_options` to `AlfredEnv`."""
        limits = {"max_steps": max_steps, "max_failures": max_failures}
        for name, value in (limits if frame_size is None else limits | {"frame_size": frame_size}).items():
            if not isinstance(value, Integral) or value < 1:
                raise UserError(f"{name} is {value!r}, expected a positive integer")
        self.frame_size, self.max_steps, self.max_failures = frame_size, max_steps, max_failures
        self.render_mode = render_mode
        self.action_space = spaces.Text(MAX_SKILL_LENGTH, charset=f"{string.ascii_letters}{string.digits} _")
        subspaces: dict[str, spaces.Space[Any]] = {"skill_succeeded": spaces.Discrete(2)}
        if frame_size:
            subspaces["frame"] = spaces.Box(0, 255, (frame_size, frame_size, 3), np.uint8)
        self.observation_space = spaces.Dict(subspaces)
        self.alfred_env = AlfredEnv(data, sensors=Sensors(frame=False), scored=True, **env_options)
        self._is_running = False

    @property
    def episodes(self) -> list[Episode]:
        return self.alfred_env.episodes

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[EncodedObservation, Info]:
        super().reset(seed=seed)
        self._is_running, options = False, options or {}
        if unknown_options := options.keys() - {"episode"}:
            raise UserError(f"options has the key {min(unknown_options)!r}, expected episode")
        if (episode := options.get("episode")) is None:
            episode = int(self.np_random.integers(len(self.episodes)))
        _, info = self.alfred_env.reset(options={"episode": episode})
        self._episode = episode if isinstance(episode, Episode) else self.episodes[episode]
        self._caveats = (*(item for item in info["caveats"] if item != NO_LAYOUTS_CAVEAT), SKILLS_CAVEAT)
        self._executor = SkillExecutor(self.alfred_env.simulation)
        self._skills = tuple(self._executor.names.list_skills())
        self._step_count, self._failure_count, self._is_running = 0, 0, True
        return self._observe(True), self._create_info("")

    def step(self, action: str | int) -> tuple[EncodedObservation, float, bool, bool, Info]:
        """`action` is a skill's text or an index into `info["skills"]`. Invalid text is a failed skill."""
        if not self._is_running:
            raise gymnasium.error.ResetNeeded("the episode has ended; call reset")
        if isinstance(action, Integral) and action in range(len(self._skills)):
            action = self._skills[int(action)]
        if not isinstance(action, str):
            raise UserError(
                f"action is {action!r}, expected text or an index from 0 to {len(self._skills) - 1}"
            )
        is_done, succeeded = False, True
        try:
            skill = parse_skill(action)
            is_done = skill.verb == DONE
            feedback = "Done." if is_done else self._executor.execute(skill)
            if skill.verb == SLICE:
                self._skills = tuple(self._executor.names.list_skills())
        except SkillError as error:
            feedback, succeeded = str(error), False
        self._step_count += 1
        self._failure_count += not succeeded
        info = self._create_info(feedback)
        terminated = info["success"] or is_done or self._failure_count >= self.max_failures
        truncated = not terminated and self._step_count >= self.max_steps
        self._is_running = not (terminated or truncated)
        return self._observe(succeeded), float(info["success"]), terminated, truncated, info

    def iterate_expert_skills(self) -> Iterator[str]:
        """Yield the demonstration's interactions as skills, with a `find` wherever the target changes.

        Execute each skill before requesting the next, because slices have no name until they exist.
        """
        plan, names, found_id = self._episode.trajectory.read_details().plan, self._executor.names, None
        for low_action in plan.low_actions if plan else ():
            action = low_action.api_action
            if verb := _VERBS_BY_API_ACTION.get(action["action"]):
                target_id = action["receptacleObjectId" if verb == PUT_DOWN else "objectId"]
                if target_id != found_id or (verb == PUT_DOWN and not self._executor.receptacle_id):
                    found_id = target_id
                    yield str(names.create_skill(FIND, target_id))
                yield str(names.create_skill(verb, target_id))

    def render(self) -> NDArray[np.uint8] | None:
        return self._render_frame(self.frame_size or FRAME_SIZE) if self.render_mode else None

    def close(self) -> None:
        self.alfred_env.close()

    def _render_frame(self, size: int) -> NDArray[np.uint8]:
        return get_color_image(self.alfred_env.simulation.event, size).copy()

    def _observe(self, succeeded: bool) -> EncodedObservation:
        observation: EncodedObservation = {"skill_succeeded": np.int64(succeeded)}
        if self.frame_size:
            observation["frame"] = self._render_frame(self.frame_size)
        return observation

    def _create_info(self, feedback: str) -> Info:
        met_count, condition_count = (
            self.alfred_env.count_met_conditions(),
            self.alfred_env.record.num_conditions,
        )
        return {
            "episode_id": self._episode.id,
            "instruction": self._episode.annotation.goal,
            "feedback": feedback,
            "skills": self._skills,
            "admissible_skills": tuple(self._executor.list_admissible_skills()),
            "success": met_count == condition_count,
            "conditions_met": met_count,
            "num_conditions": condition_count,
            "caveats": self._caveats,
        }

"""`AlfredEnv` as a Gymnasium environment, whose observations and actions are in standard spaces."""

from dataclasses import replace
from os import PathLike
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from numpy.typing import NDArray

from alfred_ext.data.actions import STOP
from alfred_ext.data.trajectory import Episode
from alfred_ext.worlds import spaces
from alfred_ext.worlds.alfred_env import AlfredEnv, Info
from alfred_ext.worlds.contract import Decision
from alfred_ext.worlds.spaces import EncodedObservation


class GymnasiumEnv(gymnasium.Env[EncodedObservation, Any]):
    """`reset` takes the options of `AlfredEnv.reset`, and samples an episode if `episode` is omitted."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 3}  # noqa: RUF012  (as Gymnasium declares it)
    _spec: EnvSpec | None = None

    def __init__(
        self,
        data: str | PathLike[str],
        *,
        action_format: str = "point",
        instruction_size: int = spaces.DEFAULT_INSTRUCTION_SIZE,
        render_mode: str | None = None,
        **env_options: Any,
    ) -> None:
        """Pass `data` and `env_options` to `AlfredEnv`."""
        self.action_space = spaces.build_action_space(action_format)
        self.alfred_env = AlfredEnv(data, **env_options)
        self.observation_space = spaces.build_observation_space(self.alfred_env.sensors, instruction_size)
        self.render_mode, self._instruction_size = render_mode, instruction_size
        self._encoded_instruction: dict[str, NDArray[np.float32]] = {}

    @property
    def spec(self) -> EnvSpec | None:
        """The spec with `max_episode_steps`, which `TimeAwareObservation` requires."""
        return self._spec

    @spec.setter
    def spec(self, spec: EnvSpec | None) -> None:
        self._spec = spec and replace(spec, max_episode_steps=self.alfred_env.max_steps)

    @property
    def episodes(self) -> list[Episode]:
        return self.alfred_env.episodes

    def reset(
        self, *, seed: int | None = None, options: Info | None = None
    ) -> tuple[EncodedObservation, Info]:
        super().reset(seed=seed)
        options = dict(options or {})
        if options.get("episode") is None:
            options["episode"] = int(self.np_random.integers(len(self.episodes)))
        observation, info = self.alfred_env.reset(options=options)
        self._encoded_instruction = spaces.encode_instruction(info["instruction"], self._instruction_size)
        return spaces.encode_observation(observation, self._encoded_instruction), info

    def step(self, action: Any) -> tuple[EncodedObservation, float, bool, bool, Info]:
        is_ignored = self.alfred_env.watching  # The expert acts, so `action` may be any value.
        decision = Decision(STOP) if is_ignored else spaces.decode_action(action, self.action_space)
        observation, reward, terminated, truncated, info = self.alfred_env.step(decision)
        encoded_observation = spaces.encode_observation(observation, self._encoded_instruction)
        return encoded_observation, reward, terminated, truncated, info

    def render(self) -> NDArray[np.uint8] | None:
        return self.alfred_env.simulation.frame if self.render_mode else None

    def close(self) -> None:
        self.alfred_env.close()

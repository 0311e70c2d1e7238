"""An episode run that records a trace and, on request, an animation and the policy's views."""

from collections.abc import Sequence
from pathlib import Path

from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.data.trajectory import Episode
from alfred_ext.rollout.animation import Animation
from alfred_ext.rollout.floor_plan import create_floor_plan
from alfred_ext.rollout.trace import Tracer
from alfred_ext.rollout.views import encode_view
from alfred_ext.worlds.alfred_env import AlfredEnv
from alfred_ext.worlds.contract import Decision
from alfred_ext.worlds.episode_runner import EpisodeRun


class RecordedRun(EpisodeRun):
    def __init__(self, episode: Episode, subgoal: int | None = None) -> None:
        super().__init__(episode, subgoal)
        self.tracer = Tracer()
        self.animation: Animation | None = None
        self.views: list[bytes | None] | None = None
        """The result of `encode_view` for each step of the trace. A subclass sets a list to record them."""

    def reset(self, env: AlfredEnv) -> None:
        self.tracer = Tracer()
        super().reset(env)

    def start_animation(self, env: AlfredEnv, caveats: Sequence[str], layouts: Path | None) -> None:
        floor_plan = create_floor_plan(env.world, env.simulation.scene.scene_num, layouts, FRAME_SIZE)
        self.animation = Animation(self.episode.annotation.goal, caveats, floor_plan)

    def step(self, env: AlfredEnv, decision: Decision) -> bool:
        animation, is_expert_prefix, api_call_count = self.animation, env.watching, len(env.record.actions)
        observation = self.observation
        if animation and is_expert_prefix:
            animation.extend_path(env.simulation.event)
        elif animation:
            animation.add_step(env.simulation.event, decision)
        has_ended = super().step(env, decision)
        if not is_expert_prefix:
            api_action = env.record.actions[-1] if len(env.record.actions) > api_call_count else None
            self.tracer.add_step(decision, api_action, self.info["error"], env.simulation.metadata)
            if self.views is not None:
                self.views.append(encode_view(observation, decision))
        if animation and has_ended:
            animation.add_outcome(env.simulation.event, self.info.get("success"))
        return has_ended

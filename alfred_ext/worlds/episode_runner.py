"""The episode loop of rollouts and validation: one batched policy steps several environments."""

from collections.abc import Callable, Iterator, Sequence

from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import STOP
from alfred_ext.data.schema import Annotation, Plan
from alfred_ext.data.trajectory import Episode
from alfred_ext.worlds.alfred_env import AlfredEnv, Info, Record
from alfred_ext.worlds.contract import (
    MAX_ATTEMPTS,
    BatchPolicy,
    Decision,
    EpisodeInfo,
    Observation,
    Policy,
    Sensors,
    WorldError,
)
from alfred_ext.worlds.simulation import decode_recorded_mask


class EpisodeRun:
    """One episode's interaction with its environment. Subclasses extend the methods to record it."""

    observation: Observation
    info: Info
    """The `info` that the latest `env.step` returned."""
    record: Record
    """Set by `finish`."""

    def __init__(self, episode: Episode, subgoal: int | None = None) -> None:
        self.episode, self.subgoal, self.attempt_count = episode, subgoal, 0
        self.instruction = episode.annotation
        """The annotation that is passed to `policy.start`."""

    def reset(self, env: AlfredEnv) -> None:
        """Start the episode. The runner calls this again if the simulator crashes."""
        self.observation, _ = env.reset(options={"episode": self.episode, "subgoal": self.subgoal})

    def step(self, env: AlfredEnv, decision: Decision) -> bool:
        """Apply `decision`, and return whether the episode has ended."""
        self.observation, _, terminated, truncated, self.info = env.step(decision)
        return terminated or truncated

    def record_error(self, env: AlfredEnv, error: Exception) -> Record:
        """Return the record of an episode that raised `error`, or raise to abort all episodes."""
        raise error

    def finish(self, record: Record) -> None:
        self.record = record


class EpisodeRunner:
    """Assigns episodes to idle environments. An environment's index is its slot in the policy."""

    def __init__(
        self, envs: Sequence[AlfredEnv], policy: BatchPolicy, acquire_run: Callable[[bool], EpisodeRun | None]
    ) -> None:
        """`acquire_run(wait)` returns the next episode or None, and may block only if `wait` is true."""
        self._envs, self._policy, self._acquire_run = envs, policy, acquire_run
        self._run_by_slot: dict[int, EpisodeRun] = {}

    def run_episodes(self) -> None:
        while slots := self._fill_slots():
            try:
                decisions = self._policy.act(slots, [self._run_by_slot[slot].observation for slot in slots])
            except Exception as error:
                if len(self._envs) > 1:
                    raise  # A batched exception cannot be attributed to one episode, so propagate it.
                self._handle_error(slots[0], error)
                continue
            if len(decisions) != len(slots):
                raise UserError(f"the policy returned {len(decisions)} decisions, expected {len(slots)}")
            for slot, decision in zip(slots, decisions, strict=True):
                if not isinstance(decision, Decision):
                    raise UserError(f"the policy returned a {type(decision).__name__}, expected a Decision")
                try:
                    has_ended = self._run_by_slot[slot].step(self._envs[slot], decision)
                except Exception as error:
                    self._handle_error(slot, error)
                    continue
                if has_ended:
                    self._run_by_slot.pop(slot).finish(self._envs[slot].record)

    def _fill_slots(self) -> list[int]:
        """Return the active slots. Only an idle runner waits for an episode, so runners cannot deadlock."""
        runs = self._run_by_slot
        while len(runs) < len(self._envs) and (run := self._acquire_run(not runs)):
            slot = min(set(range(len(self._envs))) - runs.keys())
            runs[slot] = run
            self._start_episode(slot)
        return sorted(runs)

    def _start_episode(self, slot: int) -> None:
        run, policy = self._run_by_slot[slot], self._policy
        run.attempt_count += 1
        try:
            run.reset(self._envs[slot])
            policy.start(slot, run.instruction)
            if isinstance(policy, ExpertPolicy) and (plan := run.episode.trajectory.read_details().plan):
                policy.decisions_by_slot[slot] = iter_expert_decisions(plan, run.episode.annotation)
        except Exception as error:
            self._handle_error(slot, error)

    def _handle_error(self, slot: int, error: Exception) -> None:
        if isinstance(error, WorldError) and self._run_by_slot[slot].attempt_count < MAX_ATTEMPTS:
            self._start_episode(slot)
        else:
            run = self._run_by_slot.pop(slot)
            run.finish(run.record_error(self._envs[slot], error))


def run_episodes(envs: Sequence[AlfredEnv], policy: BatchPolicy, episodes: Sequence[Episode]) -> list[Record]:
    """Run `episodes`, up to `len(envs)` at a time, and return their records in order. Errors propagate."""
    runs = [EpisodeRun(episode) for episode in episodes]
    execute_runs(envs, policy, runs)
    return [run.record for run in runs]


def execute_runs(envs: Sequence[AlfredEnv], policy: BatchPolicy, runs: Sequence[EpisodeRun]) -> None:
    pending_runs = iter(runs)
    EpisodeRunner(envs, policy, lambda _: next(pending_runs, None)).run_episodes()


class ExpertPolicy:
    """Replays demonstrations. It selects objects by the recorded masks, which tests the segmentation too."""

    sensors = Sensors(frame=False)

    def __init__(self) -> None:
        self.decisions_by_slot: dict[int, Iterator[Decision]] = {}
        """Set by `EpisodeRunner`, which exposes the plan to no other policy."""

    def start(self, slot: int, instruction: Annotation) -> None:
        self.decisions_by_slot.pop(slot, None)

    def act(self, slots: Sequence[int], observations: Sequence[Observation]) -> list[Decision]:
        return [next(self.decisions_by_slot[slot], Decision(STOP)) for slot in slots]


def iter_expert_decisions(plan: Plan, instruction: Annotation) -> Iterator[Decision]:
    for action in plan.low_actions:
        step = instruction.steps[action.high_idx] if action.high_idx < len(instruction.steps) else None
        yield Decision(action.discrete_action.action, decode_recorded_mask(action), phrase=step)


class SingleEpisodeAdapter:
    """Presents a `Policy` as a `BatchPolicy` with one slot."""

    sensors = Sensors()

    def __init__(self, policy: Policy) -> None:
        self._policy = policy

    def start(self, slot: int, instruction: Annotation) -> None:
        self._policy.reset(EpisodeInfo(instruction))

    def act(self, slots: Sequence[int], observations: Sequence[Observation]) -> list[Decision]:
        (observation,) = observations
        return [self._policy.act(observation["frame"], observation["previous_action"])]

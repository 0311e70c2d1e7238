"""A rollout worker: one policy and its environments, which process a run's job queue."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from traceback import format_exception
from typing import TYPE_CHECKING

from alfred_ext.core.errors import UserError
from alfred_ext.core.parallel import JobQueue, get_rank_count
from alfred_ext.core.provenance import check_fingerprint
from alfred_ext.data.schema import Annotation
from alfred_ext.rollout.caveats import check_leaderboard_rules, list_policy_caveats, list_run_caveats
from alfred_ext.rollout.fingerprints import fingerprint_jobs, fingerprint_weights
from alfred_ext.rollout.jobs import Job, list_jobs
from alfred_ext.rollout.recording import RecordedRun
from alfred_ext.rollout.result_store import PolicyMetadata, ResultStore
from alfred_ext.rollout.settings import RolloutSettings
from alfred_ext.worlds import get_world_spec
from alfred_ext.worlds.alfred_env import TRUE_TARGETS_CAVEAT, AlfredEnv, Record
from alfred_ext.worlds.contract import BatchPolicy, EpisodeError, Policy
from alfred_ext.worlds.episode_runner import EpisodeRun, EpisodeRunner, ExpertPolicy, SingleEpisodeAdapter
from alfred_ext.worlds.goals import create_goal
from alfred_ext.worlds.settings import WORLDS, list_geometry_caveats

if TYPE_CHECKING:
    from alfred_ext.agents.baseline import FirstFrameCheck

_CHANGED_INPUTS_HINT = "These inputs changed during startup; run the command again"


class Worker:
    def __init__(
        self,
        store: ResultStore,
        settings: RolloutSettings,
        jobs: Sequence[Job],
        policy: BatchPolicy | Policy | None = None,
        on_job_finished: Callable[[], object] = lambda: None,
    ) -> None:
        """Load the policy that `settings` names, unless `policy` is given, and store its metadata."""
        assert settings.data
        if policy is None:
            policy = load_policy(settings)
            # A training run in progress may have replaced the checkpoint since it was hashed.
            stored_fingerprint = store.manifest.fingerprint
            check_fingerprint(
                store.directory, stored_fingerprint, fingerprint_weights(settings), _CHANGED_INPUTS_HINT
            )
        world_name = get_world_spec(settings.simulator, settings.data).name
        self.view_check = _create_view_check(policy, settings.data, world_name, jobs)
        caveats = list_policy_caveats(policy) + (self.view_check.caveats if self.view_check else [])
        caveats += list_geometry_caveats(getattr(policy, "trained_in", None), world_name)
        check_leaderboard_rules(settings, caveats)
        store.write_policy_metadata(PolicyMetadata(caveats, getattr(policy, "alignment", None)))
        self.store, self.settings, self.on_job_finished = store, settings, on_job_finished
        self.caveats = list_run_caveats(settings, caveats, [])
        self.queue = JobQueue(jobs, store.has_record, store.get_lock_path)
        self._policy = policy if isinstance(policy, BatchPolicy) else SingleEpisodeAdapter(policy)
        self._slot_count = _count_slots(settings, self._policy, len(jobs))

    def run_jobs(self) -> None:
        """Return when every job is finished, by this worker or another."""
        with ExitStack() as stack, closing(self.queue):
            envs = [stack.enter_context(self._create_env()) for _ in range(self._slot_count)]
            EpisodeRunner(envs, self._policy, self._acquire_run).run_episodes()

    def _acquire_run(self, wait: bool) -> EpisodeRun | None:
        job = self.queue.acquire_job(wait)
        return _JobRun(job, self) if job else None

    def _create_env(self) -> AlfredEnv:
        assert self.settings.data
        return AlfredEnv(
            self.settings.data,
            world=self.settings.simulator,
            sensors=self._policy.sensors,
            max_steps=self.settings.max_steps,
            layouts=self.settings.layouts,
            scored=not self.settings.leaderboard,
        )


class _JobRun(RecordedRun):
    """Traces, animates and stores one job. An exception makes it a failed episode with an `error`."""

    def __init__(self, job: Job, worker: Worker) -> None:
        super().__init__(job.episode, job.subgoal)
        self._job, self._worker = job, worker
        if worker.settings.goal_only:
            self.instruction = Annotation(self.instruction.goal, ())

    def reset(self, env: AlfredEnv) -> None:
        super().reset(env)
        worker = self._worker
        if worker.view_check:
            worker.view_check(self.episode.trajectory, lambda: env.simulation.frame)
        if self._job.index < worker.settings.animate:
            self.start_animation(env, worker.caveats, worker.settings.layouts)
        self.views = [] if env.scored and self._has_view_quota() else None

    def _has_view_quota(self) -> bool:
        """Return whether fewer than `failure_views` of the split's earlier jobs have stored views."""
        indices = self._worker.store.list_view_indices(self._job)
        return sum(index < self._job.index for index in indices) < self._worker.settings.failure_views

    def record_error(self, env: AlfredEnv, error: Exception) -> Record:
        if isinstance(error, EpisodeError):
            record = Record(error=str(error))
        elif isinstance(error, UserError):
            raise error
        else:
            record = Record(
                error=f"{type(error).__name__}: {error}", traceback="".join(format_exception(error))
            )
        if env.scored:
            trajectory = self.episode.trajectory
            record.num_conditions = create_goal(trajectory, trajectory.read_details()).num_conditions
        return record

    def finish(self, record: Record) -> None:
        job, worker = self._job, self._worker
        if record.class_targets:
            check_leaderboard_rules(worker.settings, [TRUE_TARGETS_CAVEAT])
        if self.animation:
            self.animation.save(worker.store.directory / "animations" / f"{job.name}.gif")
        if self.views and any(self.views) and not record.success and self._has_view_quota():
            worker.store.write_views(job, self.views)
        else:  # An episode that is run again may have the views of its previous run.
            worker.store.delete_views(job)
        worker.store.write_record(job, self.tracer.attach_trace(record))
        worker.on_job_finished()
        worker.queue.release_job(job)


def run_worker(run_directory: Path) -> None:
    """Process the jobs of the run in `run_directory`. This is the entry point of a worker process."""
    store = ResultStore(run_directory)
    jobs = list_jobs(store.manifest.rollout)
    check_fingerprint(run_directory, store.manifest.fingerprint, fingerprint_jobs(jobs), _CHANGED_INPUTS_HINT)
    Worker(store, store.manifest.rollout, jobs).run_jobs()


def _count_slots(settings: RolloutSettings, policy: BatchPolicy, job_count: int) -> int:
    """Limit the batch size so that the first worker to start cannot acquire the other workers' jobs."""
    if (
        isinstance(policy, ExpertPolicy | SingleEpisodeAdapter)
        or not WORLDS[str(settings.simulator.world)].is_in_process
    ):
        return 1
    return min(settings.batch_size, math.ceil(job_count / ((settings.workers or 1) * get_rank_count())))


def _create_view_check(
    policy: object, data: Path, world_name: str, jobs: Sequence[Job]
) -> "FirstFrameCheck | None":
    if not hasattr(policy, "provenance"):  # Not a trained agent, so avoid importing torch.
        return None
    from alfred_ext.agents.baseline import FirstFrameCheck
    from alfred_ext.agents.policy import AgentPolicy

    trajectories = (job.episode.trajectory for job in jobs)
    return (
        FirstFrameCheck(policy, data, world_name, trajectories) if isinstance(policy, AgentPolicy) else None
    )


def load_policy(settings: RolloutSettings) -> BatchPolicy | Policy:
    if settings.run is None:
        return ExpertPolicy()
    from alfred_ext.agents.policy import load_agent

    options = {name: getattr(settings, name) for name in ("device", "resnet", "detector", "perception")}
    return load_agent(settings.run, **options)

"""Coordinates a rollout run: resolves its settings, starts the workers and writes the result files."""

import json
from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

from alfred_ext.core.console import log_message, show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, write_bytes
from alfred_ext.core.parallel import get_rank, get_rank_count, run_workers
from alfred_ext.core.run_directory import write_metrics
from alfred_ext.rollout.caveats import check_leaderboard_rules, is_leaderboard_dry_run, list_policy_caveats
from alfred_ext.rollout.fingerprints import fingerprint_rollouts, track_policy_state
from alfred_ext.rollout.jobs import Job, list_jobs
from alfred_ext.rollout.metrics import JobRecords, score_run
from alfred_ext.rollout.result_store import ResultStore
from alfred_ext.rollout.settings import RolloutSettings
from alfred_ext.rollout.settings_resolver import resolve_settings, validate_settings
from alfred_ext.rollout.worker import Worker, run_worker
from alfred_ext.worlds.contract import BatchPolicy, Policy

_MAX_POLLED_JOBS = 32
"""More than one, or else a single long episode would stall the progress bar."""


def execute_run(
    settings: RolloutSettings, output_directory: PathLike | None, policy: BatchPolicy | Policy | None
) -> dict[str, Any]:
    """Return the metrics on every rank, and write the files on rank 0. Invalid settings write nothing."""
    validate_settings(settings, policy is not None)
    if output_directory is None and get_rank_count() > 1:
        raise UserError("under torchrun, --out is required and must be writable by every rank")
    if policy is not None:
        check_leaderboard_rules(settings, list_policy_caveats(policy))
    settings = resolve_settings(settings, policy)
    jobs = list_jobs(settings)
    directory = None if output_directory is None else Path(output_directory).expanduser()
    store = ResultStore.open(directory, settings, fingerprint_rollouts(settings, jobs, policy))
    _run_pending_jobs(store, settings, jobs, policy)
    records = [(job, store.read_record(job)) for job in jobs]
    _check_not_all_errors(store, records)
    metrics, official_files = score_run(settings, records, store.read_policy_metadata())
    if get_rank() == 0:
        for stem, content in official_files.items():
            path = store.directory / f"{stem}_{store.manifest.started}.json"
            write_bytes(path, json.dumps(content, indent=4, sort_keys=True).encode())
            if is_leaderboard_dry_run(settings):
                log_message(
                    f"{path} is a rehearsal. Do not submit it: the leaderboard needs actions from AI2-THOR."
                )
        write_metrics(store.directory, metrics)
        log_message(f"Results are in {store.directory}.")
    return metrics


def _check_not_all_errors(store: ResultStore, records: JobRecords) -> None:
    """Delete the records and raise if all have errors, which indicates a misconfiguration, not a 0% score."""
    if all(record.error for _, record in records):
        if get_rank() == 0:
            for job, _ in records:
                store.delete_record(job)
        _, first_record = records[0]
        cause = (first_record.traceback or str(first_record.error)).strip()
        raise UserError(f"all {len(records):,} rollouts ended in an error, so there is no score: {cause}")


def _run_pending_jobs(
    store: ResultStore, settings: RolloutSettings, jobs: list[Job], policy: BatchPolicy | Policy | None
) -> None:
    pending_jobs = deque(job for job in jobs if not store.has_record(job))
    if not pending_jobs:
        return
    finished_count = len(jobs) - len(pending_jobs)
    if get_rank() == 0:
        workload = f"{len(pending_jobs):,} {'subgoals' if settings.subgoals else 'episodes'}"
        suffix = f", after {finished_count:,} already finished" if finished_count else ""
        log_message(f"Rolling out {workload} in {settings.simulator.world} into {store.directory}{suffix}.")
    worker_count = min(settings.workers or 1, len(pending_jobs))
    with show_progress("Rolling out", len(jobs), finished_count) as advance:

        def poll_completion() -> bool:
            """Return whether all jobs are finished. Jobs start in order, so poll only the oldest ones."""
            running_jobs: list[Job] = []
            while pending_jobs and len(running_jobs) < _MAX_POLLED_JOBS:
                if store.has_record(job := pending_jobs.popleft()):
                    advance(1)
                else:
                    running_jobs.append(job)
            pending_jobs.extendleft(reversed(running_jobs))
            return not pending_jobs

        if worker_count == 1:
            with track_policy_state(policy):
                Worker(store, settings, jobs, policy, poll_completion).run_jobs()
        else:
            run_workers(partial(run_worker, store.directory), worker_count, poll_completion)
    store.prune_views(jobs, settings.failure_views)

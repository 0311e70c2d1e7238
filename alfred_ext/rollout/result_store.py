"""A rollout's run directory: its manifest, and one record file for each finished job.

Workers and ranks share only this directory. A job's lock is released when its process exits, so no job
is lost, and each job has one file, so none is counted twice.
"""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from boltons.iterutils import bucketize
from msgspec import Struct

from alfred_ext.core.config import convert_settings
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import read_json, write_bytes
from alfred_ext.core.provenance import UNRECORDED_HASH, Fingerprint, fingerprint_options
from alfred_ext.core.run_directory import (
    LOCKS_DIRECTORY,
    SETTINGS_FILE,
    lock_settings,
    open_run_directory,
    read_settings,
    write_settings,
)
from alfred_ext.rollout.fingerprints import FORMAT_1_EPISODES_KEY
from alfred_ext.rollout.jobs import Job
from alfred_ext.rollout.settings import RolloutSettings
from alfred_ext.rollout.trace import TracedRecord
from alfred_ext.worlds.factory import CONNECTION_OPTIONS, SIMULATOR_FINGERPRINT_KEY

FORMAT_VERSION = 2
_UNCOMPARED_OPTIONS = (
    *("workers", "batch_size", "device", *CONNECTION_OPTIONS),
    # The fingerprint covers the contents of these paths.
    *("run", "data", "splits", "layouts", "detector", "perception"),
)


class Manifest(Struct, kw_only=True):
    """The content of `settings.json`."""

    format: int = FORMAT_VERSION
    rollout: RolloutSettings
    fingerprint: Fingerprint
    started: str = msgspec.field(default_factory=lambda: f"{datetime.now():%Y%m%d_%H%M%S_%f}")


class PolicyMetadata(Struct):
    caveats: list[str] = []
    alignment: dict[str, Any] | None = None


class ResultStore:
    def __init__(self, directory: Path) -> None:
        self.directory, self._metadata_path = directory, directory / "episodes" / "policy.json"
        self.manifest = _parse_manifest(read_settings(directory), directory)

    @classmethod
    def open(
        cls, directory: Path | None, settings: RolloutSettings, fingerprint: Fingerprint
    ) -> "ResultStore":
        """Start a run or resume the one in `directory`. A run without records may be replaced."""

        def fingerprint_manifest(content: dict[str, Any]) -> Fingerprint:
            manifest = _parse_manifest(content, directory or Path())
            return fingerprint_options(manifest.rollout, _UNCOMPARED_OPTIONS) | manifest.fingerprint

        with open_run_directory(
            "rollout",
            directory,
            {"format": FORMAT_VERSION, "rollout": settings, "fingerprint": fingerprint},
            "resume",
            result_patterns=["episodes/*/*.json"],
            fingerprint=fingerprint_manifest,
            is_shared=True,
        ) as run_directory:
            store = cls(run_directory)
            write_settings("rollout", run_directory, store.manifest)  # Adds `started` to a new run.
            return store

    def get_lock_path(self, job: Job) -> Path:
        return self.directory / LOCKS_DIRECTORY / job.name

    def has_record(self, job: Job) -> bool:
        return self._get_record_path(job).exists()

    def read_record(self, job: Job) -> TracedRecord:
        return read_json(self._get_record_path(job), TracedRecord, "a rollout record")

    def write_record(self, job: Job, record: TracedRecord) -> None:
        self._write_file(self._get_record_path(job), record)

    def delete_record(self, job: Job) -> None:
        self.delete_views(job)
        self._get_record_path(job).unlink(missing_ok=True)

    def delete_views(self, job: Job) -> None:
        self._get_views_path(job).unlink(missing_ok=True)

    def write_views(self, job: Job, views: list[bytes | None]) -> None:
        self._write_file(self._get_views_path(job), views)

    def read_views(self, job: Job) -> list[bytes | None] | None:
        path = self._get_views_path(job)
        return read_json(path, list[bytes | None], "an episode's views") if path.exists() else None

    def list_view_indices(self, job: Job) -> list[int]:
        """Return the indices of the jobs in the split of `job` that have views."""
        return [
            int(path.name.partition("-")[0]) for path in self._get_views_path(job).parent.glob("[0-9]*.json")
        ]

    def prune_views(self, jobs: Sequence[Job], max_count: int) -> None:
        """Keep the views of each split's first `max_count` failures. Jobs may finish in any order."""
        jobs_with_views = [job for job in jobs if self._get_views_path(job).exists()]
        for split_jobs in bucketize(jobs_with_views, "split").values():
            for job in split_jobs[max_count:]:
                self.delete_views(job)

    def read_policy_metadata(self) -> PolicyMetadata:
        return read_json(self._metadata_path, PolicyMetadata, "a policy's metadata")

    def write_policy_metadata(self, metadata: PolicyMetadata) -> None:
        """Write `metadata` only if it changed, so a worker killed at startup leaves no temporary file."""
        if not (self._metadata_path.exists() and self.read_policy_metadata() == metadata):
            self._write_file(self._metadata_path, metadata)

    def _get_record_path(self, job: Job) -> Path:
        return self.directory / "episodes" / f"{job.name}.json"

    def _get_views_path(self, job: Job) -> Path:
        return self.directory / "views" / f"{job.name}.json"

    def _write_file(self, path: Path, content: object) -> None:
        with lock_settings(self.directory):
            if read_settings(self.directory).get("started") != self.manifest.started:
                raise UserError(f"a rollout with other settings has replaced the run in {self.directory}")
            write_bytes(path, msgspec.json.encode(content) + b"\n")


def _parse_manifest(content: dict[str, Any], directory: Path) -> Manifest:
    path = directory / SETTINGS_FILE
    if content.get("format") == 1:
        fingerprint = {
            FORMAT_1_EPISODES_KEY: content.get("episodes"),
            SIMULATOR_FINGERPRINT_KEY: UNRECORDED_HASH,
        }
        content = content | {"format": FORMAT_VERSION, "fingerprint": fingerprint}
    if content.get("format") != FORMAT_VERSION:
        raise UserError(f"{path} has format {content.get('format')}, expected at most {FORMAT_VERSION}")
    return convert_settings(Manifest, content, f"{path}: not a rollout's settings")

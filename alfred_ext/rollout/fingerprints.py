"""The fingerprint of a rollout run."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from alfred_ext.agents.trained_runs import find_perception_file, hash_weights
from alfred_ext.core.object_hash import hash_object
from alfred_ext.core.parallel import get_rank
from alfred_ext.core.provenance import Fingerprint, hash_file, hash_json, hash_sources
from alfred_ext.data.trajectory import fingerprint_episodes
from alfred_ext.rollout.jobs import Job
from alfred_ext.rollout.settings import RolloutSettings
from alfred_ext.worlds.factory import fingerprint_simulator

FORMAT_1_EPISODES_KEY = "instructions or actions"
"""The fingerprint key of the single data hash that format 1 stores."""

_TRACE_SOURCES = ("alfred_ext/rollout/trace.py",)
_AGENT_SOURCES = (
    "seq2seq",
    "a2lctc/phrases.py",
    "a2lctc/phrase_splitter",
    "alfred_ext/navigation",
    *(f"alfred_ext/agents/{name}.py" for name in ("baseline", "examples", "policy", "rgb", "semantic")),
    *(
        f"alfred_ext/perception/{name}.py"
        for name in (
            "camera_prior",
            "detector",
            "extractor",
            "model",
            "region_filter",
            "resnet",
            "segmentation_network",
        )
    ),
)

_initial_policy_hashes: dict[str, str] = {}
"""Maps a policy's hash after a run in this process to its hash before that run."""


def fingerprint_rollouts(settings: RolloutSettings, jobs: Sequence[Job], policy: object) -> Fingerprint:
    """Fingerprint every input of the resolved `settings`. `policy` is the policy object, or None."""
    layouts = sorted(settings.layouts.glob("FloorPlan*-layout.npy")) if settings.layouts else []
    fingerprint = fingerprint_jobs(jobs) | fingerprint_simulator(settings.simulator)
    fingerprint["floor layouts"] = hash_json(
        {path.name: hash_file(path, "a floor layout") for path in layouts}
    )
    uses_agent_code = settings.run is not None or policy is not None
    fingerprint["agent code"] = hash_sources(_TRACE_SOURCES + _AGENT_SOURCES * uses_agent_code)
    fingerprint |= fingerprint_weights(settings)
    if policy is None:
        return fingerprint
    # Under torchrun, each rank builds its own object, whose undeclared state may include the rank.
    rank = 0 if hasattr(policy, "get_fingerprint_state") else get_rank()
    name, policy_hash = "policy code or weights" + f" on rank {rank}" * bool(rank), hash_object(policy)
    return fingerprint | {name: _initial_policy_hashes.get(policy_hash, policy_hash)}


def fingerprint_jobs(jobs: Sequence[Job]) -> Fingerprint:
    splits = defaultdict(list)
    for job in jobs:
        splits[job.split].append(job.episode)
    return fingerprint_episodes(splits)


def fingerprint_format_1_jobs(jobs: Sequence[Job]) -> Fingerprint:
    lines = (
        f"{job.name} {job.episode.trajectory.fingerprint()} {job.episode.annotation.goal}" for job in jobs
    )
    return {FORMAT_1_EPISODES_KEY: hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]}


def fingerprint_weights(settings: RolloutSettings) -> Fingerprint:
    """Fingerprint the weight files that a worker loads."""
    fingerprint = {"weights": hash_weights(settings.run) if settings.run else None}
    if settings.run and (path := find_perception_file(settings.perception, settings.run)):
        fingerprint["perception weights"] = hash_file(path, "a perception network's weights")
    if settings.detector:
        fingerprint["detector weights"] = hash_file(settings.detector, "a detector's weights")
    if settings.resnet and Path(settings.resnet).is_file():
        fingerprint["ResNet weights"] = hash_file(Path(settings.resnet), "ResNet-18 weights")
    return fingerprint


@contextmanager
def track_policy_state(policy: object) -> Iterator[None]:
    """Map the hash of `policy` after the block to its initial hash, so that it can resume its run."""
    initial_hash = hash_object(policy)
    try:
        yield
    finally:
        _initial_policy_hashes[hash_object(policy)] = _initial_policy_hashes.get(initial_hash, initial_hash)

"""A run's list of jobs, which every worker and rank derives identically from the settings."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from urllib.parse import quote

from alfred_ext.core.errors import UserError
from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.splits import encode_file_name
from alfred_ext.data.trajectory import Episode
from alfred_ext.rollout.settings import RolloutSettings
from alfred_ext.worlds.goals import TASK_TYPES


@dataclass(frozen=True)
class Job:
    split: str
    index: int
    """Index among the jobs of its split."""
    episode: Episode
    subgoal: int | None = None
    """Index into the trajectory's planned subgoals. None rolls out the whole task."""

    @cached_property
    def name(self) -> str:
        """A relative path that is unique within the run."""
        task_id = quote(self.episode.trajectory.task_id, safe="")[:80]
        subgoal = "" if self.subgoal is None else f"-subgoal{self.subgoal}"
        directory = encode_file_name(self.split)
        return f"{directory}/{self.index:05d}-{task_id}-{self.episode.repeat_idx}{subgoal}"


def list_jobs(settings: RolloutSettings) -> list[Job]:
    assert settings.data
    corpus = read_corpus(settings.data, settings.splits, settings.split)
    jobs = []
    for split in settings.split:
        episodes = interleave_episodes(corpus.require_episodes(split))[: settings.limit]
        for episode in episodes:
            _validate_episode(episode, settings)
        selections = [
            (episode, subgoal) for episode in episodes for subgoal in _select_subgoals(episode, settings)
        ]
        if not selections:
            raise UserError(
                f"the selected episodes of {split} have no {' or '.join(settings.subgoals or ())} subgoal"
            )
        jobs += [Job(split, index, *selection) for index, selection in enumerate(selections)]
    return jobs


def interleave_episodes(episodes: Sequence[Episode]) -> list[Episode]:
    """Order deterministically, round-robin over task types, with every trajectory before any repeats."""
    shuffled_episodes = sorted(
        episodes, key=lambda episode: hashlib.sha256(episode.trajectory.task_id.encode()).digest()
    )
    counters: defaultdict[tuple[int, str], Iterator[int]] = defaultdict(count)

    def compute_sort_key(episode: Episode) -> tuple[int, int, str]:
        task_type = episode.trajectory.task_type
        return episode.repeat_idx, next(counters[episode.repeat_idx, task_type]), task_type

    return sorted(shuffled_episodes, key=compute_sort_key)


def _select_subgoals(episode: Episode, settings: RolloutSettings) -> list[int | None]:
    if settings.subgoals is None:
        return [None]
    subgoals = episode.trajectory.planned_subgoals
    return [index for index, subgoal in enumerate(subgoals) if subgoal.type in settings.subgoals]


def _validate_episode(episode: Episode, settings: RolloutSettings) -> None:
    trajectory = episode.trajectory
    if not trajectory.actions:  # A test trajectory, which a split file may list under any name.
        if settings.expert:
            raise UserError(f"{trajectory.path} has no demonstrations for --expert to replay")
        if not settings.leaderboard:
            raise UserError(f"{trajectory.path} has no goals to score; --leaderboard writes its actions")
        return
    if trajectory.task_type not in TASK_TYPES:
        raise UserError(f"{trajectory.path}: {trajectory.task_type!r} is not one of ALFRED's task types")
    if settings.subgoals and not (trajectory.planned_subgoals and episode.annotation.steps):
        raise UserError(f"{trajectory.path}: its actions and instructions cannot be divided into subgoals")

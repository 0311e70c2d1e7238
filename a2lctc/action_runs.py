"""Run-length tokenisation of action sequences."""

from collections.abc import Sequence

from a2lctc.records import Episode


def find_run_boundaries(actions: Sequence[str], objects: Sequence[str] = ()) -> list[int]:
    """Return the boundaries of the runs of equal actions. An action with an object is always its own run."""
    starts = [
        index
        for index, action in enumerate(actions)
        if index == 0 or action != actions[index - 1] or (objects and objects[index])
    ]
    return [*starts, len(actions)]


def find_token_boundaries(episode: Episode, merges_runs: bool) -> list[int]:
    if merges_runs:
        return find_run_boundaries(episode.actions, episode.objects)
    return list(range(len(episode.actions) + 1))

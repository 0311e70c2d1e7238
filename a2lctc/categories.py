"""Action categories (`kinds`): groups of actions that rarely share a phrase with others.

A category is named after its first action. An empty mapping means a single category.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise

from a2lctc.records import Episode

_MIN_REPEAT_RATIO = 0.02


def propose_categories(episodes: Sequence[Episode], actions: Sequence[str]) -> dict[str, str]:
    """Return a partition of `actions` for model selection to accept or reject."""
    return _partition_by_objects(episodes, actions) or _partition_by_repetition(episodes, actions)


def is_same_partition(categories: Mapping[str, str], others: Mapping[str, str]) -> bool:
    """Return whether `others` partitions the actions of `categories` identically, ignoring names."""
    pairs = {(category, others.get(action)) for action, category in categories.items()}
    return len(pairs) == len(set(categories.values())) == len({other for _, other in pairs})


def _partition_by_objects(episodes: Sequence[Episode], actions: Sequence[str]) -> dict[str, str]:
    """Partition `actions` by whether they usually have an object."""
    counts = Counter(
        (action, bool(name))
        for episode in episodes
        for action, name in zip(episode.actions, episode.objects, strict=False)
    )
    return _name_categories({action: counts[action, True] > counts[action, False] for action in actions})


def _partition_by_repetition(episodes: Sequence[Episode], actions: Sequence[str]) -> dict[str, str]:
    """Partition `actions` by whether they repeat consecutively, as moves and turns do."""
    pairs = Counter(
        (first, first == second) for episode in episodes for first, second in pairwise(episode.actions)
    )
    repeats = {action: pairs[action, True] > _MIN_REPEAT_RATIO * pairs[action, False] for action in actions}
    # A single outlier, such as "stop", is not evidence of two categories.
    return _name_categories(repeats) if 1 < sum(repeats.values()) < len(actions) - 1 else {}


def _name_categories(groups: Mapping[str, Hashable]) -> dict[str, str]:
    names: dict[Hashable, str] = {}
    categories = {action: names.setdefault(group, action) for action, group in groups.items()}
    return categories if len(names) > 1 else {}

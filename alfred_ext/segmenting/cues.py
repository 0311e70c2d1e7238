"""Cue accuracy: whether a phrase that explicitly names one action was assigned that action.

Unlike the subgoal metrics, it evaluates boundaries inside a step. No aligner may import the cues.
"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from a2lctc.records import Alignment, Subtask
from alfred_ext.data.trajectory import Episode

_CUES = {
    "RotateLeft_90": r"turn (to )?((the|your) )?left$",
    "RotateRight_90": r"turn (to )?((the|your) )?right$",
    "MoveAhead_25": r"(walk|go|move|head|step) (straight|forward|ahead)$",
    "OpenObject": r"open\b",
    "CloseObject": r"(close|shut)\b",
    "PickupObject": r"(pick up|grab|remove)\b",
    "PutObject": r"(put|place)\b",
}
_ANY_CUE = re.compile("|".join(f"(?P<{action}>{pattern})" for action, pattern in _CUES.items()))


@lru_cache(maxsize=4096)
def find_cued_action(text: str) -> str | None:
    match = _ANY_CUE.match(" ".join(text.lower().split()))
    return match.lastgroup if match else None


def evaluate_cues(episode: Episode, alignment: Alignment) -> Iterator[tuple[Subtask, bool]]:
    """Yield each cue phrase, and whether its span contains the cued action.

    Only steps that have several phrases and whose gold span contains that action are evaluated.
    """
    actions, subgoals = episode.trajectory.actions, episode.subgoals
    phrases_in_step = Counter(subtask.step for subtask in alignment)
    for subtask in alignment:
        if phrases_in_step[subtask.step] > 1 and (action := find_cued_action(subtask.text)):
            gold = subgoals[subtask.step]
            if action in actions[gold.start : gold.end]:
                yield subtask, action in actions[max(subtask.start, gold.start) : min(subtask.end, gold.end)]

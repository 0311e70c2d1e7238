"""Augmentation that joins the start of one demonstration to the end of another episode, without rendering."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from seq2seq.observation_schema import STATUS, TARGET, StatusColumn
from seq2seq.records import NO_LABEL, NO_PHRASE, Array, Example, Instruction
from seq2seq.vocabulary import Vocabulary, remove_steps

_DOOR_ACTIONS = ("OpenObject", "CloseObject")
_CHAIN_PROBABILITY = 0.5
_History = tuple[tuple[int, int], ...]
"""The action and the target of each interaction so far, without those on doors."""


class _Cut(NamedTuple):
    example: Example
    step: int
    phrase: int
    """The phrase that starts at `step`."""


class Splicer:
    """Prepends a whole demonstration, or replaces the phrases up to an interaction by another's.

    Replacing needs phrase labels. Both episodes then have the same history, so the goal stays valid.
    """

    def __init__(self, vocabulary: Vocabulary, demonstrations: Sequence[Example]) -> None:
        self._demonstrations, self._takes_mask = demonstrations, vocabulary.takes_mask
        self._door_actions = [vocabulary.action_ids[name] for name in _DOOR_ACTIONS]
        self._cuts_by_history: defaultdict[_History, list[_Cut]] = defaultdict(list)
        for demonstration in demonstrations:
            for history, cut in self._iterate_cuts(demonstration):
                self._cuts_by_history[history].append(cut)

    def __call__(self, example: Example, rng: np.random.Generator) -> Example:
        pairs = [
            (head, tail)
            for history, tail in self._iterate_cuts(example)
            for heads in [self._cuts_by_history[history]]
            if (head := heads[rng.integers(len(heads))]).example.actions is not example.actions
        ]
        if pairs and rng.random() >= _CHAIN_PROBABILITY:
            return _join_examples(*pairs[rng.integers(len(pairs))], is_chain=False)
        first_task = self._demonstrations[int(rng.integers(len(self._demonstrations)))]
        if _get_status(first_task)[-1, StatusColumn.HELD_CLASS]:
            return example
        end = _Cut(first_task, len(first_task.actions) - 1, first_task.instruction.token_phrases[-1])
        return _join_examples(end, _Cut(example, 0, 0), is_chain=True)

    def _iterate_cuts(self, example: Example) -> Iterator[tuple[_History, _Cut]]:
        """Yield the phrase boundaries that follow an interaction with no door open, except the last."""
        if (phrases := example.phrases) is None:
            return
        history: _History = ()
        for step in np.flatnonzero(self._takes_mask[example.actions[:-2]]).tolist():
            if (action := int(example.actions[step])) not in self._door_actions:
                history += ((action, int(example.head_labels[TARGET][step])),)
            has_open_door = _get_status(example)[step + 1, StatusColumn.HAS_OPEN_DOOR]
            if history and not has_open_door and NO_LABEL < phrases[step] < phrases[step + 1]:
                yield history, _Cut(example, step + 1, phrases[step + 1])


def _get_status(example: Example) -> Array:
    return cast("Array", example.observations[STATUS])


def _join_examples(head: _Cut, tail: _Cut, is_chain: bool) -> Example:
    """Return the steps before `head` and those from `tail`. A chain keeps both goals, else the tail's."""
    first, second = head.example, tail.example

    def join_arrays(first_array: object, second_array: object) -> Array:
        return np.concatenate(
            [cast("Array", first_array)[: head.step], cast("Array", second_array)[tail.step :]]
        )

    def shift_phrases(phrases: Array) -> Array:
        return np.where(phrases == NO_LABEL, NO_LABEL, phrases + head.phrase - tail.phrase)

    instruction = _join_instructions(head, tail, is_chain)
    time_fraction = head.step / (head.step + len(second.actions) - tail.step)
    phrase_fraction = head.phrase / instruction.token_phrases[-1] if head.phrase else time_fraction
    fractions_at_cut = {"time": time_fraction, "segments": phrase_fraction}
    progress = {}
    for name, values in second.progress.items():
        fraction, first_values = fractions_at_cut[name], first.progress[name]
        progress[name] = join_arrays(
            _rescale_progress(first_values, (0, first_values[head.step]), (0, fraction)),
            _rescale_progress(values, (max(values[tail.step], 0), 1), (fraction, 1)),
        )
    return replace(
        second,
        instruction=instruction,
        actions=join_arrays(first.actions, second.actions),
        labels=join_arrays(first.labels, second.labels),
        observations={
            name: join_arrays(first.observations[name], array) for name, array in second.observations.items()
        },
        head_labels={
            name: join_arrays(first.head_labels[name], array) for name, array in second.head_labels.items()
        },
        progress=progress,
        phrases=None if second.phrases is None else join_arrays(first.phrases, shift_phrases(second.phrases)),
    )


def _rescale_progress(values: Array, source: tuple[float, float], target: tuple[float, float]) -> Array:
    return np.where(values == NO_LABEL, NO_LABEL, np.interp(values, source, target)).astype(np.float32)


def _join_instructions(head: _Cut, tail: _Cut, is_chain: bool) -> Instruction:
    first, second = head.example.instruction, tail.example.instruction
    first_start, second_start = (len(remove_steps(instruction).tokens) - 1 for instruction in (first, second))
    goal = np.append(first.tokens[: first_start - 1 if is_chain else 0], second.tokens[:second_start])
    first_end = int(np.argmax(first.token_phrases >= head.phrase))
    second_start = int(np.argmax(second.token_phrases >= tail.phrase)) if tail.phrase else second_start
    phrases = second.token_phrases[second_start:]
    return Instruction(
        np.concatenate([goal, first.tokens[first_start:first_end], second.tokens[second_start:]]),
        np.concatenate(
            [
                np.full(len(goal), NO_PHRASE),
                first.token_phrases[first_start:first_end],
                np.where(phrases == NO_PHRASE, NO_PHRASE, phrases + head.phrase - tail.phrase),
            ]
        ),
    )

"""Training and alignment on an ALFRED corpus. Gold subgoals reach an aligner only through this module."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import msgspec

import a2lctc
from a2lctc.aligner import Aligner, Validation
from alfred_ext.core.errors import UserError
from alfred_ext.data.actions import ACTION_CATEGORIES
from alfred_ext.data.annotations import SetProvenance
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.layout import TRAIN
from alfred_ext.data.schema import Annotation
from alfred_ext.data.trajectory import Episode, Trajectory, hash_episodes
from alfred_ext.segmenting.metrics import compute_subgoal_f1
from alfred_ext.segmenting.parallel import Phrases

_EARLY_STOPPING_SPLIT = "valid_seen"


@dataclass(frozen=True)
class TrainedAligner:
    aligner: Aligner
    source: SetProvenance


class Segmenter:
    """Adapts a corpus to `a2lctc`, caching its phrases across methods and seeds."""

    def __init__(self, corpus: Corpus, phrases: Phrases | None = None) -> None:
        """`phrases` holds the instructions that are already split."""
        self.corpus, self._phrases = corpus, phrases or {}
        self._unlabelled_episodes: dict[tuple[int, int, Annotation | None], a2lctc.Episode] = {}
        self._fingerprints: dict[tuple[int, int | None], str] = {}

    @cached_property
    def annotated_trajectories(self) -> list[Trajectory]:
        return [trajectory for trajectory in self.corpus.list_trajectories() if trajectory.annotations]

    @cached_property
    def episodes_on_disk(self) -> list[Episode]:
        """Every annotation on disk, including those that the split file omits."""
        return [
            Episode(trajectory, index)
            for trajectory in self.annotated_trajectories
            for index in range(len(trajectory.annotations))
        ]

    def strip_labels(self, episode: Episode) -> a2lctc.Episode:
        """Strip `episode` to the aligner's input: phrases, actions and object types."""
        trajectory = episode.trajectory
        key = (id(trajectory), episode.repeat_idx, episode.override)
        if key not in self._unlabelled_episodes:
            steps = episode.annotation.steps
            phrases = self._phrases.get(steps) or a2lctc.split_instruction(steps)
            label = f"{episode.repeat_idx} of {trajectory.path}"
            self._unlabelled_episodes[key] = a2lctc.Episode(
                phrases, trajectory.actions, trajectory.objects, label
            )
        return self._unlabelled_episodes[key]

    def get_training_splits(self) -> list[str]:
        """Return the training split, or all splits if the corpus has none."""
        if not self.corpus.episodes:
            raise UserError(f"{self.corpus.root}: no trajectory has instructions")
        return [TRAIN] if TRAIN in self.corpus.episodes else list(self.corpus.episodes)

    def select_training_episodes(self, seed: int, max_episodes: int | None = None) -> list[Episode]:
        """Return the episodes of the training splits, or a seeded sample of `max_episodes` of them."""
        episodes = self._sorted_episodes
        if max_episodes is not None and max_episodes < len(episodes):
            return random.Random(seed).sample(episodes, max_episodes)
        return episodes

    @cached_property
    def _sorted_episodes(self) -> list[Episode]:
        """Sorted, so that the model does not depend on the order of the split file."""
        episodes = [
            episode for split in self.get_training_splits() for episode in self.corpus.episodes[split]
        ]
        return sorted(episodes, key=lambda episode: (episode.trajectory.task_id, episode.repeat_idx))

    def build_source(self, settings: a2lctc.Settings, max_episodes: int | None = None) -> SetProvenance:
        """Build the provenance record that `fit` returns for these arguments, without training."""
        if (key := (settings.seed, max_episodes)) not in self._fingerprints:
            self._fingerprints[key] = hash_episodes(self.select_training_episodes(*key))
        return SetProvenance(
            method=settings.method,
            seed=settings.seed if settings.learns else 0,
            settings=_enable_run_merging(settings).get_effective_values() | {"splitter": a2lctc.SPLITTER},
            fitted_on=self.get_training_splits() if settings.learns else [],
            saw_gold_subgoals=self._build_validation(settings) is not None,
            fitted_fingerprint=self._fingerprints[key] if settings.learns else "",
        )

    def fit(
        self,
        settings: a2lctc.Settings,
        max_episodes: int | None = None,
        *,
        start: Aligner | None = None,
        use_categories: bool = True,
        use_steps: bool = True,
    ) -> TrainedAligner:
        """Train an aligner on the corpus.

        `use_categories=False` withholds ALFRED's action categories, as for any other corpus.
        `use_steps=False` withholds the step boundaries, as in the paper.
        """
        episodes = list(map(self.strip_labels, self.select_training_episodes(settings.seed, max_episodes)))
        if not use_steps:
            episodes = [episode.merge_steps() for episode in episodes]
        validation = self._build_validation(settings)
        effective_settings = _enable_run_merging(settings) if use_categories else settings
        kinds = ACTION_CATEGORIES if use_categories else None
        aligner = Aligner.fit(episodes, effective_settings, kinds=kinds, validation=validation, start=start)
        return TrainedAligner(aligner, self.build_source(settings, max_episodes))

    def align(
        self, aligner: Aligner, episodes: Sequence[Episode], known_subgoals: bool = False
    ) -> list[list[a2lctc.Subtask]]:
        explanations = self.iterate_explanations(aligner, episodes, known_subgoals)
        return [explanation.subtasks for explanation in explanations]

    def iterate_explanations(
        self, aligner: Aligner, episodes: Sequence[Episode], known_subgoals: bool = False
    ) -> Iterator[a2lctc.Explanation]:
        within = list(map(_get_gold_spans, episodes)) if known_subgoals else None
        return aligner.iterate_explanations(list(map(self.strip_labels, episodes)), within=within)

    def _build_validation(self, settings: a2lctc.Settings) -> Validation | None:
        gold_episodes = [
            episode
            for episode in self.corpus.episodes.get(_EARLY_STOPPING_SPLIT, [])
            if episode.has_subgoal_per_step
        ]
        if settings.method != "a2lctc" or not gold_episodes:
            return None
        unlabelled_episodes = list(map(self.strip_labels, gold_episodes))
        return unlabelled_episodes, lambda alignments: compute_subgoal_f1(gold_episodes, alignments) or 0.0


def _enable_run_merging(settings: a2lctc.Settings) -> a2lctc.Settings:
    """Default `merge_runs` to True, as the paper does for ALFRED."""
    return settings if settings.merge_runs is not None else msgspec.structs.replace(settings, merge_runs=True)


def _get_gold_spans(episode: Episode) -> list[tuple[int, int]]:
    if not episode.has_subgoal_per_step:
        raise UserError(
            f"{episode.trajectory.path}: the steps of annotation {episode.repeat_idx} cannot be paired with "
            "its `high_idx` subgoals, which --known-subgoals needs"
        )
    return [(subgoal.start, subgoal.end) for subgoal in episode.subgoals]

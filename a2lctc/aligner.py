"""The interface of every alignment method: fit, align, save and load."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import cast

import numpy as np
from msgspec.structs import replace

from a2lctc import baselines
from a2lctc.action_runs import find_token_boundaries
from a2lctc.arrays import FloatArray
from a2lctc.batches import EncodedCorpus, EncodingCache, iterate_phrase_texts
from a2lctc.calibration import Calibration
from a2lctc.categories import is_same_partition
from a2lctc.decoding import compute_ownership, decode
from a2lctc.errors import AlignmentError
from a2lctc.phrases import make_episode
from a2lctc.records import Episode, Explanation, Span, Subtask
from a2lctc.scorer import Scorer
from a2lctc.scorers.anchored import AnchoredScorer
from a2lctc.scorers.anchored_trainer import fit_and_calibrate, split_episodes
from a2lctc.selection import Candidate, count_span_votes, evaluate_candidate, train_candidates
from a2lctc.settings import Settings
from a2lctc.storage import Header, read_model, write_model
from a2lctc.vocabulary import TextFeatures, Vocabulary, build_index, list_actions, list_details

PRETRAINED = Path(__file__).parent / "pretrained"

Validation = tuple[Sequence[Episode], Callable[[list[list[Subtask]]], float]]
"""Validation episodes, and a function that scores their alignments (higher is better)."""


class Aligner:
    def __init__(self, settings: Settings, vocabulary: Vocabulary) -> None:
        """Create an untrained aligner. Callers use `fit`, `load` or `pretrained` instead."""
        self.settings, self.vocabulary = settings, vocabulary
        self.history: list[float] = []
        """Log-likelihood per action at each step of `fit`."""
        self.candidates: list[Candidate] = []
        """The models that `fit` compared, with the selected one first. They are not saved."""
        self._encoding_cache: EncodingCache | None = None
        """The encoding of the training episodes, which are usually aligned next."""
        self._calibration: Calibration | None = None
        self._scorer = _get_scorer_class(settings)(vocabulary, settings) if settings.learns else None

    @classmethod
    def fit(
        cls,
        episodes: Sequence[Episode],
        settings: Settings | None = None,
        *,
        kinds: Mapping[str, str] | None = None,
        validation: Validation | None = None,
        start: "Aligner | None" = None,
    ) -> "Aligner":
        """Train on unlabelled `episodes`. `kinds` maps each action to a category, such as navigation.

        a2lctc-plus selects the categories and the run merging unless they are given. With `start` it
        fine-tunes that model and keeps its actions, categories and run merging. Only the published method
        reads `validation`, for early stopping.
        """
        settings = (settings or Settings()).validate()
        kinds = {str(action): str(category) for action, category in (kinds or {}).items()}
        if settings.method == "kind" and not kinds:
            raise AlignmentError("method='kind' requires `kinds`, the category of each action")
        if start and (reason := start.find_start_incompatibility(episodes, settings, kinds)):
            raise AlignmentError(f"the `start` model is incompatible: {reason}")
        texts = list(dict.fromkeys(iterate_phrase_texts(episodes))) if settings.learns else []
        features = TextFeatures(texts, settings.learns and _get_scorer_class(settings).uses_bigrams)
        is_plus = settings.method == "a2lctc-plus"
        vocabulary = Vocabulary(
            features=features.get_most_frequent(settings.plus.max_features if is_plus else None),
            actions=list_actions(episodes, kinds),
            merges_runs=len(set(kinds.values())) > 1 if settings.merge_runs is None else settings.merge_runs,
            details=list_details(episodes),
            categories=kinds,
        )
        aligner = cls(settings, start.vocabulary.extend(vocabulary) if start else vocabulary)
        aligner._encoding_cache = EncodingCache(
            build_index(texts), features.encode_texts(aligner.vocabulary.features), {}
        )
        if is_plus:
            aligner._train_plus(episodes, start)
        elif settings.learns:
            aligner._train_published(episodes, validation)
        return aligner

    def find_start_incompatibility(
        self, episodes: Sequence[Episode], settings: Settings, kinds: Mapping[str, str] | None = None
    ) -> str | None:
        """Return the reason why `fit` with these arguments cannot start from this model, or None."""
        current, vocabulary = self.settings, self.vocabulary
        if {current.method, settings.method} != {"a2lctc-plus"}:
            return f"methods are {current.method} and {settings.method}; expected a2lctc-plus"
        has_same_penalty_type = (current.category_penalty is None) == (settings.category_penalty is None)
        if current.plus.size != settings.plus.size or not has_same_penalty_type:
            return (
                f"it has size={current.plus.size} and kind_penalty={current.kind_penalty}, "
                f"but settings has size={settings.plus.size} and kind_penalty={settings.kind_penalty}"
            )
        if settings.merge_runs not in (None, vocabulary.merges_runs):
            return f"it has merge_runs={vocabulary.merges_runs}, but settings has {settings.merge_runs}"
        used_actions = {action for episode in episodes for action in episode.actions}
        if unknown := used_actions - set(vocabulary.actions):
            return f"its vocabulary lacks the action {min(unknown)!r}"
        if kinds and not is_same_partition(kinds, vocabulary.categories):
            return f"`kinds` partitions the actions differently from its categories, {vocabulary.categories}"
        return None

    def _train_plus(self, episodes: Sequence[Episode], start: "Aligner | None") -> None:
        settings, corpus, votes = self.settings, self._encode_episodes(episodes), None
        split = split_episodes(corpus, settings.seed)
        training, held_out = ([episodes[index] for index in indices] for indices in split)
        has_fixed_categories = self.vocabulary.categories or settings.category_penalty == 0
        if training and not start and (settings.merge_runs is None or not has_fixed_categories):
            candidates = train_candidates(training, held_out, self.vocabulary, settings)
            self.candidates = sorted(candidates, key=lambda candidate: -candidate.score)
            self.vocabulary = self.candidates[0].vocabulary
            corpus, votes = (
                self._encode_episodes(episodes),
                count_span_votes(self.candidates, split[1].tolist()),
            )
        scorer = AnchoredScorer(self.vocabulary, settings)
        calibration_model = AnchoredScorer(self.vocabulary, replace(settings, seed=settings.seed + 1))
        for model in (scorer, calibration_model) if self.candidates else ():
            model.copy_weights(self.candidates[0].scorer)
        self._scorer, self._encoding_cache = scorer, corpus.cache
        start_scorer = cast(AnchoredScorer | None, start and start._scorer)
        with scorer.one_thread():
            self.history, self._calibration = fit_and_calibrate(
                scorer, calibration_model, corpus, settings.seed, split, start_scorer, votes
            )

    def _train_published(self, episodes: Sequence[Episode], validation: Validation | None) -> None:
        from a2lctc.scorers.published import PublishedScorer, fit_published

        scorer, corpus = cast(PublishedScorer, self._scorer), self._encode_episodes(episodes)
        self._encoding_cache = corpus.cache
        validate = (lambda: validation[1](self.align(validation[0]))) if validation else None
        with scorer.one_thread():
            self.history = fit_published(scorer, corpus, self.vocabulary, self.settings.seed, validate)

    def compute_selection_score(self, held_out: Sequence[Episode]) -> float:
        """Return the criterion of model selection on `held_out`, in nats per episode. Higher is better."""
        if not isinstance(self._scorer, AnchoredScorer):
            raise AlignmentError(f"method={self.settings.method!r} has no likelihood; expected a2lctc-plus")
        return evaluate_candidate(self.vocabulary, self._scorer, held_out).score

    def align(
        self, episodes: Sequence[Episode], *, within: Sequence[Sequence[Span]] | None = None
    ) -> list[list[Subtask]]:
        """Return each episode's sub-tasks, which are contiguous and cover every action once.

        `within` restricts each step of each episode to a known action span.
        """
        return [explanation.subtasks for explanation in self.explain(episodes, within=within)]

    def explain(
        self, episodes: Sequence[Episode], *, within: Sequence[Sequence[Span]] | None = None
    ) -> list[Explanation]:
        """Return each episode's sub-tasks, as `align` does, together with its `fit`."""
        return list(self.iterate_explanations(episodes, within=within))

    def iterate_explanations(
        self, episodes: Sequence[Episode], *, within: Sequence[Sequence[Span]] | None = None
    ) -> Iterator[Explanation]:
        """Validate the input immediately, then yield the results of `explain` lazily."""
        if self._scorer is None and within is None:
            return (Explanation(subtasks, None) for subtasks in self._align_without_text(episodes))
        scorer = self._require_scorer("`within`")
        if within is not None and len(within) != len(episodes):
            raise AlignmentError(
                f"`within` has {len(within)} entries; expected {len(episodes)}, one per episode"
            )
        constraints = None if within is None else list(map(_get_phrase_constraints, episodes, within))
        corpus = self._encode_episodes(episodes, constraints)
        return (
            Explanation(
                _build_subtasks(episodes[index], corpus.token_boundaries[index], boundaries, confidences), fit
            )
            for index, boundaries, confidences, fit in decode(scorer, corpus, constraints, self._calibration)
        )

    def _encode_episodes(
        self, episodes: Sequence[Episode], constraints: Sequence[Sequence[Span]] | None = None
    ) -> EncodedCorpus:
        use_bigrams = _get_scorer_class(self.settings).uses_bigrams
        return EncodedCorpus(episodes, self.vocabulary, use_bigrams, self._encoding_cache, constraints)

    def ownership(self, episode: Episode) -> FloatArray:
        """Return the posterior probability that each action belongs to each phrase, [phrases, actions]."""
        scorer = self._require_scorer("`ownership`")
        corpus = EncodedCorpus([episode], self.vocabulary, scorer.uses_bigrams)
        with scorer.one_thread():
            (ownership,) = compute_ownership(scorer, next(corpus.iterate_batches(1)))
        lengths = np.diff(corpus.token_boundaries[0])
        return ownership[:, : len(lengths)].repeat(lengths, axis=1)

    def _require_scorer(self, operation: str) -> Scorer:
        if self._scorer is None:
            raise AlignmentError(
                f"{operation} requires a learned method, but method={self.settings.method!r}"
            )
        return self._scorer

    def _align_without_text(self, episodes: Sequence[Episode]) -> list[list[Subtask]]:
        action_boundaries = [
            find_token_boundaries(episode, self.vocabulary.merges_runs) for episode in episodes
        ]
        tokens = [
            [episode.actions[index] for index in row[:-1]]
            for episode, row in zip(episodes, action_boundaries, strict=True)
        ]
        phrase_counts = [len(episode.phrases) for episode in episodes]
        if self.settings.method == "bpe":
            phrase_boundaries = baselines.split_by_byte_pairs(tokens, phrase_counts)
        elif self.settings.method == "kind":
            list_actions(episodes, categories := self.vocabulary.categories)
            phrase_boundaries = [
                baselines.split_by_category(
                    [categories[token] for token in row], [phrase.step for phrase in episode.phrases]
                )
                for episode, row in zip(episodes, tokens, strict=True)
            ]
        else:
            phrase_boundaries = list(map(baselines.split_uniformly, map(len, tokens), phrase_counts))
        confidences = ([None] * count for count in phrase_counts)
        return list(map(_build_subtasks, episodes, action_boundaries, phrase_boundaries, confidences))

    def save(self, directory: str | PathLike[str]) -> None:
        header = Header(self.settings, self.vocabulary, self._calibration)
        write_model(Path(directory), header, dict(self._scorer.arrays()) if self._scorer else {})

    @classmethod
    def load(cls, directory: str | PathLike[str]) -> "Aligner":
        header, weights = read_model(Path(directory))
        aligner = cls(header.settings, header.vocabulary)
        aligner._calibration = header.calibration
        arrays = aligner._scorer.arrays() if aligner._scorer else {}
        if _get_shapes(arrays) != _get_shapes(weights):
            raise AlignmentError(f"{directory}: the weight shapes do not match the settings in the header")
        for name, array in arrays.items():
            array[...] = weights[name]
        return aligner

    @staticmethod
    @cache
    def pretrained() -> "Aligner":
        """Load the bundled a2lctc-plus model, trained on ALFRED's training split and its twelve actions."""
        return Aligner.load(PRETRAINED)


def align(
    instruction: str | Sequence[str], actions: Sequence[str], objects: Sequence[str] = ()
) -> list[Subtask]:
    """Align one English instruction with ALFRED actions, using the bundled model."""
    return Aligner.pretrained().align([make_episode(instruction, actions, objects=objects)])[0]


def _get_scorer_class(settings: Settings) -> type[Scorer]:
    if settings.method == "a2lctc-plus":
        return AnchoredScorer
    from a2lctc.scorers.published import PublishedScorer  # Lazy: only this method needs torch.

    return PublishedScorer


def _get_shapes(arrays: Mapping[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in arrays.items()}


def _build_subtasks(
    episode: Episode, action_boundaries: list[int], boundaries: list[int], confidences: Sequence[float | None]
) -> list[Subtask]:
    spans = pairwise([action_boundaries[token] for token in boundaries])
    return [
        Subtask(phrase.text, phrase.step, phrase.chars, start, end, confidence)
        for phrase, (start, end), confidence in zip(episode.phrases, spans, confidences, strict=False)
    ]


def _get_phrase_constraints(episode: Episode, step_spans: Sequence[Span]) -> list[Span]:
    """Return the action span of each phrase's step. An empty step's actions go to the previous step."""
    steps = sorted({phrase.step for phrase in episode.phrases})
    if steps[-1] >= len(step_spans):
        raise AlignmentError(
            f"{episode.label} has {steps[-1] + 1} steps, but `within` has {len(step_spans)} spans"
        )
    boundaries = [0, *(step_spans[step][0] for step in steps[1:]), len(episode.actions)]
    if boundaries != sorted(boundaries):
        raise AlignmentError(
            f"{episode.label}: the boundaries from `within`, {boundaries}, are not ascending"
        )
    by_step = dict(zip(steps, pairwise(boundaries), strict=True))
    return [by_step[phrase.step] for phrase in episode.phrases]

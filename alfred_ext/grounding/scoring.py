"""Implementation of `alfred-ext ground evaluate`: score word models against held-out objects' labels."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from boltons.iterutils import bucketize
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

from alfred_ext.core.console import show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, to_optional_path
from alfred_ext.core.run_directory import check_run_directory, open_run_directory, write_metrics
from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.layout import TRAIN, VALIDATION_SPLITS
from alfred_ext.grounding.folders import read_objects
from alfred_ext.grounding.model import WordModel, learn_words
from alfred_ext.grounding.objects import DescribedObject, fingerprint_objects, stack_views, write_class_table
from alfred_ext.grounding.percepts import SMALL_SHADING, Perceiver
from alfred_ext.grounding.pickups import PickupReader
from alfred_ext.grounding.settings import NEGATIVE_SELECTORS, Settings
from alfred_ext.grounding.source import Source

MIN_PICKUP_COUNT = 8
_COMMAND = "ground evaluate"

Objects = Sequence[DescribedObject]


@dataclass(frozen=True)
class Trial:
    """The model of one seed, and the objects and words to score it on."""

    model: WordModel
    test_objects: Objects
    words: Sequence[str]
    has_label: Callable[[DescribedObject, str], bool]


def evaluate_words(
    source: Source,
    settings: Settings | None = None,
    *,
    num_seeds: int = 5,
    per_object: Sequence[int] = (),
    compare: bool = False,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Score word learning on unseen objects. Return `metrics.json`, plus the run directory under `run`."""
    settings, out = settings or Settings(), to_optional_path(out)
    options = {
        "learning": settings,
        "num_seeds": num_seeds,
        "per_object": list(per_object),
        "compare": compare,
    }
    record = source.to_run_settings() | options
    check_run_directory(_COMMAND, out, record, mode="overwrite" if overwrite else "repeat")
    if source.data and per_object:
        raise UserError("--per-object requires --descriptions")
    objects, test_splits, caveats = _read_evaluation_data(source, settings.seed)
    max_descriptions_by_condition = {"held_out": None} | {
        f"held_out_{count}_per_object": count for count in per_object
    }
    systems = [settings, *(_list_alternative_systems(settings) if compare else [])]
    metrics: dict[str, Any] = {}
    inputs = fingerprint_objects([*objects, *chain(*test_splits.values())])
    with (
        open_run_directory(
            _COMMAND, out, record, inputs=inputs, mode="overwrite" if overwrite else "repeat"
        ) as run_directory,
        show_progress("Scoring", len(systems)) as advance,
    ):
        for system in systems:
            if test_splits:
                trials_by_condition = _run_pickup_trials(objects, test_splits, system, num_seeds)
            else:
                trials_by_condition = {
                    name: run_held_out_trials(objects, system, num_seeds, max_descriptions)
                    for name, max_descriptions in max_descriptions_by_condition.items()
                }
            for condition, trials in trials_by_condition.items():
                scores = summarize_trials(trials)
                if system is settings:
                    metrics[condition] = scores | {"systems": {}}
                    _write_test_class_table(run_directory / condition, trials)
                metrics[condition]["systems"][f"{system.negatives}, {system.classifier}"] = scores
            advance(1)
        write_metrics(run_directory, metrics | {"caveats": caveats})
    return metrics | {"caveats": caveats, "run": run_directory}


def _read_evaluation_data(source: Source, seed: int) -> tuple[Objects, dict[str, Objects], list[str]]:
    """Return the described objects, the test objects by split (empty for a table), and the caveats."""
    if not source.data:
        if not (source.descriptions and source.truth):
            raise UserError("evaluation requires --truth, a CSV file with the columns object and category")
        perceiver = Perceiver.for_images(source.resnet)
        return read_objects(source.descriptions, source.images, source.truth, perceiver), {}, []
    corpus = read_corpus(source.data, source.splits, [TRAIN, *VALIDATION_SPLITS])
    if not (splits := [split for split in VALIDATION_SPLITS if split in corpus.episodes]):
        raise UserError(
            f"--data {corpus.root} has no validation split, expected {' or '.join(VALIDATION_SPLITS)}"
        )
    reader = PickupReader(corpus, Perceiver.for_images(source.resnet, SMALL_SHADING))
    objects = reader.described(TRAIN, source.segments, seed)
    return objects, {split: reader.read_test_objects(split) for split in splits}, reader.caveats


def _list_alternative_systems(settings: Settings) -> list[Settings]:
    """List the other selector and classifier pairs. Logistic regression does not support graded targets."""
    return [
        msgspec.structs.replace(settings, negatives=selector, classifier=classifier)
        for classifier in ("kernel", "logistic")
        for selector in NEGATIVE_SELECTORS
        if (classifier, selector) not in (("logistic", "graded"), (settings.classifier, settings.negatives))
    ]


def split_objects(
    objects: Objects, seed: int, max_descriptions: int | None = None
) -> tuple[Objects, Objects]:
    """Return training objects, with at most `max_descriptions` each, and one test object per category."""
    generator, groups = np.random.default_rng(seed), bucketize(objects, lambda item: item.classes[0]).values()
    test_objects = [group[generator.integers(len(group))] for group in groups if len(group) > 1]
    if len(test_objects) < 2:
        raise UserError(
            f"--truth has {len(test_objects)} categories with several objects, expected at least 2"
        )

    def sample_descriptions(item: DescribedObject) -> DescribedObject:
        indices = sorted(generator.permutation(len(item.descriptions))[:max_descriptions])
        return replace(item, descriptions=tuple(item.descriptions[index] for index in indices))

    return [sample_descriptions(item) for item in objects if item not in test_objects], test_objects


def run_held_out_trials(
    objects: Objects, settings: Settings, seed_count: int, max_descriptions: int | None = None
) -> list[Trial]:
    """Train on one random split per seed. The scored words are the class names of the test objects."""
    trials = []
    for seed in range(settings.seed, settings.seed + seed_count):
        training_objects, test_objects = split_objects(objects, seed, max_descriptions)
        words = sorted({name for item in test_objects for name in item.classes})
        model = _train_on_words(training_objects, settings, words, seed)
        trials.append(Trial(model, test_objects, words, lambda item, word: word in item.classes))
    return trials


def _run_pickup_trials(
    training_objects: Objects, test_splits: Mapping[str, Objects], settings: Settings, seed_count: int
) -> dict[str, list[Trial]]:
    """Train one model per seed. The scored words are each split's frequent one-word object types."""
    words = {split: _list_frequent_types(split, objects) for split, objects in test_splits.items()}
    all_words, seeds = sorted(set(chain(*words.values()))), range(settings.seed, settings.seed + seed_count)
    models = [_train_on_words(training_objects, settings, all_words, seed) for seed in seeds]
    return {
        split: [Trial(model, objects, words[split], _has_type) for model in models]
        for split, objects in test_splits.items()
    }


def _train_on_words(objects: Objects, settings: Settings, words: Sequence[str], seed: int) -> WordModel:
    # Words are selected and fitted independently, so omitting the unscored ones changes no score.
    return learn_words(objects, msgspec.structs.replace(settings, words=tuple(words), seed=seed))


def _split_type_name(item: DescribedObject) -> list[str]:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", item.classes[0]).casefold().split()


def _has_type(item: DescribedObject, word: str) -> bool:
    """Match the last word of the type: ButterKnife matches "knife", and AppleSliced not "apple"."""
    return _split_type_name(item)[-1:] == [word]


def _list_frequent_types(split: str, objects: Objects) -> list[str]:
    pickup_counts = Counter(
        word for item in objects for word in _split_type_name(item)[-1:] * item.view_count
    )
    one_word_types = {words[0] for words in map(_split_type_name, objects) if len(words) == 1}
    if not (
        frequent_types := sorted(word for word in one_word_types if pickup_counts[word] >= MIN_PICKUP_COUNT)
    ):
        raise UserError(f"{split} is too small to score: no object type has {MIN_PICKUP_COUNT} pickups")
    return frequent_types


def summarize_trials(trials: Sequence[Trial]) -> dict[str, Any]:
    """Average percentages over learned words, then seeds. `f1_all_words` scores unlearned words as 0."""
    trial_scores = [_score_trial(trial) for trial in trials]
    trial_means = [_average_rows(list(scores.values())) for scores in trial_scores]
    learned_counts = np.array([len(scores) for scores in trial_scores])
    expected_counts = np.array([len(trial.words) for trial in trials])
    f1_scores = np.array([means["f1"] for means in trial_means])
    return {
        **_average_rows(trial_means),
        "f1_deviation": float(f1_scores.std()),
        "f1_all_words": float((f1_scores * learned_counts / expected_counts).mean()),
        "words_learned": float(learned_counts.mean()),
        "words_wanted": float(expected_counts.mean()),
        "words": {
            word: _average_rows([scores[word] for scores in trial_scores if word in scores])
            for word in sorted(set(chain(*trial_scores)))
        },
    }


def _average_rows(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}


def _score_trial(trial: Trial) -> dict[str, dict[str, float]]:
    percepts, object_indices = stack_views(trial.test_objects)
    model, scores = trial.model, {}
    for word, probabilities in zip(model.words, model.compute_probabilities(percepts).T, strict=True):
        labels = np.array([trial.has_label(item, word.text) for item in trial.test_objects])[object_indices]
        if word.text in trial.words and not labels.all():
            is_false_negative = [trial.has_label(model.objects[index], word.text) for index in word.negatives]
            scores[word.text] = {
                "f1": 100 * f1_score(labels, probabilities > 0.5),
                "average_precision": 100 * average_precision_score(labels, probabilities),
                "auc": 100 * roc_auc_score(labels, probabilities),
                "false_negatives": 100 * np.mean(is_false_negative),
            }
    if not scores:
        raise UserError("nothing to score: no learned word has both positive and negative test objects")
    return scores


def _write_test_class_table(directory: Path, trials: Sequence[Trial]) -> None:
    """Write the word-by-class table over the test objects of all `trials`."""
    words = sorted({word for trial in trials for word in trial.model.vocabulary if word in trial.words})
    objects, rows = [], []
    for trial in trials:
        for item in trial.test_objects:
            means = trial.model.compute_probabilities(item.percepts).mean(axis=0)
            means_by_word = dict(zip(trial.model.vocabulary, means, strict=True))
            objects.append(item)
            rows.append([means_by_word.get(word, np.nan) for word in words])
    write_class_table(directory, words, objects, np.array(rows))

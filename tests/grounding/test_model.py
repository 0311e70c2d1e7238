from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import f1_score

from alfred_ext.grounding import classifiers
from alfred_ext.grounding.folders import read_descriptions, read_objects
from alfred_ext.grounding.model import learn_words
from alfred_ext.grounding.objects import stack_views
from alfred_ext.grounding.scoring import run_held_out_trials, split_objects, summarize_trials
from alfred_ext.grounding.settings import Settings
from alfred_ext.grounding.storage import load_model, save_model
from alfred_ext.grounding.words import build_documents, select_words


def test_closed_form_equals_leave_one_object_out_refit():
    generator = np.random.default_rng(0)
    object_indices = np.array([0, 0, 0, 1, 2, 2, 3, 3, 3, 3])
    basis, targets = generator.normal(size=(10, 6)), generator.random((4, 2))[object_indices]
    group_variances = np.array([0.3, 0.1, 0.02, 0.2])[object_indices]
    covariance = (
        basis @ basis.T
        + classifiers._VIEW_NOISE_VARIANCE * np.eye(10)
        + (object_indices[:, None] == object_indices) * group_variances
    )
    weights, held_out_predictions = classifiers.fit_grouped_ridge(
        basis, targets, object_indices, group_variances
    )
    np.testing.assert_allclose(weights, basis.T @ np.linalg.solve(covariance, targets))
    for object_index in range(4):
        is_training = object_indices != object_index
        refitted_predictions = (
            basis[~is_training]
            @ basis[is_training].T
            @ np.linalg.solve(covariance[is_training][:, is_training], targets[is_training])
        )
        np.testing.assert_allclose(held_out_predictions[~is_training], refitted_predictions)


@pytest.mark.parametrize("settings", [Settings(), Settings(negatives="all", classifier="logistic")])
def test_model_generalizes_to_unseen_combination_and_round_trips(
    toy_objects, toy_dataset, tmp_path, settings
):
    model = learn_words(toy_objects, settings)
    image = toy_dataset.draw_shape(tmp_path / "new.png", "blue", "triangle")
    (probabilities,) = model.predict([image])
    assert {
        word for word, probability in zip(model.vocabulary, probabilities, strict=True) if probability > 0.5
    } == {"blue", "triangle"}
    percept_types = {word.text: word.percept_type for word in model.words}
    assert (percept_types["red"], percept_types["square"]) == ("colour", "shape")
    save_model(model, tmp_path)
    np.testing.assert_allclose(load_model(tmp_path).predict([image])[0], probabilities, atol=1e-5)


def test_model_learns_with_fewer_landmarks_than_views(toy_objects, monkeypatch):
    monkeypatch.setattr(classifiers, "_MAX_LANDMARKS", 20)
    model = learn_words(toy_objects)
    assert len(model.parameters["shape.weights"]) == 20
    assert min(word.agreement for word in model.words) > 90


def test_training_ignores_names_and_class_labels(toy_objects):
    percepts, _ = stack_views(toy_objects)
    unlabelled_objects = [
        replace(item, name=str(index), classes=()) for index, item in enumerate(toy_objects)
    ]
    expected = learn_words(toy_objects).compute_probabilities(percepts)
    np.testing.assert_array_equal(learn_words(unlabelled_objects).compute_probabilities(percepts), expected)


def test_split_is_disjoint_and_limits_descriptions(toy_objects):
    training_objects, test_objects = split_objects(toy_objects, seed=1, max_descriptions=2)
    assert sorted(item.classes[0] for item in test_objects) == ["disc", "square", "triangle"]
    assert sorted(item.name for item in [*training_objects, *test_objects]) == [
        item.name for item in toy_objects
    ]
    assert {len(item.descriptions) for item in training_objects} == {2}


def test_summary_f1_equals_macro_f1_of_predictions(toy_objects):
    (trial,) = run_held_out_trials(toy_objects, Settings(negatives="random"), seed_count=1)
    percepts, object_indices = stack_views(trial.test_objects)
    labels = np.array(
        [
            [word in trial.test_objects[object_index].name for word in trial.model.vocabulary]
            for object_index in object_indices
        ]
    )
    expected = f1_score(labels, trial.model.compute_probabilities(percepts) > 0.5, average="macro")
    assert summarize_trials([trial])["f1"] == pytest.approx(100 * expected)


def test_summary_counts_false_negatives(toy_objects):
    objects_with_omitted_colour = [
        replace(item, descriptions=("a disc",)) if item.name == "red_disc" else item for item in toy_objects
    ]
    (trial,) = run_held_out_trials(toy_objects, Settings(), seed_count=1)
    trial = replace(
        trial, model=learn_words(objects_with_omitted_colour), test_objects=toy_objects, words=["red"]
    )
    assert summarize_trials([trial])["false_negatives"] == pytest.approx(100 / 9)


def test_published_threshold_selects_published_word_count(umbc72):
    documents = build_documents(list(read_descriptions(umbc72 / "descriptions.csv").values()))
    assert len(select_words(documents, Settings(min_tfidf=50))[0]) == 25


def test_held_out_scores_on_umbc72(umbc72):
    objects = read_objects(umbc72 / "descriptions.csv", umbc72 / "images", umbc72 / "truth.csv")
    scores = summarize_trials(run_held_out_trials(objects, Settings(), seed_count=5))
    assert scores["f1_all_words"] >= 88
    assert scores["average_precision"] >= 92
    assert (
        summarize_trials(run_held_out_trials(objects, Settings(), seed_count=5, max_descriptions=3))["f1"]
        >= 78
    )

"""Per-word classifiers over percepts.

`kernel`, the default, fits a Gaussian-process regression per percept type and blends them per word. Words
with the same training objects share one factorization, and leave-one-object-out has a closed form. A Nystroem
approximation on at most `_MAX_LANDMARKS` views makes the time linear in the remaining views.

`logistic`, the published classifier, fits a logistic regression per word and percept type and keeps the best.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from boltons.iterutils import bucketize
from numpy.typing import NDArray
from scipy.linalg import cholesky, solve_triangular
from scipy.spatial.distance import cdist
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from alfred_ext.grounding.percepts import COLOUR, SILHOUETTE, Percepts, group_blocks_by_type

_MAX_LANDMARKS = 2500
_VIEW_NOISE_VARIANCE = 0.1
_DESCRIPTION_NOISE_VARIANCE = 0.3
"""Variance of a target estimated from one description. All views of the object share this error."""
_BLEND_EXPONENT = 6
"""A percept type's blend weight is inversely proportional to this power of its held-out error."""
_PERCEPT_TYPE_PRIOR = {"shape": 2.0, "colour": 1.0, "object": 1.0}
"""Breaks ties, as with a single red cube, in favour of shape, which most words denote."""
_LOGIT_SCALE = 8
_JITTER = 1e-3
_FOLD_COUNT = 3

Matrix = NDArray[np.float32]
Parameters = dict[str, NDArray]


@dataclass(frozen=True)
class TrainingSet:
    percepts: Percepts
    object_indices: NDArray[np.intp]
    """[views], ascending."""
    description_counts: NDArray[np.intp]
    """[objects]"""
    targets: Matrix
    """[objects, words], in [0, 1]. NaN where the object is neither a positive nor a selected negative."""
    is_positive: NDArray[np.bool_]
    """[objects, words]"""


class FitResult(NamedTuple):
    parameters: Parameters
    held_out_logits: Matrix
    """[views, words], each from a classifier trained without that view's object."""
    percept_types: list[str]
    """The most predictive percept type of each word."""


class Classifier(NamedTuple):
    fit: Callable[[TrainingSet, int], FitResult]
    compute_logits: Callable[[Parameters, Percepts], Matrix]


def _fit_kernel_classifier(data: TrainingSet, seed: int) -> FitResult:
    landmarks = np.sort(np.random.default_rng(seed).permutation(len(data.object_indices))[:_MAX_LANDMARKS])
    parameters: Parameters = {}
    distances = {}
    for block, values in data.percepts.items():
        distance = _compute_distances(block, values, values[landmarks]).astype(np.float32)
        length_scale = np.array([max(distance.mean(), 1e-6)], np.float32)
        parameters |= {f"{block}.landmarks": values[landmarks], f"{block}.unit": length_scale}
        distances[block] = np.divide(distance, length_scale, out=distance)

    blocks_by_type = group_blocks_by_type(data.percepts)
    regressions = [
        _fit_gaussian_process(_compute_kernel(distances, block_weights), landmarks, data)
        for block_weights in blocks_by_type.values()
    ]
    weights, fitted_scores, held_out_scores = map(np.stack, zip(*regressions, strict=True))

    percept_types, targets = list(blocks_by_type), data.targets[data.object_indices]
    errors = np.nansum((held_out_scores.clip(0, 1) - targets) ** 2, axis=1) + 1e-9
    priors = [[_PERCEPT_TYPE_PRIOR[name]] for name in percept_types]
    blend_weights = (errors.min(axis=0) / errors) ** _BLEND_EXPONENT * priors
    blend_weights = (blend_weights / blend_weights.sum(axis=0))[:, None].astype(np.float32)
    # An unseen positive scores between a fitted and a held-out one. The decision threshold is half of that.
    scores = (blend_weights * (fitted_scores + held_out_scores) / 2).sum(axis=0)
    mean_positive_score = np.nansum(scores * targets, axis=0) / np.nansum(targets, axis=0)
    blend_weights *= _LOGIT_SCALE / np.maximum(mean_positive_score, 0.02)

    parameters |= zip((f"{name}.weights" for name in percept_types), blend_weights * weights, strict=True)
    best_types = [percept_types[index] for index in blend_weights[:, 0].argmax(axis=0)]
    return FitResult(parameters, (blend_weights * held_out_scores).sum(axis=0) - _LOGIT_SCALE / 2, best_types)


def _compute_kernel_logits(parameters: Parameters, percepts: Percepts) -> Matrix:
    distances = {}
    for block, values in percepts.items():
        distance = _compute_distances(block, values, parameters[f"{block}.landmarks"])
        distances[block] = (distance / parameters[f"{block}.unit"]).astype(np.float32)
    scores = [
        _compute_kernel(distances, block_weights) @ parameters[f"{percept_type}.weights"]
        for percept_type, block_weights in group_blocks_by_type(percepts).items()
    ]
    return np.sum(scores, axis=0) - _LOGIT_SCALE / 2


def _compute_distances(block: str, values: Matrix, landmarks: Matrix) -> NDArray:
    """Return [views, landmarks]: L1 distance for descriptors, and cosine distance for ResNet features."""
    if block in (SILHOUETTE, COLOUR):
        scale = landmarks.std(axis=0) + 0.01 if block == SILHOUETTE else 1
        return cdist(values / scale, landmarks / scale, "cityblock")
    roots = [np.sqrt(np.abs(matrix)) for matrix in (values, landmarks)]
    centred_roots = [matrix - roots[1].mean(axis=0) for matrix in roots]
    unit_values, unit_landmarks = (
        matrix / (np.linalg.norm(matrix, axis=1, keepdims=True) + 1e-6) for matrix in centred_roots
    )
    return 1 - unit_values @ unit_landmarks.T


def _compute_kernel(distances: dict[str, Matrix], block_weights: dict[str, float]) -> Matrix:
    total_weight = sum(block_weights.values())
    return np.exp(-sum(distances[block] * (weight / total_weight) for block, weight in block_weights.items()))


def _fit_gaussian_process(
    kernel: Matrix, landmarks: NDArray[np.intp], data: TrainingSet
) -> tuple[Matrix, Matrix, Matrix]:
    """Return the weights, [landmarks, words], and the fitted and held-out predictions, [views, words]."""
    cholesky_factor = cholesky(
        kernel[landmarks] + _JITTER * np.eye(len(landmarks), dtype=np.float32), lower=True
    )
    basis = solve_triangular(cholesky_factor, kernel.T, lower=True).T
    has_target = ~np.isnan(data.targets)
    word_count = has_target.shape[1]
    word_groups = bucketize(range(word_count), lambda word_index: has_target[:, word_index].tobytes())

    weights = np.zeros((len(landmarks), word_count), np.float32)
    held_out_scores = np.zeros((len(basis), word_count), np.float32)
    for words in map(np.array, word_groups.values()):
        views = np.flatnonzero(has_target[data.object_indices, words[0]])
        objects = data.object_indices[views]
        variances = _DESCRIPTION_NOISE_VARIANCE / np.maximum(data.description_counts[objects], 1)
        targets = data.targets[np.ix_(objects, words)]
        weights[:, words], predictions = fit_grouped_ridge(basis[views], targets, objects, variances)
        held_out_scores[:, words] = basis @ weights[:, words]
        held_out_scores[np.ix_(views, words)] = predictions
    return solve_triangular(cholesky_factor.T, weights), basis @ weights, held_out_scores


def fit_grouped_ridge(
    basis: Matrix, targets: Matrix, group_indices: NDArray[np.intp], group_variances: NDArray
) -> tuple[Matrix, Matrix]:
    """Fit Bayesian linear regression with a unit prior. Return weights and leave-one-group-out predictions.

    A row's noise has the variance `_VIEW_NOISE_VARIANCE`, plus `group_variances` shared within its group.
    """
    groups = np.split(np.arange(len(group_indices)), np.flatnonzero(np.diff(group_indices)) + 1)
    noise_scale = _VIEW_NOISE_VARIANCE**0.5
    whitened_basis, whitened_targets = basis / noise_scale, targets / noise_scale
    shrinkages = [
        (1 + len(rows) * float(group_variances[rows[0]]) / _VIEW_NOISE_VARIANCE) ** -0.5 for rows in groups
    ]
    for rows, shrinkage in zip(groups, shrinkages, strict=True):
        for matrix in (whitened_basis, whitened_targets):
            matrix[rows] -= (1 - shrinkage) * matrix[rows].mean(axis=0)

    precision = whitened_basis.T @ whitened_basis + np.eye(basis.shape[1], dtype=basis.dtype)
    cholesky_factor = cholesky(precision, lower=True)
    projected_basis = solve_triangular(cholesky_factor, whitened_basis.T, lower=True).T
    coefficients = projected_basis.T @ whitened_targets
    residuals = whitened_targets - projected_basis @ coefficients
    for rows, shrinkage in zip(groups, shrinkages, strict=True):
        held_out_residuals = np.linalg.solve(
            np.eye(len(rows)) - projected_basis[rows] @ projected_basis[rows].T, residuals[rows]
        )
        residuals[rows] = held_out_residuals + (1 / shrinkage - 1) * held_out_residuals.mean(axis=0)
    return solve_triangular(cholesky_factor.T, coefficients), targets - residuals * noise_scale


def _fit_logistic_classifier(data: TrainingSet, seed: int) -> FitResult:
    features, column_blocks = _stack_blocks(data.percepts)
    mean, scale = features.mean(axis=0), features.std(axis=0) + 0.01
    features = (features - mean) / scale
    columns_by_type = {
        name: np.isin(column_blocks, list(blocks))
        for name, blocks in group_blocks_by_type(data.percepts).items()
    }
    word_count = data.targets.shape[1]
    weights, biases = np.zeros((len(column_blocks), word_count)), np.zeros(word_count)
    held_out_logits, best_types = np.zeros((len(features), word_count), np.float32), []
    for word_index in range(word_count):
        folds = _assign_folds(~np.isnan(data.targets[:, word_index]), data.is_positive[:, word_index], seed)
        folds, labels = folds[data.object_indices], data.is_positive[data.object_indices, word_index]
        has_target = folds >= 0
        logits = {
            name: _cross_validate(features[:, columns], labels, folds)
            for name, columns in columns_by_type.items()
        }
        best_type = min(
            logits, key=lambda name: _compute_brier_score(logits[name][has_target], labels[has_target])
        )
        columns = columns_by_type[best_type]
        weights[columns, word_index], biases[word_index] = _fit_logistic_regression(
            features[has_target][:, columns], labels[has_target]
        )
        held_out_logits[:, word_index] = np.where(
            has_target, logits[best_type], features @ weights[:, word_index] + biases[word_index]
        )
        best_types.append(best_type)
    weights /= scale[:, None]
    return FitResult({"weights": weights, "biases": biases - mean @ weights}, held_out_logits, best_types)


def _compute_logistic_logits(parameters: Parameters, percepts: Percepts) -> Matrix:
    return (_stack_blocks(percepts)[0] @ parameters["weights"] + parameters["biases"]).astype(np.float32)


def _stack_blocks(percepts: Percepts) -> tuple[NDArray[np.float64], NDArray[np.str_]]:
    """Return all blocks concatenated by column, and the block name of each column."""
    blocks = sorted(percepts)
    features = np.hstack([percepts[block] for block in blocks], dtype=np.float64)
    return features, np.repeat(blocks, [percepts[block].shape[1] for block in blocks])


def _assign_folds(has_target: NDArray[np.bool_], labels: NDArray[np.bool_], seed: int) -> NDArray[np.intp]:
    """Return each object's fold, stratified by `labels`, or -1 if it has no target."""
    folds, generator = np.full(len(has_target), -1), np.random.default_rng(seed)
    for stratum in (labels, has_target & ~labels):
        folds[stratum] = generator.permutation(stratum.sum()) % _FOLD_COUNT
    return folds


def _cross_validate(features: NDArray, labels: NDArray[np.bool_], folds: NDArray[np.intp]) -> NDArray:
    """Return out-of-fold logits, which are 0 for a fold whose training rows have a single label."""
    logits = np.zeros(len(features))
    for fold in range(_FOLD_COUNT):
        is_training = (folds >= 0) & (folds != fold)
        if len(set(labels[is_training])) == 2:
            weights, bias = _fit_logistic_regression(features[is_training], labels[is_training])
            logits[folds == fold] = features[folds == fold] @ weights + bias
    return logits


def _fit_logistic_regression(features: NDArray, labels: NDArray[np.bool_]) -> tuple[NDArray, float]:
    model = LogisticRegression(class_weight="balanced", max_iter=1000).fit(features, labels)
    return model.coef_[0], model.intercept_[0]


def _compute_brier_score(logits: NDArray, labels: NDArray[np.bool_]) -> float:
    """Return the class-balanced Brier score."""
    squared_errors = (expit(logits) - labels) ** 2
    return squared_errors[labels].mean() + squared_errors[~labels].mean()


CLASSIFIERS = {
    "kernel": Classifier(_fit_kernel_classifier, _compute_kernel_logits),
    "logistic": Classifier(_fit_logistic_classifier, _compute_logistic_logits),
}

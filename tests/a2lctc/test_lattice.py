from itertools import combinations_with_replacement, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from a2lctc.lattice import Scores, compute_span_probabilities, find_best_path, forward_backward


def make_random_scores(seed, batch, phrases, actions, skips=True):
    rng = np.random.default_rng(seed)
    skip = rng.normal(size=(batch, phrases)) if skips else np.full((batch, phrases), -np.inf)
    return Scores(*(2 * rng.normal(size=(batch, phrases, actions)) for _ in range(3)), skip)


def enumerate_paths(tensors, phrases, actions):
    enter, stay, leave, skip = (array[0] for array in tensors)
    paths = [(0, *cuts, actions) for cuts in combinations_with_replacement(range(actions + 1), phrases - 1)]
    scores = [
        sum(
            skip[i] if start == end else enter[i, start] + stay[i, start + 1 : end].sum() + leave[i, end - 1]
            for i, (start, end) in enumerate(pairwise(path))
        )
        for path in paths
    ]
    return paths, torch.stack(scores)


@given(st.integers(0, 1000), st.integers(1, 4), st.integers(1, 6), st.booleans())
def test_total_gradient_and_best_path_equal_enumeration(seed, phrases, actions, skips):
    scores = make_random_scores(seed, 1, phrases + 1, actions + 2, skips or phrases > actions)
    tensors = [torch.tensor(array, requires_grad=True) for array in scores]
    paths, path_scores = enumerate_paths(tensors, phrases, actions)
    expected = path_scores.logsumexp(0)
    gradients = torch.autograd.grad(expected, tensors, materialize_grads=True)
    lengths = np.array([phrases]), np.array([actions])

    total, posteriors = forward_backward(scores, *lengths)
    best, boundaries = find_best_path(scores, *lengths)

    assert total[0] == pytest.approx(expected.item())
    for posterior, gradient in zip(posteriors, gradients, strict=True):
        np.testing.assert_allclose(posterior, gradient, atol=1e-12)
    assert best[0] == pytest.approx(path_scores.max().item())
    assert tuple(boundaries[0, : phrases + 1]) == paths[path_scores.argmax()]


@given(st.integers(0, 1000), st.integers(1, 2), st.integers(1, 2), st.integers(1, 5))
def test_span_probabilities_equal_enumeration(seed, spans, rows, actions):
    scores = make_random_scores(seed, 1, spans * rows, actions)
    paths, path_scores = enumerate_paths([torch.tensor(array) for array in scores], spans * rows, actions)
    weights, edges = path_scores.softmax(0).numpy(), np.array(paths)[:, ::rows]
    queried = edges[seed % len(edges)]
    posteriors = forward_backward(scores, np.array([spans * rows]), np.array([actions]))[1]
    actual = compute_span_probabilities(posteriors, queried[None], np.array([spans]), rows)[0]
    expected = [weights[(edges[:, i : i + 2] == queried[i : i + 2]).all(1)].sum() for i in range(spans)]
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_equals_ctc_loss_with_an_impossible_blank():
    logits = torch.randn(3, 7, 30, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    logits.requires_grad_()
    phrases, actions = torch.tensor([7, 1, 4]), torch.tensor([30, 5, 4])
    log_probs = logits.log_softmax(1)
    with_blank = torch.nn.functional.pad(log_probs, (0, 0, 1, 0), value=-1e4).permute(2, 0, 1)
    loss = torch.nn.functional.ctc_loss(
        with_blank, torch.arange(1, 8).expand(3, 7), actions, phrases, reduction="none"
    )
    (expected,) = torch.autograd.grad(-loss.sum(), logits, retain_graph=True)

    table = log_probs.detach().numpy()
    scores = Scores(table, table, np.zeros_like(table), np.full((3, 7), -np.inf))
    totals, posteriors = forward_backward(scores, phrases.numpy(), actions.numpy())

    np.testing.assert_allclose(totals, -loss.detach())
    (gradient,) = torch.autograd.grad(log_probs, logits, torch.tensor(posteriors.enter + posteriors.stay))
    np.testing.assert_allclose(gradient, expected, atol=1e-9)


def test_no_path_gives_minus_infinity_and_no_gradient():
    total, posteriors = forward_backward(
        make_random_scores(0, 1, 4, 3, skips=False), np.array([4]), np.array([3])
    )
    assert total[0] == -np.inf
    assert not any(array.any() for array in posteriors)


def test_a_long_episode_neither_underflows_nor_drifts():
    phrase_indices = np.arange(5000) // 10
    table = np.where(np.arange(500)[:, None] == phrase_indices, -30, -50).astype(np.float32)[None]
    scores = Scores(table, table, np.zeros_like(table), np.full((1, 500), -np.inf, np.float32))
    lengths = np.array([500]), np.array([5000])
    total, posteriors = forward_backward(scores, *lengths)
    assert total[0] == pytest.approx(-150_000, abs=1e-3)
    np.testing.assert_allclose((posteriors.enter + posteriors.stay).sum(1), 1, atol=1e-5)
    assert find_best_path(scores, *lengths)[1][0].tolist() == list(range(0, 5001, 10))

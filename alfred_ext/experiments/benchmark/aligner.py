"""Benchmarks of the lattice against `ctc_loss`, and of the aligner at 1 and 10 times the corpus size."""

from collections.abc import Iterator, Sequence
from functools import partial
from time import perf_counter

import numpy as np
import torch
from msgspec.structs import replace
from torch.nn import functional as F

import a2lctc
from a2lctc.action_runs import find_run_boundaries
from a2lctc.lattice import Scores, forward_backward
from alfred_ext.data.actions import ACTION_CATEGORIES
from alfred_ext.data.trajectory import Episode
from alfred_ext.experiments.benchmark.timing import Timing, measure_seconds

_CPU = torch.device("cpu")
_BATCH_SIZE = 128


def benchmark_lattice(episodes: Sequence[Episode]) -> Iterator[Timing]:
    """Time the forward and backward passes on equal random scores, with the episodes' sequence lengths."""
    lengths = [
        (
            len(a2lctc.split_instruction(episode.annotation.steps)),
            len(find_run_boundaries(episode.trajectory.actions)) - 1,
        )
        for episode in episodes[:: len(episodes) // (16 * _BATCH_SIZE) + 1]
    ]
    sorted_lengths = np.array(
        sorted((pair for pair in lengths if pair[0] <= pair[1]), key=lambda pair: pair[1])
    )
    batches = [
        sorted_lengths[start : start + _BATCH_SIZE] for start in range(0, len(sorted_lengths), _BATCH_SIZE)
    ]
    for name, group in (("real lengths", batches), ("500 x 5,000", [np.array([[500, 5000]])])):
        lattice_seconds = ctc_seconds = 0.0
        for batch in group:
            phrase_counts, action_counts = np.ascontiguousarray(batch.T)
            table = torch.randn(len(batch), phrase_counts.max(), action_counts.max()).log_softmax(1)
            values = table.numpy()
            scores = Scores(
                values, values, np.zeros_like(values), np.full(table.shape[:2], -np.inf, np.float32)
            )
            scores_with_blank = (
                F.pad(table, (0, 0, 1, 0), value=-1e4).permute(2, 0, 1).contiguous().requires_grad_()
            )
            lattice_seconds += measure_seconds(
                partial(forward_backward, scores, phrase_counts, action_counts), _CPU
            )
            ctc_seconds += measure_seconds(
                partial(
                    _run_ctc_loss, scores_with_blank, torch.tensor(phrase_counts), torch.tensor(action_counts)
                ),
                _CPU,
            )
        episode_count = sum(map(len, group))
        yield Timing(f"lattice, {name}", episode_count / lattice_seconds, "episodes")
        yield Timing(f"ctc_loss, {name}", episode_count / ctc_seconds, "episodes")


def _run_ctc_loss(log_probs: torch.Tensor, phrase_counts: torch.Tensor, action_counts: torch.Tensor) -> None:
    targets = torch.arange(1, log_probs.shape[2]).expand(len(phrase_counts), -1)
    torch.autograd.grad(
        F.ctc_loss(log_probs, targets, action_counts, phrase_counts, reduction="sum"), log_probs
    )


def benchmark_aligner(episodes: Sequence[Episode]) -> Iterator[Timing]:
    """Time splitting, fitting and aligning. Each copy of the corpus appends a distinct word to every step."""
    a2lctc.Aligner.fit(
        [a2lctc.make_episode("go", ["a"])], replace(a2lctc.Settings(), plus=a2lctc.PlusSettings(min_steps=1))
    )
    for copy_count in (1, 10):
        start_time = perf_counter()
        corpus = [
            a2lctc.make_episode(
                [f"{step} copy{copy_index}" if copy_index else step for step in episode.annotation.steps],
                episode.trajectory.actions,
                objects=episode.trajectory.objects,
            )
            for copy_index in range(copy_count)
            for episode in episodes
        ]
        a2lctc.Aligner.fit(corpus, kinds=ACTION_CATEGORIES).align(corpus)
        yield Timing(
            f"a2lctc-plus, {len(corpus):,} episodes", len(corpus) / (perf_counter() - start_time), "episodes"
        )

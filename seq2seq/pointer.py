"""A monotonic pointer into the instruction's phrases, which advances by at most two phrases per step."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seq2seq.batching import Packing
from seq2seq.decoder import Tensors, scan

# This log-probability is finite, because logsumexp has no gradient where all of its inputs are -inf.
LOG_ZERO = -1e4


def pool_phrases(memory: Tensor, token_phrases: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean of each phrase's tokens [episodes, phrases, size], and a bias that masks padding."""
    counts = token_phrases.amax(1, keepdim=True) + 1
    phrases = torch.arange(int(counts.max()), device=memory.device)
    membership = (token_phrases.unsqueeze(1) == phrases[:, None]).float()
    return F.normalize(membership, p=1, dim=2) @ memory, torch.where(phrases < counts, 0.0, LOG_ZERO)


def create_initial_belief(bias: Tensor) -> Tensor:
    """Return log-probabilities [episodes, phrases] with all mass on the first phrase."""
    return F.pad(torch.full_like(bias[:, 1:], LOG_ZERO), (1, 0))


class Pointer(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.key_size = max(size // 2, 1)
        self.keys = nn.Sequential(nn.Linear(size, self.key_size), nn.Tanh())
        self.queries = nn.Linear(size, 3 * self.key_size)
        self.moves = nn.Parameter(torch.tensor([0.0, -1.0, -5.0]))

    def forward(
        self, hidden: Tensor, phrases: Tensor, bias: Tensor, belief: Tensor, packing: Packing
    ) -> Tensor:
        """Return the log-probabilities of the current phrase, [steps, phrases], continuing from `belief`."""
        queries = packing.pad(self.queries(hidden)).unflatten(2, (3, self.key_size))
        stay_scores, leave_scores, enter_scores = torch.einsum(
            "etmk,epk->mtep", queries, self.keys(phrases)
        ).float()
        # The last axis holds the transitions from phrase i - 2, from i - 1 and from i, to phrase i.
        moves = torch.stack(
            [
                _shift_right(leave_scores, 2) + enter_scores,
                _shift_right(leave_scores, 1) + enter_scores,
                stay_scores,
            ],
            3,
        )
        scores = moves + self.moves.flip(0) + bias.unsqueeze(2)
        return _ForwardAlgorithm.apply(packing, belief, scores[packing.times, packing.episodes])


class _ForwardAlgorithm(torch.autograd.Function):
    """The forward algorithm on transition scores [steps, phrases, 3]. The initial belief has no gradient."""

    @staticmethod
    def forward(ctx: Any, packing: Packing, initial_belief: Tensor, scores: Tensor) -> Tensor:
        _, (beliefs,) = scan(_forward_step, packing, state=[initial_belief], inputs=[scores])
        ctx.packing = packing
        ctx.save_for_backward(initial_belief, scores, beliefs)
        return beliefs

    @staticmethod
    def backward(ctx: Any, d_beliefs: Tensor) -> tuple[None, None, Tensor]:
        initial_belief, scores, beliefs = ctx.saved_tensors
        paths = (
            _gather_predecessors(
                torch.cat([initial_belief, beliefs]).index_select(0, ctx.packing.previous_rows)
            )
            + scores
        )
        posteriors = paths.sub_(paths.amax(2, keepdim=True)).exp_()
        inputs = [d_beliefs, beliefs.exp(), posteriors.div_(posteriors.sum(2, keepdim=True))]
        state = [torch.zeros_like(initial_belief)]
        _, (d_scores,) = scan(_backward_step, ctx.packing, state=state, inputs=inputs, reverse=True)
        return None, None, d_scores


def _forward_step(belief: Tensor, scores: Tensor) -> tuple[Tensors, Tensors]:
    skip_scores, advance_scores, stay_scores = (_gather_predecessors(belief) + scores).unbind(2)
    belief = skip_scores.logaddexp(advance_scores).logaddexp(stay_scores).log_softmax(1)
    return [belief], [belief]


def _backward_step(
    d_next_belief: Tensor, d_belief: Tensor, probabilities: Tensor, posteriors: Tensor
) -> tuple[Tensors, Tensors]:
    d_belief = d_belief + d_next_belief
    d_belief.addcmul_(probabilities, d_belief.sum(1, keepdim=True), value=-1)
    d_scores = posteriors * d_belief.unsqueeze(2)
    d_previous_belief = d_scores[..., 2].clone()
    d_previous_belief[:, :-1].add_(d_scores[:, 1:, 1])
    d_previous_belief[:, :-2].add_(d_scores[:, 2:, 0])
    return [d_previous_belief], [d_scores]


def _gather_predecessors(belief: Tensor) -> Tensor:
    return F.pad(belief, (2, 0), value=LOG_ZERO).unfold(1, 3, 1)


def _shift_right(scores: Tensor, offset: int) -> Tensor:
    return F.pad(scores, (offset, 0))[..., : scores.shape[-1]]

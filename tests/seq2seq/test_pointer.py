from itertools import product

import torch

from seq2seq.batching import Packing
from seq2seq.pointer import Pointer, create_initial_belief, pool_phrases


def test_phrase_vector_is_the_mean_of_its_tokens():
    memory = torch.tensor([[9.0, 1, 3, 9, 5], [4, 7, 9, 9, 9]]).unsqueeze(2)
    vectors, bias = pool_phrases(memory, torch.tensor([[-1, 0, 0, -1, 1], [-1, 0, -1, -1, -1]]))
    assert vectors.squeeze(2).tolist() == [[2, 5], [7, 0]]
    assert bias.exp().tolist() == [[1, 1], [1, 0]]


def test_belief_equals_the_sum_over_all_monotonic_paths():
    torch.manual_seed(0)
    pointer, hidden, phrases = Pointer(6), 3 * torch.randn(3, 6), torch.randn(1, 5, 6)
    bias = torch.tensor([[0, 0, 0, 0, -1e4]])  # The last phrase is padding.
    beliefs = pointer(hidden, phrases, bias, create_initial_belief(bias), Packing.from_lengths([3])).exp()
    stay_scores, leave_scores, enter_scores = (
        pointer.queries(hidden).view(3, 3, -1).transpose(0, 1) @ pointer.keys(phrases[0]).T
    )
    expected_beliefs = []
    for step_count in (1, 2, 3):
        weights = torch.zeros(5)
        for moves in (path for path in product(range(3), repeat=step_count) if sum(path) < 4):
            phrase, score = 0, 0
            for time, move in enumerate(moves):
                score = (
                    score
                    + pointer.moves[move]
                    + (
                        leave_scores[time, phrase] + enter_scores[time, phrase + move]
                        if move
                        else stay_scores[time, phrase]
                    )
                )
                phrase += move
            weights[phrase] += score.exp()
        expected_beliefs.append(weights / weights.sum())
    torch.testing.assert_close(beliefs, torch.stack(expected_beliefs))
    upstream_gradient, parameters = torch.randn(3, 5), list(pointer.parameters())
    gradients = (
        torch.autograd.grad(output, parameters, upstream_gradient)
        for output in (beliefs, torch.stack(expected_beliefs))
    )
    torch.testing.assert_close(*gradients)

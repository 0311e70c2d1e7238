"""Target logits from the classes that an instruction's words name, with weights shared by all classes.

The LSTM needs thousands of demonstrations to learn each class's names. This table is counted instead.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seq2seq.batching import Text
from seq2seq.records import NO_PHRASE

_DECAY_PER_PHRASE = 0.8
_INITIAL_WEIGHTS = (0.5, 1.0, 0.0, 0.0, 1.0)
"""For the goal, the whole instruction, the current phrase, the next one, and all from the current one on."""
_LOGIT_SCALE = 4


class Lexicon(nn.Module):
    scores: Tensor
    """[words, classes]: how strongly each word names each class, from 0 to 1. It is not trained."""

    def __init__(self, word_count: int, class_count: int, readout_size: int) -> None:
        super().__init__()
        self.register_buffer("scores", torch.zeros(word_count, class_count))
        self.gates = nn.Linear(readout_size, len(_INITIAL_WEIGHTS))
        with torch.no_grad():
            self.gates.weight.zero_()
            self.gates.bias.copy_(torch.tensor(_INITIAL_WEIGHTS))

    def find_mentions(self, text: Text, phrase_count: int) -> Tensor:
        """Return [episodes, phrases, 5 x classes]: the best scores in each span of `_INITIAL_WEIGHTS`."""
        token_scores = self.scores[text.tokens]
        spans = (text.token_phrases - NO_PHRASE).unsqueeze(2).expand_as(token_scores)
        span_scores = token_scores.new_zeros(len(spans), 1 + phrase_count, spans.shape[2])
        span_scores.scatter_reduce_(1, spans, token_scores, "amax")
        goal, current = span_scores[:, :1], span_scores[:, 1:]
        upcoming = current.clone()
        for phrase in reversed(range(phrase_count - 1)):
            upcoming[:, phrase] = upcoming[:, phrase].maximum(_DECAY_PER_PHRASE * upcoming[:, phrase + 1])
        instruction_scores, next_scores = (
            span_scores.amax(1, keepdim=True),
            F.pad(current[:, 1:], (0, 0, 0, 1)),
        )
        return torch.cat(torch.broadcast_tensors(goal, instruction_scores, current, next_scores, upcoming), 2)

    def forward(self, readout: Tensor, mentions: Tensor) -> Tensor:
        """Return logits [steps, classes]. `mentions` is the current phrase's row of `find_mentions`."""
        gates = self.gates(readout).float().unsqueeze(2)
        return _LOGIT_SCALE * (gates * mentions.unflatten(1, (gates.shape[1], -1))).sum(1)

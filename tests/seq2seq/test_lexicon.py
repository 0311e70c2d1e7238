import numpy as np
import torch

from seq2seq.batching import Text
from seq2seq.lexicon import Lexicon


def test_mentions_match_a_loop_over_the_tokens(vocabulary, examples):
    torch.manual_seed(0)
    lexicon = Lexicon(len(vocabulary.words), class_count=3, readout_size=2)
    lexicon.scores[1:].uniform_()
    text = Text.from_instructions([example.instruction for example in examples])
    mentions = lexicon.find_mentions(text, int(text.token_phrases.max()) + 1).unflatten(2, (5, 3))
    for row, (tokens, phrases) in enumerate(example.instruction for example in examples):
        scores = lexicon.scores.numpy()[tokens]
        for phrase in range(phrases[-1] + 1):
            decay = (phrases >= phrase) * 0.8 ** (phrases - phrase)
            token_weights = (phrases == -1, phrases >= -1, phrases == phrase, phrases == phrase + 1, decay)
            expected = [(weights[:, None] * scores).max(0) for weights in token_weights]
            np.testing.assert_allclose(mentions[row, phrase], expected, rtol=1e-5)

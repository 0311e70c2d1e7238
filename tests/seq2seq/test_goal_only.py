import numpy as np
import pytest

from alfred_ext.agents.examples import build_vocabulary
from seq2seq.vocabulary import remove_steps


@pytest.mark.parametrize("goal", ["Put the mug on the table.", "Find the xyzzy", ""])
def test_remove_steps_equals_the_encoding_of_the_goal_without_steps(goal):
    steps = ["Turn left, then walk.", "Take the mug."]
    vocabulary = build_vocabulary([]).extend_words(["Put the mug on the table.", *steps] * 2)
    instruction = vocabulary.encode(goal, steps, [(0, 0, 9), (0, 11, 21), (1, 0, 13)])
    for actual, expected in zip(remove_steps(instruction), vocabulary.encode(goal, []), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)

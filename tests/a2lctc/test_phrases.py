import hashlib
import re
import runpy
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from a2lctc import SPLITTER, split_instruction

EXPECTED_PHRASES = "turn left|walk to the sink|pick up the mug"


def split_and_join(text):
    return "|".join(phrase.text for phrase in split_instruction(text))


def read_labelled_commands(name):
    """Return each line's text and its expected phrases, in the format of `split_and_join`."""
    lines = Path(__file__).with_name(name).read_text(encoding="utf-8").splitlines()
    return [
        (re.sub(r"[][]", "", line), "|".join(re.findall(r"\[(.*?)\]", line)))
        for line in lines
        if line[0] != "#"
    ]


@pytest.mark.parametrize(("text", "phrases"), read_labelled_commands("commands.txt"))
def test_splits_commands_of_any_domain_and_script(text, phrases):
    assert split_and_join(text) == phrases


def test_accuracy_on_held_out_domains():
    examples = read_labelled_commands("other_trades.txt")
    assert len(examples) == 300
    assert sum(split_and_join(text) == phrases for text, phrases in examples) >= 0.95 * len(examples)


def test_output_changes_only_with_the_splitter_version():
    output = "\n".join(split_and_join(text) for text, _ in read_labelled_commands("training_commands.txt"))
    assert (SPLITTER, hashlib.sha256(output.encode()).hexdigest()[:16]) == (3, "bf6b6f4aceb02e4b")


def test_bundled_weights_are_reproduced_by_the_training_script(capsys):
    root = Path(__file__).parents[2]
    script = runpy.run_path(str(root / "scripts" / "fit_splitter.py"))
    script["main"](Path(__file__).with_name("training_commands.txt"))
    bundled = tomllib.loads((root / "a2lctc" / "phrase_splitter" / "weights.toml").read_text())
    assert tomllib.loads(capsys.readouterr().out) == pytest.approx(bundled, abs=0.02)


@pytest.mark.parametrize(
    ("text", "phrases"),
    [
        ("\u00bd cup flour, sift it", "\u00bd cup flour|sift it"),
        ('Say "stop" and wait', 'Say "stop"|wait'),
        ("Take the \u2018mug\u2019, turn left", "Take the \u2018mug\u2019|turn left"),
        ("(Mix it (gently))", "Mix it (gently)"),
        ("Open config.yaml and edit it", "Open config.yaml|edit it"),
        ("Add 5 ml. milk and stir", "Add 5 ml. milk|stir"),
        ("Cut a strip and re\u2011tie it", "Cut a strip|re\u2011tie it"),
        ("open it\rstir\u2028wait -- stop", "open it|stir|wait|stop"),
    ],
)
def test_punctuation_splits_only_between_commands(text, phrases):
    assert split_and_join(text) == phrases


def test_a_decomposed_accent_stays_with_its_word():
    assert (
        split_and_join("Peel it and saute\u0301 the leek, then pure\u0301e")
        == "Peel it|saute\u0301 the leek|pure\u0301e"
    )


@pytest.mark.parametrize(
    "text",
    [
        "Turn left, walk to the sink and pick up the mug.",
        "  Turn left,walk to the sink.Then pick up the mug ",
        "TURN LEFT, WALK TO THE SINK, AND THEN PICK UP THE MUG!",
        "turn left walk to the sink pick up the mug",
        "Turn left\nWalk to the\r\nsink\nPick up the mug",
        "1. Turn left 2. Walk to the sink 3. Pick up the mug",
        "Step 1: turn left\nStep 2: walk to the sink\nStep 3: pick up the mug",
        "(1) Turn left; (2) walk to the sink; (3) pick up the mug",
        "- Turn left\n- Walk to the sink\n- Pick up the mug",
        "“Turn left”, walk to the sink. Finally, pick up the mug…",
    ],
)
def test_phrases_are_invariant_to_formatting(text):
    assert " ".join(split_and_join(text).lower().split()) == EXPECTED_PHRASES


@pytest.mark.parametrize(
    "text",
    [
        "grab the fork and spoon",
        "set the mug down, by the sink",
        "walk over and face the desk",
        "walk 1.5 metres to the T.V. stand",
        "When you reach the table, turn left",
        "When you first reach the table, turn left",
        "At the microwave to the left, open the door",
        "At the first turn to the left, go straight",
        "take the knife and slice of bread",
        "make a left turn at the door",
        "take a right turn to the door",
        "go to the desk that\u2019s on your left",
        "Next to the lamp is a desk",
    ],
)
def test_single_command_is_not_split(text):
    assert split_and_join(text) == text


@pytest.mark.parametrize(
    "command",
    ["First turn left", "After that turn left", "From there look up", "At the bed make a left"],
)
@pytest.mark.parametrize("separator", [" and ", ", then "])
def test_lead_in_with_a_command_is_split_from_the_next_command(command, separator):
    assert split_and_join(f"{command}{separator}walk on") == f"{command}|walk on"


def test_elided_verb_starts_a_phrase():
    assert split_and_join("Turn left, then right, then a left") == "Turn left|right|a left"


def test_an_empty_step_has_no_phrase_and_an_empty_instruction_one():
    assert [phrase.step for phrase in split_instruction(["turn left", " ", "...", "stop"])] == [0, 3]
    assert split_and_join([]) == split_and_join([""]) == ""


TOKENS = [
    "turn",
    "left",
    "and",
    "then",
    "a",
    "walk",
    "next",
    "to",
    ",",
    ".",
    " ",
    " ",
    "\n",
    "1.",
    "2)",
    "İ",
    "é",
    "do not",
    "but",
    "\u0301",
    "\u3001",
]


@given(st.lists(st.text() | st.lists(st.sampled_from(TOKENS)).map(" ".join), min_size=1, max_size=3))
def test_phrases_are_ordered_slices_that_lose_only_connectives(steps):
    phrases = split_instruction(steps)
    offsets = [(phrase.step, edge) for phrase in phrases for edge in phrase.chars]
    assert offsets == sorted(offsets)
    for phrase in phrases:
        assert phrase.text == steps[phrase.step][slice(*phrase.chars)] == phrase.text.strip()
    for word in ("turn", "walk", "left"):
        assert sum(phrase.text.count(word) for phrase in phrases) == sum(step.count(word) for step in steps)

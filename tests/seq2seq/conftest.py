import numpy as np
import pytest
import torch

from seq2seq.models import create_model
from seq2seq.odometry import POSE_SIZE, encode_poses
from seq2seq.records import Example, Subgoal
from seq2seq.settings import ModelSettings
from seq2seq.vocabulary import Action, Vocabulary

FEATURE_SHAPE = (5, 3, 18)
ACTIONS = [Action("go", forward=1), Action("turn", turn=1), Action("take", takes_mask=True), Action("stop")]


@pytest.fixture
def vocabulary():
    return Vocabulary.from_texts(["a b c d e"] * 2, ACTIONS)


@pytest.fixture(params=["official", "guided"])
def model_settings(request):
    is_guided = request.param == "guided"
    sizes = {
        "embedding_size": 6,
        "encoder_size": 5,
        "vision_channels": (4, 3),
        "vision_size": 7,
        "mask_channels": 8,
    }
    return ModelSettings(**sizes, pose=is_guided, pointer=is_guided, coarse_masks=is_guided)


@pytest.fixture
def shapes(model_settings):
    return {"features": FEATURE_SHAPE} | ({"pose": (POSE_SIZE,)} if model_settings.pose else {})


@pytest.fixture
def agent(vocabulary, model_settings, shapes):
    torch.manual_seed(0)
    agent = create_model(vocabulary, model_settings, shapes).eval()
    for name, buffer in agent.named_buffers():
        if "running" in name:
            buffer.uniform_(0.5, 1.5)
    return agent


@pytest.fixture
def examples(vocabulary, model_settings):
    rng = np.random.default_rng(0)

    def create_example(length, phrase_count):
        steps = [" ".join(rng.choice(list("abcdez"), rng.integers(1, 5))) for _ in range(phrase_count)]
        actions = np.array([*rng.integers(0, 3, length - 1), 2, 3])
        frames = rng.random((length + 1, *FEATURE_SHAPE)).astype(np.float16)
        masks = rng.random(((actions == 2).sum(), 40, 40)) < 0.3
        phrase_indices = np.append(np.arange(length) * phrase_count // length, phrase_count)
        poses = encode_poses([ACTIONS[action_id] for action_id in actions])
        return Example(
            vocabulary.encode("a b", steps, [(step, 0, len(text)) for step, text in enumerate(steps)]),
            actions,
            actions,
            {"features": lambda: frames} | ({"pose": poses} if model_settings.pose else {}),
            masks=lambda: masks,
            progress={
                "time": np.linspace(0, 1, length + 2, dtype="f")[1:],
                "segments": (phrase_indices / phrase_count).astype("f"),
            },
            phrases=phrase_indices,
            subgoals=(Subgoal("first", 0, 1), Subgoal("rest", 1, length)),
        )

    return [create_example(*shape) for shape in ((4, 3), (9, 2), (2, 1), (6, 5), (9, 4))]

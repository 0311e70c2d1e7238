"""Importing official checkpoints, compared with the official model's equations in torch's layers."""

import os
import sys
from argparse import Namespace
from collections import Counter
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import alfred_ext
from alfred_ext.core.run_directory import read_metrics
from alfred_ext.data.actions import ACTIONS
from alfred_ext.perception.resnet import ResNet
from seq2seq.checkpoint import load_checkpoint
from seq2seq.vocabulary import Vocabulary
from tests.factories import write_feat_conv

GOAL, STEPS = "Heat  the Chef's mug", ["Go 2.5ft (left)...", "Take the mug_2 & wait"]
TOKENS = "heat the chef ' s mug <<goal>> go 2 . 5 ft ( left ) . . . take the mug _ 2 & wait <<stop>>"
WORDS = list(dict.fromkeys(["<<pad>>", "<<seg>>", "<<goal>>", *TOKENS.split()]))
KNOWN_ACTIONS = ["<<pad>>", "<<seg>>", "<<stop>>", *reversed(ACTIONS[:-1])]
EMBEDDING_SIZE, HIDDEN_SIZE, FRAME_EMBEDDING_SIZE = 6, 10, 7


def create_modules(**layers):
    return nn.ModuleDict(layers)


def create_official_network():
    torch.manual_seed(3)
    readout_size, action_embedding = (
        2 * HIDDEN_SIZE + FRAME_EMBEDDING_SIZE + EMBEDDING_SIZE,
        nn.Embedding(len(KNOWN_ACTIONS), EMBEDDING_SIZE),
    )
    decoder = create_modules(
        emb=action_embedding,
        vis_encoder=create_modules(
            conv1=nn.Conv2d(512, 256, 1),
            conv2=nn.Conv2d(256, 64, 1),
            fc=nn.Linear(64 * 49, FRAME_EMBEDDING_SIZE),
            bn1=nn.BatchNorm2d(256),
            bn2=nn.BatchNorm2d(64),
        ),
        cell=nn.LSTMCell(HIDDEN_SIZE + FRAME_EMBEDDING_SIZE + EMBEDDING_SIZE, HIDDEN_SIZE),
        actor=nn.Linear(readout_size, EMBEDDING_SIZE),
        mask_dec=create_modules(
            d1=nn.Linear(readout_size, 64 * 49),
            bn2=nn.BatchNorm2d(32),
            bn1=nn.BatchNorm2d(16),
            dconv3=nn.ConvTranspose2d(64, 32, 4, 2, 1),
            dconv2=nn.ConvTranspose2d(32, 16, 4, 2, 1),
            dconv1=nn.ConvTranspose2d(16, 1, 4, 2, 1, bias=True),
        ),
        h_tm1_fc=nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE),
        subgoal=nn.Linear(readout_size, 1),
        progress=nn.Linear(readout_size, 1),
    )
    decoder.go = nn.Parameter(torch.randn(EMBEDDING_SIZE))
    network = create_modules(
        emb_word=nn.Embedding(len(WORDS), EMBEDDING_SIZE),
        emb_action_low=action_embedding,
        enc=nn.LSTM(EMBEDDING_SIZE, HIDDEN_SIZE // 2, bidirectional=True),
        enc_att=create_modules(scorer=nn.Linear(HIDDEN_SIZE, 1)),
        dec=decoder,
    )
    for name, buffer in network.named_buffers():
        if "running" in name:
            buffer.uniform_(0.01, 0.1)
    return network.eval()


@torch.no_grad()
def run_official_network(network, features, history):
    """Yield each step's action logits, mask logits and monitor values."""
    decoder, visual_encoder, mask_decoder = network.dec, network.dec.vis_encoder, network.dec.mask_dec
    text = network.enc(network.emb_word(torch.tensor([WORDS.index(token) for token in TOKENS.split()])))[0]
    state = (network.enc_att.scorer(text).softmax(0).T @ text, torch.zeros(1, HIDDEN_SIZE))
    frame_embeddings = visual_encoder.fc(
        visual_encoder.bn2(visual_encoder.conv2(visual_encoder.bn1(visual_encoder.conv1(features)).relu()))
        .relu()
        .flatten(1)
    )
    previous_embeddings = [
        decoder.go,
        *(decoder.emb.weight[KNOWN_ACTIONS.index(action)] for action in history),
    ]
    for frame, action in zip(frame_embeddings, previous_embeddings, strict=True):
        inputs = torch.cat([frame, (text @ decoder.h_tm1_fc(state[0])[0]).softmax(0) @ text, action])[None]
        state = decoder.cell(inputs, state)
        readout = torch.cat([state[0], inputs], 1)
        maps = mask_decoder.d1(readout).relu().view(1, 64, 7, 7)
        for convolution, norm in (
            (mask_decoder.dconv3, mask_decoder.bn2),
            (mask_decoder.dconv2, mask_decoder.bn1),
        ):
            maps = norm(convolution(F.interpolate(maps, scale_factor=2))).relu()
        mask = F.interpolate(mask_decoder.dconv1(maps), (300, 300), mode="bilinear")[0, 0]
        monitors = [float(head(readout).sigmoid()) for head in (decoder.progress, decoder.subgoal)]
        yield decoder.emb.weight @ decoder.actor(readout)[0], mask, monitors


@pytest.fixture
def save_official_checkpoint(monkeypatch):
    """A function that pickles an official checkpoint. The module `vocab` exists only while it writes."""

    def save_file(weights=None, legacy_format=False, **arguments):
        module = ModuleType("vocab.vocab")
        module.Vocab = type("Vocab", (), {"__module__": "vocab.vocab"})
        vocabularies = {name: module.Vocab() for name in ("word", "action_low", "action_high")}
        for vocabulary, words in zip(vocabularies.values(), (WORDS, KNOWN_ACTIONS, []), strict=True):
            vocabulary._index2word, vocabulary.counts = words, Counter(words)
        sizes = {
            "demb": EMBEDDING_SIZE,
            "dhid": HIDDEN_SIZE // 2,
            "dframe": FRAME_EMBEDDING_SIZE,
            "pm_aux_loss_wt": 0.1,
            "subgoal_aux_loss_wt": 0.1,
        }
        checkpoint_content = {
            "metric": {"epoch": 0},
            "model": weights or create_official_network().state_dict(),
            "optim": {},
        }
        checkpoint_content |= {"args": Namespace(**sizes | arguments), "vocab": vocabularies}
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "vocab", ModuleType("vocab"))
            patch.setitem(sys.modules, "vocab.vocab", module)
            torch.save(checkpoint_content, "best_seen.pth", _use_new_zipfile_serialization=not legacy_format)
        return "best_seen.pth"

    return save_file


@pytest.mark.parametrize("legacy_format", [False, True])
def test_imported_agent_matches_the_official_equations(cli, save_official_checkpoint, legacy_format):
    cli("import", save_official_checkpoint(legacy_format=legacy_format), "--out", "run")
    history = ["LookDown_15", "PickupObject", "MoveAhead_25", "OpenObject", "RotateLeft_90", "PutObject"]
    frames = list(np.random.default_rng(0).integers(0, 256, (7, 4, 4, 3), np.uint8))
    agent = alfred_ext.load_agent("run")
    prediction = agent.predict(STEPS, goal=GOAL, actions=history, frames=frames)
    assert prediction.tokens == TOKENS.split()
    features = torch.from_numpy(ResNet()(frames)).float()
    columns = [agent.action_names.index(name) for name in KNOWN_ACTIONS[2:]]
    for step, (logits, mask, monitors) in enumerate(
        run_official_network(create_official_network(), features, history)
    ):
        probabilities = prediction.probabilities[step, columns]
        assert np.allclose(probabilities / probabilities.sum(), logits[2:].softmax(0), atol=1e-4)
        assert prediction.actions[step] == KNOWN_ACTIONS[2 + logits[2:].argmax()]
        assert [prediction.time_progress[step], prediction.subtask_progress[step]] == pytest.approx(
            monitors, abs=1e-4
        )
        if prediction.masks[step] is not None:
            assert 0.01 < (mask > 0).float().mean() < 0.99
            assert (prediction.masks[step] == (mask > 0).numpy())[mask.abs() > 1e-3].all()
    assert any(mask is not None for mask in prediction.masks)


def test_revtok_splits_by_character_category_and_tracks_offsets():
    vocabulary = Vocabulary.from_texts((), ())
    vocabulary = Vocabulary(vocabulary.words, [], tokenizer="revtok").extend_words(
        ["Cafe\u0301 $+3x--a\u00a0b"] * 2
    )
    instruction = vocabulary.encode("", ["CAFE\u0301 $+3x--a\u00a0b new"], [(0, 0, 5), (0, 9, 13)])
    expected = ["<<goal>>", "cafe\u0301", "$+", "3", "x", "-", "-", "a", "b", "<<unknown>>", "<<stop>>"]
    assert [vocabulary.words[token] for token in instruction.tokens] == expected
    assert instruction.token_phrases.tolist() == [-1, 0, -1, -1, 1, 1, 1, 1, -1, -1, 2]


def test_imported_agent_evaluates_and_fine_tunes_with_its_provenance(
    cli, save_official_checkpoint, data, files
):
    write_feat_conv(files)
    cli("import", save_official_checkpoint(), "--out", "run")
    cli("evaluate", "--run", "run", "--data", data, "--out", "scores")
    cli("report", "--run", "run", "--data", data, "--output", "page.html")
    assert read_metrics(Path("scores"))["alignment"]["gold_subgoals"]
    cli(
        "train",
        "--init",
        "run",
        "--data",
        data,
        "--pm",
        "time",
        "--max-steps",
        1,
        "--coarse-masks",
        "--out",
        "tuned",
    )
    header = load_checkpoint(Path("tuned/agent.safetensors")).header
    assert header.vocabulary.tokenizer == "revtok" and {"chef", "drawer"} <= set(header.vocabulary.words)
    assert read_metrics(Path("tuned"))["alignment"]["gold_subgoals"]


def test_imported_agent_rolls_out(cli, save_official_checkpoint, small_sample):
    cli("import", save_official_checkpoint(), "--out", "run")
    scores = alfred_ext.rollout("run", data=small_sample, split="valid_seen", limit=1, max_steps=3, workers=1)
    assert (scores["valid_seen"]["episodes"], scores["valid_seen"]["errors"]) == (1, 0)


@pytest.mark.parametrize("pm", ["none", "time"])
def test_only_trained_monitors_are_imported(save_official_checkpoint, pm):
    weights = create_official_network().state_dict()
    for name in (
        ("subgoal.weight", "subgoal.bias", "progress.weight", "progress.bias") if pm == "none" else ()
    ):
        del weights[f"dec.{name}"]
    result = alfred_ext.import_checkpoint(
        save_official_checkpoint(weights, pm_aux_loss_wt=0.2 * (pm == "time"), subgoal_aux_loss_wt=0)
    )
    assert load_checkpoint(result["run"] / "agent.safetensors").header.model.pm == pm
    assert result["alignment"] is None


def test_invalid_checkpoints_are_rejected_without_executing_code(cli, save_official_checkpoint):
    class MaliciousPickle:
        def __reduce__(self):
            return os.mkdir, ("executed",)

    def get_import_error(file):
        return cli("import", file, "--out", "run", status=1)

    assert "holds more than tensors" in get_import_error(save_official_checkpoint(seed=MaliciousPickle()))
    assert "No such file" in get_import_error("absent.pth")
    assert "--zero_goal" in get_import_error(save_official_checkpoint(zero_goal=True))
    assert "not a checkpoint of the official" in get_import_error(save_official_checkpoint(dhid=9))
    weights = create_official_network().state_dict()
    assert "dec.extra.weight" in get_import_error(
        save_official_checkpoint(weights | {"dec.extra.weight": torch.ones(1)})
    )
    assert "not all finite" in get_import_error(
        save_official_checkpoint(weights | {"dec.go": torch.full((EMBEDDING_SIZE,), torch.nan)})
    )
    torch.save(weights, "plain.pth")
    assert "plain.pth: not a checkpoint of the official" in get_import_error("plain.pth")
    assert not Path("executed").exists() and not Path("run").exists()
    cli("import", save_official_checkpoint(), "--out", "run")
    assert "--overwrite" in get_import_error(save_official_checkpoint(lr=0.5))

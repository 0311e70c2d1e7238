import dataclasses

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.nn import functional as F

from seq2seq.batching import Packing, collate, sample_batches, split_batch
from seq2seq.decoder import Weights, unroll
from seq2seq.evaluation import METRIC, evaluate
from seq2seq.losses import BatchCounts, compute_losses
from seq2seq.models import create_model
from seq2seq.odometry import Odometer
from seq2seq.settings import ModelSettings, TrainingSettings
from seq2seq.trainer import Updater, _feed_predictions
from seq2seq.vocabulary import Action


def run_reference_model(agent, example):
    """Run the published model with torch's layers on one episode, one step at a time, without padding."""
    language, size = agent.language_encoder, agent.settings.decoder_size
    words = language.embedding(torch.tensor(example.instruction.tokens))
    memory = torch.cat([language.forward_lstm(words)[0], language.backward_lstm(words.flip(0))[0].flip(0)], 1)
    hidden, cell = language.pool(memory).softmax(0).T @ memory, torch.zeros(1, size)
    input_weight = torch.cat([agent.input_projection.weight, agent.context_projection.weight], 1)
    previous_embedding, logits, monitors, masks = agent.start_embedding, [], [], []
    for action, frame in zip(
        example.actions, torch.tensor(example.observations["features"]()).float(), strict=True
    ):
        features = frame.permute(2, 0, 1)[None]
        for linear, norm in (
            agent.encoders["features"].pointwise[:2],
            agent.encoders["features"].pointwise[3:5],
        ):
            features = F.conv2d(features, linear.weight[..., None, None], linear.bias)
            features = F.batch_norm(
                features, norm.running_mean, norm.running_var, norm.weight, norm.bias
            ).relu()
        inputs = torch.cat([agent.encoders["features"].output(features.flatten(1)), previous_embedding], 1)
        context = (agent.query(hidden) @ memory.T).softmax(1) @ memory
        bias = agent.input_projection.bias
        hidden, cell = torch.lstm_cell(
            torch.cat([inputs, context], 1),
            (hidden, cell),
            input_weight,
            agent.hidden_projection.weight,
            bias,
            0 * bias,
        )
        readout = torch.cat([hidden, context, inputs], 1)
        logits.append(agent.action_head(readout) @ agent.action_embedding.weight.T)
        monitors.append(torch.cat([head(readout).sigmoid() for head in agent.monitors.values()], 1))
        if action == 2:
            maps = agent.mask_decoder.input(readout).relu().view(1, -1, 7, 7)
            for convolution, norm in zip(
                agent.mask_decoder.convolutions, agent.mask_decoder.norms, strict=False
            ):
                maps = norm(convolution(F.interpolate(maps, scale_factor=2))).relu()
            masks.append(
                F.interpolate(agent.mask_decoder.convolutions[2](maps), (40, 40), mode="bilinear")[0]
            )
        previous_embedding = agent.action_embedding.weight[action][None]
    return torch.cat(logits), torch.cat(monitors), torch.cat(masks)


@pytest.mark.parametrize("model_settings", ["official"], indirect=True)
def test_outputs_and_gradients_match_the_reference_model(agent, examples):
    batch = collate(examples, agent.vocabulary)
    counts = BatchCounts(len(batch.targets.labels), len(batch.targets.masks))
    outputs = agent(batch.text, batch.observations, batch.targets.mask_steps)
    actual = sum(compute_losses(outputs, batch, counts, TrainingSettings()).values())

    expected, padded_logits = 0, batch.observations.packing.pad(outputs.action_logits)
    for row, example in zip(padded_logits, batch.examples, strict=True):
        logits, monitors, masks = run_reference_model(agent, example)
        length = len(logits)
        torch.testing.assert_close(row[:length], logits, atol=1e-5, rtol=1e-4)
        progress = torch.tensor(np.stack([example.progress["time"], example.progress["segments"]], 1))
        errors = F.cross_entropy(logits, torch.tensor(example.actions), reduction="sum")
        expected += (errors + 0.1 * (monitors - progress.float()).square().sum()) / counts.steps
        for mask, true_mask in zip(masks, torch.tensor(example.masks()), strict=True):
            pixel_losses = F.binary_cross_entropy_with_logits(mask, true_mask.float(), reduction="none")
            expected += (
                pixel_losses[true_mask].mean() + pixel_losses[~true_mask].mean()
            ) / counts.interactions

    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(loss, list(agent.parameters())) for loss in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)


def test_explicit_backward_pass_matches_autograd_with_dropout():
    torch.manual_seed(0)
    packing, size = Packing.from_lengths([5, 3, 3, 1]), 4
    shapes = [
        (size, size),
        (4 * size, size),
        (4 * size, size),
        (size,),
        (4, 6, size),
        (12, 4 * size),
        (4, size),
        (4, size),
    ]
    leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    weights, (memory, input_projection, hidden, cell) = Weights(*leaves[:4]), leaves[4:]
    bias = torch.where(torch.arange(6) < torch.tensor([[6], [2], [4], [1]]), 0.0, -torch.inf)
    dropout_masks = F.dropout(torch.ones(2, 12, size), 0.3)
    actual, steps = unroll(weights, memory, bias, input_projection, hidden, cell, dropout_masks, packing), []
    zero_bias, input_weight = torch.zeros(4 * size), torch.cat([torch.eye(4 * size), weights.from_context], 1)
    for active_count, step_input, step_masks in zip(
        packing.sizes,
        input_projection.split(packing.sizes),
        dropout_masks.split(packing.sizes, 1),
        strict=True,
    ):
        query = F.linear(hidden[:active_count], weights.query, weights.query_bias)
        attention = (torch.einsum("es,ets->et", query, memory[:active_count]) + bias[:active_count]).softmax(
            1
        )
        context = torch.einsum("et,ets->es", attention, memory[:active_count])
        state = torch.lstm_cell(
            torch.cat([step_input, context], 1),
            (hidden[:active_count], cell[:active_count]),
            input_weight,
            weights.from_hidden,
            zero_bias,
            zero_bias,
        )
        hidden, cell = torch.stack(state) * step_masks
        steps.append((hidden, cell, context, attention))
    expected = [torch.cat(tensors) for tensors in zip(*steps, strict=True)]
    upstream_gradients = [torch.randn_like(tensors) for tensors in expected]
    torch.testing.assert_close(
        *(torch.autograd.grad(tensors, leaves, upstream_gradients) for tensors in (actual, expected)),
        atol=1e-4,
        rtol=1e-4,
    )


def test_episode_outputs_are_independent_of_the_batch(agent, examples):
    def run_batch(group):
        batch = collate(group, agent.vocabulary)
        outputs = agent(batch.text, batch.observations)
        values = torch.column_stack([outputs.action_logits, *outputs.progress.values(), outputs.readout])
        return zip(batch.examples, batch.observations.packing.pad(values), strict=True)

    for example, batched_output in run_batch(examples):
        ((_, single_example_output),) = run_batch([example])
        torch.testing.assert_close(
            batched_output[: len(single_example_output)], single_example_output, atol=1e-5, rtol=1e-4
        )


def test_predictions_are_fed_back_without_teacher_forcing(agent, examples):
    batch = collate(examples, agent.vocabulary)
    observations = _feed_predictions(agent, batch)
    predicted_actions = observations.packing.pad(agent(batch.text, observations).action_logits.argmax(1))
    expected = observations.packing.pack(F.pad(predicted_actions, (1, 0), value=-1))
    assert torch.equal(observations.previous_actions, expected)
    assert not torch.equal(expected, batch.observations.previous_actions)


def test_subgoal_is_correct_only_if_all_its_actions_are(agent, examples):
    with torch.no_grad():
        agent.action_head.weight.zero_()
        agent.action_embedding.weight.copy_(torch.eye(4, 6))
        agent.action_head.bias.copy_(torch.eye(6)[2])
    scores = evaluate(agent, examples)
    first_matches = [example.actions[0] == 2 for example in examples]
    remaining_matches = [all(example.actions[1:-1] == 2) for example in examples]
    assert 0 < sum(remaining_matches) < len(remaining_matches)
    assert scores["by_type"]["rest"][METRIC] == pytest.approx(100 * np.mean(remaining_matches))
    assert scores[METRIC] == pytest.approx(100 * np.mean(first_matches + remaining_matches))


def compute_gradient(agent, examples, **settings):
    updater = Updater(agent, TrainingSettings(**settings))
    updater.backpropagate(updater.load(examples))
    return torch.cat([parameter.grad.flatten() for parameter in agent.parameters()])


@pytest.fixture
def deterministic_agent(agent):
    """The model with dropout and batch statistics disabled, even in training."""
    agent.train = lambda mode=True: agent
    return agent


def test_micro_batches_accumulate_the_full_gradient(deterministic_agent, examples):
    assert len(list(split_batch(examples, 12))) == 4
    torch.testing.assert_close(
        compute_gradient(deterministic_agent, examples, max_batch_actions=12),
        compute_gradient(deterministic_agent, examples),
        atol=1e-5,
        rtol=1e-3,
    )


def test_bfloat16_gradient_is_close_to_float32(deterministic_agent, examples):
    bfloat16_gradient, float32_gradient = (
        compute_gradient(deterministic_agent, examples, precision="bf16"),
        compute_gradient(deterministic_agent, examples),
    )
    assert F.cosine_similarity(bfloat16_gradient, float32_gradient, 0) > 0.99 and not torch.equal(
        bfloat16_gradient, float32_gradient
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_gpu_gradient_is_close_to_cpu(deterministic_agent, examples, precision):
    expected = compute_gradient(deterministic_agent, examples)
    for module in deterministic_agent.cuda().modules():
        if isinstance(module, nn.LSTM):  # cuDNN has no backward pass in evaluation mode.
            module.train()
    assert (
        F.cosine_similarity(
            compute_gradient(deterministic_agent, examples, precision=precision).cpu(), expected, 0
        )
        > 0.99
    )


def test_collate_uses_actions_as_input_and_labels_as_targets(vocabulary, examples):
    executed_actions, labels = np.array([0, 1, 1, 2, 0]), np.array([1, 2, 0, 0, 2])
    corrected_example = dataclasses.replace(examples[0], actions=executed_actions, labels=labels)
    batch = collate([corrected_example], vocabulary)
    assert batch.observations.previous_actions.tolist() == [-1, 0, 1, 1, 2]
    assert batch.targets.labels.tolist() == [1, 2, 0, 0, 2]
    assert batch.targets.mask_steps.tolist() == [1, 4]


def test_default_sizes_match_the_official_model(vocabulary):
    with torch.device("meta"):
        agent = create_model(vocabulary, ModelSettings(), {"features": (7, 7, 512)})
    assert agent.action_head.in_features == 4648
    assert sum(parameter.numel() for parameter in agent.parameters()) == pytest.approx(45.7e6, abs=0.1e6)


@pytest.mark.parametrize(("pm", "head_count"), [("none", 0), ("time", 1), ("subgoal", 2), ("subtask", 2)])
def test_pm_sets_the_monitor_count(vocabulary, model_settings, pm, head_count):
    assert len(create_model(vocabulary, replace(model_settings, pm=pm), {}).monitors) == head_count


def test_sample_batches_contains_every_example_once(examples):
    batches = sample_batches(examples * 100, 3, np.random.default_rng(0))
    assert sorted(np.concatenate(batches)) == list(range(500))
    assert len(batches) == 167


def test_pose_encoding_repeats_at_the_interaction_pose():
    move_action, turn_action, pickup_action = (
        Action("go", forward=1),
        Action("turn", turn=1),
        Action("take", takes_mask=True),
    )
    odometer, poses = Odometer(), []
    for action in [move_action, move_action, pickup_action, *[move_action, turn_action] * 4, pickup_action]:
        odometer.advance(action)
        poses.append(odometer.encode_pose())
    assert [index for index, pose in enumerate(poses) if pose == poses[2]] == [2, 10, 11]

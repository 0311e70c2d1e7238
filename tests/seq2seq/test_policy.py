import numpy as np
import pytest
import torch
from torch.nn import functional as F

from seq2seq.batching import collate
from seq2seq.policy import Policy

MASK_SIZE = (30, 30)


def act_in_two_slots(agent, examples):
    """Assign each episode to the next free slot, and skip slot 7 at every third step."""
    policy, names = Policy(agent, MASK_SIZE), [action.name for action in agent.vocabulary.actions]
    results, pending_indices, indices_by_slot, step_count = (
        [[] for _ in examples],
        list(range(len(examples))),
        {},
        0,
    )
    while pending_indices or indices_by_slot:
        for slot in {7, 2} - indices_by_slot.keys():
            if pending_indices:
                indices_by_slot[slot] = pending_indices.pop()
                policy.start(slot, examples[indices_by_slot[slot]].instruction)
        step_count += 1
        slots = [slot for slot in indices_by_slot if slot != 7 or step_count % 3]
        steps = [(examples[indices_by_slot[slot]], len(results[indices_by_slot[slot]])) for slot in slots]
        previous_actions = [names[example.actions[time - 1]] if time else None for example, time in steps]
        observations = [{"features": example.observations["features"]()[time]} for example, time in steps]
        for slot, result in zip(slots, policy.act(slots, previous_actions, observations), strict=True):
            results[indices_by_slot[slot]].append(result)
            if len(results[indices_by_slot[slot]]) == len(examples[indices_by_slot[slot]].actions):
                del indices_by_slot[slot]
    return results


def test_stepwise_outputs_match_the_batched_forward_pass(agent, examples):
    for example, results in zip(examples, act_in_two_slots(agent, examples), strict=True):
        batch = collate([example], agent.vocabulary)
        outputs = agent(batch.text, batch.observations)
        expected = {"probabilities": outputs.action_logits.softmax(1), "attention": outputs.attention}
        if agent.pointer:
            expected["pointer"] = outputs.state.pointer.exp()
            assert [result.phrase for result in results] == outputs.state.pointer.argmax(1).tolist()
        for name, values in expected.items():
            np.testing.assert_allclose(
                [getattr(result, name) for result in results], values.detach(), atol=1e-5
            )
        assert [result.progress["segments"] for result in results] == pytest.approx(
            outputs.progress["segments"].tolist(), abs=1e-5
        )
        expected_actions = [agent.vocabulary.actions[index].name for index in outputs.action_logits.argmax(1)]
        assert [result.action for result in results] == expected_actions


@torch.no_grad()
def test_stepwise_masks_match_the_batched_forward_pass(agent, examples):
    batch = collate(examples, agent.vocabulary)
    step_indices, pad_steps = torch.arange(len(batch.targets.labels)), batch.observations.packing.pad
    for layer in (agent.mask_decoder.input, *agent.mask_decoder.convolutions):
        layer.weight.normal_()
    for norm in agent.mask_decoder.norms:
        norm.running_mean.zero_()
    # Biases are set so that about half of the steps are interactions, and half of the pixels are inside.
    logits = agent(batch.text, batch.observations).action_logits
    margin = logits[:, 2] - logits[:, [0, 1, 3]].amax(1)
    agent.action_head.bias -= torch.linalg.pinv(agent.action_embedding.weight)[:, 2] * margin.quantile(0.5)
    agent.mask_decoder.convolutions[-1].bias -= agent(
        batch.text, batch.observations, step_indices
    ).mask_logits.median()
    batched_logits = pad_steps(
        F.interpolate(
            agent(batch.text, batch.observations, step_indices).mask_logits, MASK_SIZE, mode="bilinear"
        )[:, 0]
    )
    interaction_count = 0
    for rows, results in zip(batched_logits.numpy(), act_in_two_slots(agent, batch.examples), strict=True):
        for logits, result in zip(rows, results, strict=False):
            assert (result.mask is not None) == (result.action == "take")
            if result.mask is not None:
                is_decisive = abs(logits) > 1e-3
                assert (
                    np.array_equal(result.mask[is_decisive], logits[is_decisive] > 0)
                    and 0.1 < result.mask.mean() < 0.9
                )
                interaction_count += 1
    assert 5 < interaction_count < len(step_indices) - 5

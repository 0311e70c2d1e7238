"""Step-by-step inference for a batch of concurrent episodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from seq2seq.batching import Observations, Packing, Text, to_device
from seq2seq.models.base import AgentModel, EncodedInstruction, Outputs, State
from seq2seq.observation_schema import ACTION, POSE, TARGET
from seq2seq.odometry import Odometer
from seq2seq.pointer import LOG_ZERO
from seq2seq.records import NO_ACTION, Array, Instruction


class PolicyOutput(NamedTuple):
    action: str
    mask: NDArray[np.bool_] | None
    phrase: int
    """The phrase index with the highest pointer probability or, without a pointer, the most attention."""
    progress: dict[str, float]
    probabilities: NDArray[np.float32]
    """[actions]"""
    attention: NDArray[np.float32]
    """[tokens]"""
    pointer: NDArray[np.float32] | None
    """[phrases]: the probability that each phrase is the current one."""
    targets: NDArray[np.float32] | None = None
    """The probability of each target, if the model predicts classes."""
    phrase_scores: NDArray[np.float32] | None = None
    """[phrases, actions]: the log-probability of each phrase and action, if the model has a `PhraseHead`."""


@dataclass(eq=False)
class _Episode:
    """One episode's state. Its tensors are set at the first step, with no batch axis and no padding."""

    instruction: Instruction
    odometer: Odometer = field(default_factory=Odometer)
    is_encoded: bool = False
    memory: Tensor = field(init=False)
    phrases: Tensor = field(init=False)
    hidden: Tensor = field(init=False)
    cell: Tensor = field(init=False)
    pointer: Tensor = field(init=False)
    action_log_likelihoods: NDArray[np.float32] | None = None
    """[phrases, actions]"""

    @property
    def phrase_count(self) -> int:
        return int(self.instruction.token_phrases[-1]) + 1


class Policy:
    """Runs one episode per integer slot. Any slots can be stepped together, or restarted at any time."""

    def __init__(self, agent: AgentModel, mask_size: tuple[int, int] | None = None) -> None:
        """Decode masks at `mask_size`, or no masks if it is None."""
        self.agent, self._mask_size = agent, mask_size
        self._episodes: dict[int, _Episode] = {}
        self._last_batch: tuple[list[_Episode], EncodedInstruction] | None = None

    def start(self, slot: int, instruction: Instruction) -> None:
        """Start an episode in `slot`, discarding the previous one."""
        self._episodes[slot] = _Episode(instruction)

    @torch.inference_mode()
    def act(
        self,
        slots: Sequence[int],
        previous_actions: Sequence[str | None],
        observations: Sequence[Mapping[str, Array]],
    ) -> list[PolicyOutput]:
        """Run one step in each of `slots`. A previous action is the executed one, or None at the start.

        Each observation has one step's array for every key of `agent.shapes` except `POSE`.
        """
        if not slots:
            return []
        vocabulary, episodes = self.agent.vocabulary, [self._episodes[slot] for slot in slots]
        previous_ids = [
            NO_ACTION if name is None else vocabulary.action_ids[name] for name in previous_actions
        ]
        arrays = {
            name: _advance_odometers(episodes, previous_ids, self.agent)
            if name == POSE
            else torch.from_numpy(np.stack([observation[name] for observation in observations]))
            for name in self.agent.shapes
        }
        return self._split_outputs(episodes, self.step(slots, torch.tensor(previous_ids), arrays))

    @torch.inference_mode()
    def step(self, slots: Sequence[int], previous_actions: Tensor, arrays: dict[str, Tensor]) -> Outputs:
        """Run one step on tensors with one row per slot. `arrays` includes `POSE`."""
        agent, episodes = self.agent, [self._episodes[slot] for slot in slots]
        if agent.training:
            agent.eval()
        if self._last_batch is None or self._last_batch[0] != episodes:
            self._encode_instructions([episode for episode in episodes if not episode.is_encoded])
            self._last_batch = episodes, self._pad_encodings(episodes)
        state = State(
            torch.stack([episode.hidden for episode in episodes]),
            torch.stack([episode.cell for episode in episodes]),
            _pad_rows([episode.pointer for episode in episodes], LOG_ZERO) if agent.pointer else None,
        )
        observations = Observations(Packing.from_lengths([1] * len(slots)), previous_actions, arrays)
        outputs = agent.decode(self._last_batch[1], state, to_device(observations, agent.device))
        _store_state(episodes, outputs.state)
        return outputs

    def _encode_instructions(self, episodes: list[_Episode]) -> None:
        if not episodes:
            return
        text = Text.from_instructions([episode.instruction for episode in episodes])
        encoded_instruction, state = self.agent.encode(to_device(text, self.agent.device))
        log_likelihoods = self.agent.predict_from_phrases(encoded_instruction).get(ACTION)
        for row, episode in enumerate(episodes):
            if log_likelihoods is not None:
                episode.action_log_likelihoods = log_likelihoods[row, : episode.phrase_count].cpu().numpy()
            # Clone, because a view would keep the whole batch in memory until its last episode ends.
            episode.memory = encoded_instruction.memory[row, : len(episode.instruction.tokens)].clone()
            if encoded_instruction.phrases is not None:
                episode.phrases = encoded_instruction.phrases[0][row, : episode.phrase_count].clone()
            episode.is_encoded = True
        _store_state(episodes, state)

    def _pad_encodings(self, episodes: list[_Episode]) -> EncodedInstruction:
        memory = _pad_with_bias([episode.memory for episode in episodes], -torch.inf)
        phrases = (
            _pad_with_bias([episode.phrases for episode in episodes], LOG_ZERO)
            if self.agent.pointer
            else None
        )
        return EncodedInstruction(*memory, phrases)

    def _split_outputs(self, episodes: list[_Episode], outputs: Outputs) -> list[PolicyOutput]:
        probabilities = outputs.acting_logits.softmax(1).cpu().numpy()
        attention = outputs.attention.cpu().numpy()
        log_pointers = None if outputs.state.pointer is None else outputs.state.pointer.cpu().numpy()
        progress = {name: values.tolist() for name, values in outputs.progress.items()}
        actions = probabilities.argmax(1)
        masks = self._decode_masks(
            outputs, np.flatnonzero(self.agent.vocabulary.takes_mask[actions]).tolist()
        )
        targets = outputs.head_logits[TARGET].softmax(1).cpu().numpy() if outputs.head_logits else None
        results = []
        for row, episode in enumerate(episodes):
            token_phrases = episode.instruction.token_phrases
            token_weights = attention[row, : len(token_phrases)]
            pointer = phrase_scores = None
            if log_pointers is not None:
                pointer = np.exp(log_pointer := log_pointers[row, : episode.phrase_count])
                if episode.action_log_likelihoods is not None:
                    phrase_scores = log_pointer[:, None] + episode.action_log_likelihoods
            phrase_weights = np.bincount(token_phrases + 1, token_weights)[1:] if pointer is None else pointer
            results.append(
                PolicyOutput(
                    action=self.agent.vocabulary.actions[actions[row]].name,
                    mask=masks.get(row),
                    phrase=int(phrase_weights.argmax()),
                    progress={name: values[row] for name, values in progress.items()},
                    probabilities=probabilities[row],
                    attention=token_weights,
                    pointer=pointer,
                    targets=None if targets is None else targets[row],
                    phrase_scores=phrase_scores,
                )
            )
        return results

    def _decode_masks(self, outputs: Outputs, rows: list[int]) -> dict[int, NDArray[np.bool_]]:
        if not rows or self.agent.mask_decoder is None or self._mask_size is None:
            return {}
        logits = self.agent.mask_decoder(outputs.readout[rows])
        logits = F.interpolate(logits, self._mask_size, mode="bilinear").squeeze(1)
        return dict(zip(rows, (logits > 0).cpu().numpy(), strict=True))


def _advance_odometers(episodes: list[_Episode], previous_ids: list[int], agent: AgentModel) -> Tensor:
    for episode, action in zip(episodes, previous_ids, strict=True):
        if action != NO_ACTION:
            episode.odometer.advance(agent.vocabulary.actions[action])
    return torch.from_numpy(np.array([episode.odometer.encode_pose() for episode in episodes], np.float16))


def _store_state(episodes: list[_Episode], state: State) -> None:
    for episode, hidden, cell in zip(episodes, state.hidden, state.cell, strict=True):
        episode.hidden, episode.cell = hidden, cell
    if state.pointer is not None:
        for episode, pointer in zip(episodes, state.pointer, strict=True):
            episode.pointer = pointer[: episode.phrase_count]


def _pad_rows(rows: list[Tensor], value: float = 0.0) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_value=value)


def _pad_with_bias(rows: list[Tensor], padding_bias: float) -> tuple[Tensor, Tensor]:
    """Return `rows` padded to [episodes, length, size], and a bias that is `padding_bias` on the padding."""
    return _pad_rows(rows), _pad_rows([row.new_zeros(len(row)) for row in rows], padding_bias)

"""The base class of all models: encoders, the attention decoder, the pointer and the progress monitors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seq2seq.batching import Observations, Text
from seq2seq.decoder import Weights, unroll
from seq2seq.devices import disable_autocast
from seq2seq.encoders import ENCODERS, LanguageEncoder
from seq2seq.observation_schema import ACTION, ORACLE_ACTION
from seq2seq.pointer import Pointer, create_initial_belief, pool_phrases
from seq2seq.records import Shape
from seq2seq.settings import ModelSettings
from seq2seq.vocabulary import UNKNOWN, Vocabulary

MONITORS = {"none": (), "time": ("time",), "subgoal": ("time", "segments"), "subtask": ("time", "segments")}
_TRANSFERABLE_SETTINGS = {"pm", "goal_only", "class_targets", "coarse_masks", "memory"}
"""Settings that, like the dropout rates, add a head, remove a head or affect no weight."""


class EncodedInstruction(NamedTuple):
    memory: Tensor
    """[episodes, tokens, size]"""
    token_bias: Tensor
    phrases: tuple[Tensor, Tensor] | None
    """The result of `pool_phrases`, if the model has a pointer."""


class State(NamedTuple):
    hidden: Tensor
    cell: Tensor
    pointer: Tensor | None


class Outputs(NamedTuple):
    """A model's outputs, with one row per packed step."""

    action_logits: Tensor
    progress: dict[str, Tensor]
    """Each monitor's estimate, from 0 to 1."""
    attention: Tensor
    """[steps, tokens]"""
    state: State
    """The state after each step."""
    readout: Tensor
    """The input of the monitors and the mask decoder."""
    mask_logits: Tensor | None = None
    """One row for each of `mask_steps`."""
    head_logits: Mapping[str, Tensor] = {}
    """The logits of the heads other than `ACTION`."""
    phrase_predictions: Mapping[str, Tensor] = {}
    """The output of `PhraseHead`, with one row per episode."""

    @property
    def acting_logits(self) -> Tensor:
        return self.head_logits.get(ORACLE_ACTION, self.action_logits)


class AgentModel(nn.Module, ABC):
    """A subclass supplies the heads, in `_create_heads` and `_apply_heads`."""

    required_observations: ClassVar[frozenset[str]] = frozenset()
    head_observations: ClassVar[frozenset[str]] = frozenset()
    """Observations that bypass the decoder."""
    addable_settings: ClassVar[frozenset[str]] = frozenset()
    """Flags that may be on in this model and off in the source of `load_weights`."""
    word_embedding_std: ClassVar[float | None] = None

    def __init__(self, vocabulary: Vocabulary, settings: ModelSettings, shapes: Mapping[str, Shape]) -> None:
        """`shapes` maps each observation's name to the shape of one step's array."""
        super().__init__()
        self.vocabulary, self.settings, self.shapes = vocabulary, settings, dict(shapes)
        size, embedding_size = settings.decoder_size, settings.embedding_size
        self.language_encoder = LanguageEncoder(len(vocabulary.words), settings, self.word_embedding_std)
        names = sorted((shapes.keys() & ENCODERS) - self.head_observations)
        encoders = {name: ENCODERS[name](shapes[name], settings) for name in names}
        self.encoders = nn.ModuleDict(encoders)
        input_size = embedding_size + sum(encoder.output_size for encoder in encoders.values())
        self.action_embedding = nn.Embedding(len(vocabulary.actions), embedding_size)
        self.start_embedding = nn.Parameter(torch.empty(1, embedding_size).uniform_(-0.1, 0.1))
        self.query = nn.Linear(size, size)
        # One LSTM cell. Its input matrix is split, so that `input_projection` covers all steps at once.
        self.input_projection = nn.Linear(input_size, 4 * size)
        self.context_projection = nn.Linear(size, 4 * size, bias=False)
        self.hidden_projection = nn.Linear(size, 4 * size, bias=False)
        for parameter in self.input_projection.parameters():
            nn.init.uniform_(parameter, -(size**-0.5), size**-0.5)
        self.pointer = Pointer(size) if settings.pointer else None
        self.readout_size = self._create_heads(input_size)
        self.monitors = nn.ModuleDict(
            {name: nn.Linear(self.readout_size, 1) for name in MONITORS[settings.pm]}
        )
        self.mask_decoder = self._create_mask_decoder()

    @abstractmethod
    def _create_heads(self, input_size: int) -> int:
        """Add the heads as submodules, and return the size of the readout."""

    @abstractmethod
    def _apply_heads(
        self, states: list[Tensor], phrases: list[Tensor], inputs: Tensor, arrays: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the readout and each head's logits.

        `states` are the hidden state and the context. `phrases` are the current and the next phrase's
        vectors, if the model uses them. `inputs` is the decoder's input.
        """

    def _create_mask_decoder(self) -> nn.Module | None:
        return None

    @property
    def looks_ahead(self) -> bool:
        """Whether the heads receive the next phrase."""
        return False

    @property
    def device(self) -> torch.device:
        return self.start_embedding.device

    def forward(self, text: Text, observations: Observations, mask_steps: Tensor | None = None) -> Outputs:
        """Run whole episodes, and decode masks only at `mask_steps`."""
        encoded_instruction, state = self.encode(text)
        outputs = self.decode(encoded_instruction, state, observations)
        outputs = outputs._replace(phrase_predictions=self.predict_from_phrases(encoded_instruction))
        if self.mask_decoder is None or mask_steps is None or not len(mask_steps):
            return outputs
        return outputs._replace(mask_logits=self.mask_decoder(outputs.readout.index_select(0, mask_steps)))

    def predict_from_phrases(self, encoded_instruction: EncodedInstruction) -> dict[str, Tensor]:
        return {}

    def _encode_phrases(self, memory: Tensor, text: Text) -> tuple[Tensor, Tensor]:
        """Return the result of `pool_phrases`. A subclass may append columns for its heads."""
        return pool_phrases(memory, text.token_phrases)

    def encode(self, text: Text) -> tuple[EncodedInstruction, State]:
        memory, bias, summary = self.language_encoder(text.tokens, text.lengths)
        with disable_autocast(memory):
            phrases = self._encode_phrases(memory, text) if self.pointer else None
        pointer = create_initial_belief(phrases[1]) if phrases else None
        return EncodedInstruction(memory, bias, phrases), State(summary, torch.zeros_like(summary), pointer)

    def decode(
        self, encoded_instruction: EncodedInstruction, state: State, observations: Observations
    ) -> Outputs:
        """Continue from `state` for the steps in `observations`: all in training, and one in acting."""
        packing, arrays = observations.packing, observations.arrays
        action_embeddings = torch.cat([self.start_embedding, self.action_embedding.weight])
        embeddings = {name: encoder(arrays[name]).float() for name, encoder in self.encoders.items()}
        embeddings["last_action"] = F.embedding(observations.previous_actions + 1, action_embeddings)
        # The stored weights' columns are sorted by observation name.
        inputs = torch.cat([embeddings[name] for name in sorted(embeddings)], 1)

        dropout_masks = None
        if self.training and (probability := self.settings.state_dropout):
            dropout_masks = F.dropout(inputs.new_ones(2, len(inputs), state.cell.shape[1]), probability)
        weights = Weights(
            self.query.weight, self.hidden_projection.weight, self.context_projection.weight, self.query.bias
        )
        projected_inputs = self.input_projection(inputs)
        hidden, cell, context, attention = unroll(
            weights,
            encoded_instruction.memory,
            encoded_instruction.token_bias,
            projected_inputs,
            *state[:2],
            dropout_masks,
            packing,
        )
        pointer, phrases = None, []
        if self.pointer is not None and encoded_instruction.phrases is not None and state.pointer is not None:
            extended_vectors, bias = encoded_instruction.phrases
            vectors = extended_vectors[..., : hidden.shape[1]]
            with disable_autocast(hidden):
                pointer = self.pointer(hidden, vectors, bias, state.pointer, packing)
                probabilities = pointer.exp()
                phrases = [packing.pack(packing.pad(probabilities) @ extended_vectors)]
                if self.looks_ahead:  # Add the phrase that follows the previous step's phrase.
                    previous_probabilities = torch.cat([state.pointer.exp(), probabilities]).index_select(
                        0, packing.previous_rows
                    )
                    phrases.append(packing.pack(packing.pad(previous_probabilities[:, :-1]) @ vectors[:, 1:]))
        readout, logits = self._apply_heads([hidden, context], phrases, inputs, arrays)
        with disable_autocast(readout):
            progress = {name: head(readout).sigmoid().squeeze(1) for name, head in self.monitors.items()}
        action_logits, state = logits.pop(ACTION), State(hidden, cell, pointer)
        return Outputs(action_logits, progress, attention, state, readout, head_logits=logits)

    def find_incompatible_setting(self, target: ModelSettings) -> str | None:
        """Return the first setting that prevents loading these weights into a model with `target`."""
        for name in target.__struct_fields__:
            value = getattr(target, name)
            is_transferable = name in _TRANSFERABLE_SETTINGS or name.endswith("_dropout")
            if value != getattr(self.settings, name) and not (
                is_transferable or (value and name in self.addable_settings)
            ):
                return name
        return None

    def load_weights(self, source: "AgentModel") -> None:
        """Copy the weights of `source`, so that both models predict the same.

        Appended words start as the unknown word and new inputs with zero weights. New heads, and the
        lexicon's rows for appended words, are unchanged.
        """
        weights = self.state_dict()
        for name, tensor in source.state_dict().items():
            if name == "language_encoder.embedding.weight":
                weights[name] = torch.cat(
                    [tensor, tensor[UNKNOWN].expand(len(weights[name]) - len(tensor), -1)]
                )
            elif name == "lexicon.scores":
                weights[name] = torch.cat([tensor, weights[name][len(tensor) :]])
            elif name in weights:
                weights[name] = (
                    tensor if tensor.shape == weights[name].shape else self._pad_weight(name, source)
                )
        self.load_state_dict(weights)

    def _pad_weight(self, name: str, source: "AgentModel") -> Tensor:
        """Return the weight `name` of `source`, with zero columns for the inputs of `addable_settings`."""
        raise NotImplementedError

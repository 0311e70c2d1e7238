"""The model that predicts its target by class and navigates with that target's row of a semantic map."""

from collections.abc import Mapping
from math import prod

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from seq2seq.batching import Text
from seq2seq.devices import disable_autocast
from seq2seq.encoders import get_object_targets, scatter_object_column
from seq2seq.lexicon import Lexicon
from seq2seq.models.base import AgentModel, EncodedInstruction
from seq2seq.observation_schema import (
    ACTION,
    BEARINGS,
    BYTE_UNIT,
    FINE_UNIT,
    INTERACTION,
    LANDMARK,
    LOCAL_OCCUPANCY,
    OBJECTS,
    ORACLE_ACTION,
    POSE,
    RUN_LENGTH,
    TARGET,
    WAYPOINT_BINS,
    BearingColumn,
    ObjectColumn,
)
from seq2seq.odometry import POSE_SIZE
from seq2seq.pointer import LOG_ZERO
from seq2seq.records import Shape
from seq2seq.settings import ModelSettings
from seq2seq.vocabulary import Vocabulary

_LATERAL_THRESHOLDS = (-6, -3.5, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 3.5, 6)
_THRESHOLDS = {
    BearingColumn.AHEAD: (-3, -1.5, -0.5, 0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 8),
    BearingColumn.RIGHT: _LATERAL_THRESHOLDS,
    BearingColumn.PITCH_CHANGE: tuple(index - 4.5 for index in range(10)),
    BearingColumn.POSE_AHEAD: (-4, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 3.5, 5.5, 8),
    BearingColumn.POSE_RIGHT: _LATERAL_THRESHOLDS,
    BearingColumn.POSE_DISTANCE: tuple(index / 2 for index in range(1, 11)),
}
"""A soft thermometer code for each column, because a difference of one cell decides when to turn."""
_BEARING_SIZE, _OCCUPANCY_SIZE = 32, 64


class SemanticModel(AgentModel):
    required_observations = frozenset({OBJECTS})
    head_observations = frozenset({POSE})
    word_embedding_std = 0.3  # Training is too short to overwrite a large initial embedding of a rare word.

    @property
    def looks_ahead(self) -> bool:
        return self.settings.lookahead and self.settings.pointer

    def _create_heads(self, input_size: int) -> int:
        size = self.settings.decoder_size
        readout_size = (2 + self.settings.pointer + self.looks_ahead) * size
        self.phrase_head = PhraseHead(size, self.vocabulary) if self.looks_ahead else None
        self.controller = Controller(readout_size, input_size, self.shapes, self.vocabulary, self.settings)
        self.lexicon = None
        if self.settings.lexicon and self.settings.pointer:
            self.lexicon = Lexicon(len(self.vocabulary.words), len(self.vocabulary.classes), readout_size)
        return readout_size

    def _encode_phrases(self, memory: Tensor, text: Text) -> tuple[Tensor, Tensor]:
        vectors, bias = super()._encode_phrases(memory, text)
        if self.lexicon:
            vectors = torch.cat([vectors, self.lexicon.find_mentions(text, vectors.shape[1])], 2)
        return vectors, bias

    def _apply_heads(
        self, states: list[Tensor], phrases: list[Tensor], inputs: Tensor, arrays: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        size = self.settings.decoder_size
        readout = torch.cat([*states, *(vectors[:, :size] for vectors in phrases)], 1)
        class_logits = self.lexicon(readout, phrases[0][:, size:]) if self.lexicon else None
        return readout, self.controller(readout, inputs, arrays, class_logits)

    def predict_from_phrases(self, encoded: EncodedInstruction) -> dict[str, Tensor]:
        if not (self.phrase_head and encoded.phrases):
            return {}
        return self.phrase_head(encoded.phrases[0][..., : self.settings.decoder_size])


class PhraseHead(nn.Module):
    """Predicts from a phrase alone its actions, their target class and the length of its forward run."""

    def __init__(self, phrase_size: int, vocabulary: Vocabulary) -> None:
        super().__init__()
        self._sizes = {
            ACTION: len(vocabulary.actions),
            TARGET: len(vocabulary.classes),
            RUN_LENGTH: len(WAYPOINT_BINS[RUN_LENGTH]),
        }
        self.output = nn.Linear(phrase_size, sum(self._sizes.values()))

    def forward(self, phrases: Tensor) -> dict[str, Tensor]:
        """Map [episodes, phrases, size] to each head's log-probabilities [episodes, phrases, labels]."""
        heads = zip(
            self._sizes, self.output(phrases).float().split(list(self._sizes.values()), 2), strict=True
        )
        return {name: logits.log_softmax(2) for name, logits in heads}


class GeometryEncoder(nn.Module):
    """Encodes `LOCAL_OCCUPANCY`, and the `BEARINGS` rows of the most probable target and landmark."""

    output_size = 2 * _BEARING_SIZE + _OCCUPANCY_SIZE
    thresholds: Tensor
    facings: Tensor
    bits: Tensor

    def __init__(self, shapes: Mapping[str, Shape]) -> None:
        super().__init__()
        self.register_buffer(
            "thresholds", FINE_UNIT * torch.tensor([*_THRESHOLDS.values()]), persistent=False
        )
        self.register_buffer("facings", torch.arange(1, 5), persistent=False)
        self.register_buffer("bits", 2 ** torch.arange(3), persistent=False)
        self.bearing = nn.Linear(sum(buffer.numel() for buffer in self.buffers()), _BEARING_SIZE)
        self.floor = nn.Linear(prod(shapes[LOCAL_OCCUPANCY]), _OCCUPANCY_SIZE)

    def forward(self, row_weights: Tensor, arrays: Mapping[str, Tensor]) -> Tensor:
        """`row_weights` [steps, 2, rows] is each row's probability of being the target and the landmark."""
        probability, index = row_weights.flatten(0, 1).max(1)
        rows = (
            arrays[BEARINGS].gather(1, index.view(-1, 2, 1).expand(-1, -1, len(BearingColumn))).flatten(0, 1)
        )
        facing, first_actions = (
            rows[:, BearingColumn.FACING, None],
            rows[:, BearingColumn.FIRST_ACTIONS, None],
        )
        distances = ((rows[:, : BearingColumn.FACING, None] - self.thresholds) / FINE_UNIT).clamp(-0.5, 0.5)
        flags = [2.0 * (facing == self.facings), 2.0 * (first_actions & self.bits > 0)]
        bearings = F.relu(self.bearing(torch.cat([distances.flatten(1), *flags], 1)))
        bearings = bearings * (2 * probability[:, None] * (facing > 0))
        occupancy = F.relu(self.floor(arrays[LOCAL_OCCUPANCY].flatten(1) / BYTE_UNIT))
        return torch.cat([bearings.view(len(occupancy), -1), occupancy], 1)


class Controller(nn.Module):
    """Predicts the next interaction and its target, then computes action logits from that target's row."""

    is_navigation: Tensor

    def __init__(
        self,
        readout_size: int,
        input_size: int,
        shapes: Mapping[str, Shape],
        vocabulary: Vocabulary,
        settings: ModelSettings,
    ) -> None:
        super().__init__()
        size, class_count, action_count = (
            settings.decoder_size,
            len(vocabulary.classes),
            len(vocabulary.actions),
        )
        row_size, mlp_size = len(ObjectColumn) - 1, settings.steering_size or size
        self._sizes, self._uses_pose = [2 * class_count, class_count, action_count, row_size], settings.pose
        self.hidden = nn.Linear(readout_size, size)
        self.interaction_head = nn.Linear(size, sum(self._sizes))
        self.presence_weights = nn.Parameter(torch.zeros(2, 2 * class_count))
        self.geometry = self.waypoint_head = None
        if settings.geometry:
            self.geometry = GeometryEncoder(shapes)
            self.waypoint_head = nn.Linear(mlp_size, sum(map(len, WAYPOINT_BINS.values())))
            self.landmark_weights = nn.Parameter(torch.zeros(2))
            input_size += self.geometry.output_size
        self.policy_mlp = nn.Sequential(
            nn.Linear(size + input_size + 2 * row_size + action_count, mlp_size),
            nn.ReLU(),
            nn.Linear(mlp_size, mlp_size),
            nn.ReLU(),
        )
        # Only this head receives the pose: the expert retraces its steps, and the oracle's routes do not.
        self.imitation_head = nn.Sequential(
            nn.Linear(mlp_size + settings.pose * POSE_SIZE, mlp_size),
            nn.ReLU(),
            nn.Linear(mlp_size, action_count + 1),
        )
        self.oracle_head = nn.Linear(mlp_size, action_count + 1) if settings.advice else None
        is_navigation = [bool(action.forward or action.turn or action.pitch) for action in vocabulary.actions]
        self.register_buffer("is_navigation", torch.tensor(is_navigation), persistent=False)

    def forward(
        self, readout: Tensor, inputs: Tensor, arrays: Mapping[str, Tensor], class_logits: Tensor | None
    ) -> dict[str, Tensor]:
        """`class_logits`, [steps, classes], are added to those of both targets of each class."""
        objects = arrays[OBJECTS]
        hidden, row_targets = F.relu(self.hidden(readout)), get_object_targets(objects)
        rows = objects[..., ObjectColumn.IS_KNOWN :] / BYTE_UNIT
        targets, landmarks, interactions, query = self.interaction_head(hidden).float().split(self._sizes, 1)
        interactions = interactions.masked_fill(self.is_navigation, LOG_ZERO).log_softmax(1)
        if class_logits is not None:
            targets = targets + class_logits.repeat(1, 2)
        # Favour the classes that are present, which resolves "the table" to this room's table class.
        columns = ObjectColumn.IS_KNOWN, ObjectColumn.IS_REACHABLE
        for column, weights in zip(columns, self.presence_weights, strict=True):
            targets = targets.addcmul(scatter_object_column(objects, column, len(weights)), weights, value=4)
        with disable_autocast(rows):
            # Score each row against the query, which resolves references such as "on your left".
            row_scores, landmark_weights = (query[:, None] @ rows.mT).squeeze(1), landmarks.softmax(1)
            if self.geometry is not None:  # Favour objects on the landmark, as in "the knife on the table".
                parents = arrays[BEARINGS][..., BearingColumn.PARENT_CLASS].long()
                scale, bias = 4 * self.landmark_weights
                row_scores = row_scores + (scale * landmark_weights.gather(1, parents) + bias) * (parents > 0)
            targets = targets.scatter_add(1, row_targets, row_scores)
            distributions = [targets.detach().softmax(1), F.pad(landmark_weights, (0, landmarks.shape[1]))]
            row_weights = torch.stack(distributions, 1).gather(2, row_targets[:, None].expand(-1, 2, -1))
            map_features = [3 * (row_weights @ rows).flatten(1), interactions.detach().exp()]
        if self.geometry is not None:
            map_features.append(self.geometry(row_weights.detach(), arrays))
        features = self.policy_mlp(torch.cat([hidden, inputs, *map_features], 1))
        logits = {TARGET: targets, LANDMARK: landmarks, INTERACTION: interactions}
        pose = [arrays[POSE].float()] if self._uses_pose else []
        imitation_features = self.imitation_head[0](torch.cat([features, *pose], 1)).relu()
        action_scores = {ACTION: self.imitation_head[-1](imitation_features)}
        if self.waypoint_head is not None:
            waypoints = self.waypoint_head(imitation_features).float()
            logits |= zip(
                WAYPOINT_BINS, waypoints.split(list(map(len, WAYPOINT_BINS.values())), 1), strict=True
            )
        if self.oracle_head is not None:
            action_scores[ORACLE_ACTION] = self.oracle_head(features)
        for name, scores in action_scores.items():  # The last column is the logit of not navigating.
            logits[name] = torch.where(
                self.is_navigation, scores[:, :-1].float(), scores[:, -1:] + interactions
            )
        return logits

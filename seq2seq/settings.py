"""Model and training settings, with ALFRED's baseline as the default. This module does not import torch."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Size = Annotated[int, Meta(ge=1, le=16_384)]
Count = Annotated[int, Meta(ge=1)]
Probability = Annotated[float, Meta(ge=0, lt=1)]
Weight = Annotated[float, Meta(ge=0, le=1e6)]
Monitors = Literal["none", "time", "subgoal", "subtask"]


class ModelSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Model"""

    pm: Monitors = "subtask"
    """Progress monitors: none, time only, or time and the completed fraction of subgoals or sub-tasks."""
    vision: str = "resnet"
    """The agent's input. `resnet`: ResNet-18 frame features. `features`: those of another network.
    `semantic`: a map from ground-truth classes and depth. `rgb`: a map from colour frames, through a
    perception network. `none`: only language and past actions; it cannot act."""
    goal_only: bool = False
    """Read the goal sentence without the steps, in training, scoring and acting."""
    class_targets: bool = False
    """With frame features, predict the target's class instead of a mask. A semantic agent always does."""
    memory: bool = True
    """With --vision semantic or rgb, use the map. Otherwise the network receives only the visible objects."""
    advice: bool = False
    """With --vision semantic or rgb, train an extra head on the oracle's actions, and act with that head."""
    geometry: bool = False
    """With --vision semantic or rgb, use the local occupancy and targets' bearings, and predict waypoints."""
    embedding_size: Size = 100
    """Size of the word and action embeddings."""
    encoder_size: Size = 512
    """Hidden size of each direction of the language LSTM. The decoder's is twice this."""
    vision_channels: tuple[Size, Size] = (256, 64)
    """Channels after each of the two convolutions."""
    vision_size: Size = 2500
    """Size of a frame's embedding."""
    steering_size: Size | None = None
    """With --vision semantic or rgb, the hidden size of the policy MLP. Default: the decoder's."""
    mask_channels: Annotated[int, Meta(ge=4, le=1024)] = 64
    """Channels of the mask decoder's first 7 x 7 map."""
    coarse_masks: bool = False
    """Decode and train masks at 56 x 56 pixels, and upsample them only for acting."""
    frame_dropout: Probability = 0.3
    """Dropout on the frame features."""
    state_dropout: Probability = 0.3
    """Dropout on the decoder's hidden and cell states."""
    language_dropout: Probability = 0.0
    """Dropout on the word embeddings and on the encoded instruction."""
    pose: bool = False
    """Add the camera pitch and the dead-reckoned pose to the input."""
    pointer: bool = False
    """Predict a pointer that advances through the phrases, and use the current phrase as input."""
    lookahead: bool = False
    """With --pointer and --vision semantic, also use the next phrase, and predict each phrase's actions."""
    lexicon: bool = False
    """With --pointer and --vision semantic or rgb, favour the targets that the nearby phrases name."""

    @property
    def has_vision(self) -> bool:
        return self.vision != "none"

    @property
    def reads_features(self) -> bool:
        return self.vision in ("resnet", "features")

    @property
    def predicts_masks(self) -> bool:
        return self.reads_features and not self.class_targets

    @property
    def predicts_classes(self) -> bool:
        return self.has_vision and not self.predicts_masks

    @property
    def decoder_size(self) -> int:
        return 2 * self.encoder_size


class TrainingSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Training"""

    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    """Random seed for the initial weights, the episode order and dropout."""
    epochs: Count = 20
    """Number of passes over the training episodes."""
    early_stopping_epochs: Count | None = None
    """Stop once the best checkpoint on valid_seen is this many epochs old."""
    validation_epochs: Count = 1
    """Score the validation splits after every this many epochs, and after the last."""
    max_steps: Count | None = None
    """Stop after this many updates. --resume continues from there."""
    batch_size: Count = 8
    """Episodes per update, summed over all processes."""
    max_batch_actions: Count = 1024
    """Memory limit: a batch with more actions is split into micro-batches, with gradient accumulation."""
    optimizer: Literal["adam", "muon"] = "adam"
    """`muon` orthogonalises the updates of the hidden matrices, and uses Adam for the other weights."""
    rate: Annotated[float, Meta(gt=0, le=10)] = 1e-4
    """The learning rate."""
    schedule: Literal["step", "linear"] = "step"
    """`step` divides the learning rate by 10 every --decay-epochs; `linear` warms up, then decays to 0."""
    decay_epochs: Count = 10
    """Epochs between two decays of the `step` schedule."""
    weight_decay: Weight = 0.0
    """Decoupled weight decay."""
    max_gradient_norm: Annotated[float, Meta(gt=0)] | None = None
    """Clip gradients to this norm."""
    teacher_forcing: bool = True
    """Feed back the expert's previous action. Otherwise use the prediction, as the official code does."""
    advised_episodes: Annotated[int, Meta(ge=0)] = 0
    """With --advice, the number of DAgger episodes that the oracle labels before each epoch."""
    mirrored_share: Probability = 0.0
    """With --vision semantic or rgb, the fraction of English episodes in which left and right are swapped."""
    spliced_share: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """With --vision semantic or rgb, the fraction of episodes that start with part or all of another one."""
    goal_only_share: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """The fraction of episodes in which the model reads the goal sentence without the steps."""
    monitor_weight: Weight = 0.1
    """Weight of each monitor's squared error."""
    pointer_weight: Weight = 0.5
    """With --pm subtask, the weight of the loss of --pointer."""
    min_confidence: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """Exclude sub-tasks of lower confidence from the monitor and pointer losses."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """Precision of the matrix products. Weights and optimizer state stay float32."""
    checkpoint_minutes: Annotated[float, Meta(ge=0)] = 10.0
    """Maximum interval between two checkpoints. One is also written after each epoch and on Ctrl-C."""


def needs_phrase_labels(model: ModelSettings, training: TrainingSettings) -> bool:
    """Return whether the pointer is supervised. Only `pm="subtask"` may use an alignment."""
    return model.pm == "subtask" and model.pointer and training.pointer_weight > 0

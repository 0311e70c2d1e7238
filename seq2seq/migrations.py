"""Migrations from each older checkpoint format to the next. This module does not import torch."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

FORMAT = 4
Header = dict[str, Any]
T = TypeVar("T")

_REMOVED_SETTINGS = ("balance", "attention_weight")
_FORMAT_1_MODULES = {
    "first_action": "start_embedding",
    "language.words": "language_encoder.embedding",
    "language.onward": "language_encoder.forward_lstm",
    "language.reverse": "language_encoder.backward_lstm",
    "language.pool": "language_encoder.pool",
    "vision.positions": "encoders.features.pointwise",
    "vision.output": "encoders.features.output",
    "actions": "action_embedding",
    "query": "query",
    "from_inputs": "input_projection",
    "from_context": "context_projection",
    "from_hidden": "hidden_projection",
    "pointer.moves": "pointer.moves",
    "pointer.keys": "pointer.keys",
    "pointer.queries": "pointer.queries",
    "read_phrase": "phrase_projection",
    "actor": "action_head",
    "monitors.time": "monitors.time",
    "monitors.segments": "monitors.segments",
    "masks.input": "mask_decoder.input",
    "masks.convolutions": "mask_decoder.convolutions",
    "masks.norms": "mask_decoder.norms",
}
"""Maps format 1's module names to format 2's, in the order in which format 1 indexed its parameters."""
_FORMAT_1_PARAMETERS = ("", "weight", "bias", "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
"""The order of the parameters within a layer. Any other tensor is a buffer."""
_FORMAT_1_KEY = re.compile(rf"({'|'.join(map(re.escape, _FORMAT_1_MODULES))})(?:\.(\d+))?(?:\.(\w+))?")
_FORMAT_3_CONTROLLER = {
    "intention": "interaction_head",
    "presence": "presence_weights",
    "on_landmark": "landmark_weights",
    "steering": "policy_mlp",
    "imitation": "imitation_head",
    "advice": "oracle_head",
    "foresight": "waypoint_head",
}
_FORMAT_3_KEY = re.compile(rf"(?<=controller\.)({'|'.join(_FORMAT_3_CONTROLLER)})\b")


def migrate_checkpoint(header: Header, tensors: dict[str, T]) -> tuple[Header, dict[str, T]]:
    """Convert an older format's header and tensors to `FORMAT`. Return any other format unchanged."""
    if header.get("format") == 1:
        model = header["model"]
        shapes: dict[str, tuple[int, ...]] = {"features": (7, 7, 512)} if model["vision"] == "resnet" else {}
        header = header | {"format": 2, "shapes": shapes | ({"pose": (66,)} if model["pose"] else {})}
        tensors = migrate_format_1_tensors(tensors)
    if header.get("format") in (2, 3):  # Format 3 only added `vocabulary.splitter`, which is ignored.
        training, removed_settings = header["training"], header.get("removed_settings", {})
        if header["model"]["pm"] == "subtask":  # These settings had no effect with any other monitor.
            removed_settings = removed_settings | {
                name: training[name] for name in _REMOVED_SETTINGS if training.get(name)
            }
        header = header | {
            "format": 4,
            "training": drop_removed_settings(training),
            "removed_settings": removed_settings,
        }
        tensors = {
            _FORMAT_3_KEY.sub(lambda match: _FORMAT_3_CONTROLLER[match[0]], key): tensor
            for key, tensor in tensors.items()
        }
    return header, tensors


def drop_removed_settings(training: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored training settings without the keys that `TrainingSettings` no longer has."""
    return {name: value for name, value in training.items() if name not in _REMOVED_SETTINGS}


def migrate_format_1_tensors(tensors: dict[str, T]) -> dict[str, T]:
    """Rename the weights, and key the optimizer state by parameter name instead of by index."""
    weights, sort_keys = {}, {}
    for key, tensor in tensors.items():
        if match := _FORMAT_1_KEY.fullmatch(key):
            module, layer, leaf = match.groups("")
            name = _FORMAT_1_MODULES[module] + key.removeprefix(module)
            weights[name] = tensor
            if leaf in _FORMAT_1_PARAMETERS:
                sort_keys[name] = (
                    list(_FORMAT_1_MODULES).index(module),
                    layer,
                    _FORMAT_1_PARAMETERS.index(leaf),
                )
    parameters = sorted(sort_keys, key=sort_keys.__getitem__)
    return weights | {
        f"optimizer/{parameters[int(match[1])]}/{match[2]}": tensor
        for key, tensor in tensors.items()
        if (match := re.fullmatch(r"optimizer/(\d+)/(\w+)", key))
    }

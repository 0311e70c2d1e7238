"""Conversion of a recording's steps to the arrays of an example."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from alfred_ext.navigation.action_selection import ACTION_NAMES
from alfred_ext.navigation.observation import GEOMETRY_ARRAYS, SHAPES, remove_map_features
from alfred_ext.navigation.path_planner import DOWN, MOVE
from alfred_ext.worlds.grid import DIRECTIONS, iterate_poses
from seq2seq.models.base import AgentModel
from seq2seq.observation_schema import INTERACTION, LANDMARK, ORACLE_ACTION, POSE, TARGET, WAYPOINT_BINS
from seq2seq.odometry import encode_poses
from seq2seq.records import NO_LABEL, Array, Example, Shape
from seq2seq.settings import ModelSettings

_ORIGIN = dict.fromkeys(("x", "z", "rotation", "horizon"), 0)


def get_map_shapes(model: ModelSettings) -> dict[str, Shape]:
    return {name: shape for name, shape in SHAPES.items() if model.geometry or name not in GEOMETRY_ARRAYS}


def select_observations(arrays: Array | Mapping[str, Array], model: ModelSettings) -> dict[str, Array]:
    """Return what `model` observes of a recording, or of one step's arrays."""
    observations = {name: arrays[name] for name in get_map_shapes(model)}
    return observations if model.memory else remove_map_features(observations)


def build_head_labels(steps: Array, is_expert: bool) -> dict[str, Array]:
    labels = {name: steps[name].astype(np.int64) for name in (ORACLE_ACTION, INTERACTION, TARGET, LANDMARK)}
    empty_labels = dict.fromkeys(WAYPOINT_BINS, np.full(len(steps), NO_LABEL))
    return labels | (_label_waypoints(steps["action"]) if is_expert else empty_labels)


def _label_waypoints(actions: Array) -> dict[str, Array]:
    """Label each navigation step with the offset to the navigation's end, and with its next forward run."""
    times, is_navigating = np.arange(len(actions)), actions <= DOWN

    def find_next_times(condition: Array) -> Array:
        return np.minimum.accumulate(np.where(condition, times, times[-1])[::-1])[::-1]

    poses = iterate_poses(_ORIGIN, [ACTION_NAMES[action] for action in actions[:-1]])
    x, z, headings = np.array([pose for pose, _ in poses]).T
    ends, (forward_x, forward_z) = find_next_times(~is_navigating), np.array(DIRECTIONS)[headings].T
    x, z = x[ends] - x, z[ends] - z
    distances = (
        x * forward_x + z * forward_z,
        x * forward_z - z * forward_x,
        find_next_times(actions != MOVE) - times,
    )
    return {
        name: np.where(is_navigating, values.clip(bins[0], bins[-1]) - bins[0], NO_LABEL)
        for (name, bins), values in zip(WAYPOINT_BINS.items(), distances, strict=True)
    }


def build_on_policy_example(steps: Array, demonstration: Example, model: AgentModel) -> Example:
    """Convert `steps` to an example with the monitor targets of the most similar `demonstration` steps.

    The pointer gets no labels, since the agent's own route does not follow the phrases.
    """
    similar_steps = np.minimum(steps["step"], len(demonstration.actions) - 1)
    observations = select_observations(steps, model.settings)
    if model.settings.pose:
        observations[POSE] = encode_poses([model.vocabulary.actions[action] for action in steps["action"]])
    return replace(
        demonstration,
        actions=steps["action"].astype(np.int64),
        labels=np.full(len(steps), NO_LABEL),
        observations=observations,
        head_labels=build_head_labels(steps, is_expert=False),
        progress={name: values[similar_steps] for name, values in demonstration.progress.items()},
        phrases=None if demonstration.phrases is None else np.full(len(steps), NO_LABEL),
    )

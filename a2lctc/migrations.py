"""Conversion of older model files to the current format. No other module tests a format version."""

from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from a2lctc.settings import Settings
from a2lctc.vocabulary import Vocabulary

FORMAT = 4
_FORMAT_1_CATEGORY_PENALTY = 8.0
_FORMAT_3_UNIFORM_PRIOR_NATS = 0.25

Arrays = dict[str, NDArray[Any]]


def migrate_model(
    version: int, settings: Settings, vocabulary: Vocabulary, weights: Arrays
) -> tuple[Settings, Arrays]:
    """Return the settings and weights that reproduce the spans and confidences of a `version` file."""
    if settings.method != "a2lctc-plus":
        return settings, weights
    action_count = len(vocabulary.actions)
    if version < 2:
        if settings.kind_penalty is None:
            settings = replace(settings, kind_penalty=_FORMAT_1_CATEGORY_PENALTY)
        weights = weights | {
            "run_sharing": np.zeros(()),
            "seen_details": np.ones((action_count, len(vocabulary.details)), np.bool_),
            "mixing_prior": np.zeros(0),
            "anchors_in_context": np.array(not vocabulary.merges_runs),
        }
    if version < 3:
        weights = weights | {"step_ends": np.zeros((action_count, action_count))}
    if version < 4:
        weights = weights | {
            "uniform_prior": np.array(_FORMAT_3_UNIFORM_PRIOR_NATS * (not vocabulary.merges_runs))
        }
    return settings, weights

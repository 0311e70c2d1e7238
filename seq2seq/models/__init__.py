"""The model architectures, and the factory that selects one."""

from collections.abc import Mapping

from seq2seq.models.base import AgentModel
from seq2seq.models.baseline import BaselineModel
from seq2seq.models.semantic import SemanticModel
from seq2seq.records import Shape
from seq2seq.settings import ModelSettings
from seq2seq.vocabulary import Vocabulary

_MODELS: tuple[type[AgentModel], ...] = (SemanticModel, BaselineModel)


def create_model(vocabulary: Vocabulary, settings: ModelSettings, shapes: Mapping[str, Shape]) -> AgentModel:
    """Create the first of `_MODELS` whose required observations are all keys of `shapes`."""
    model_class = next(model for model in _MODELS if model.required_observations <= shapes.keys())
    return model_class(vocabulary, settings, shapes)

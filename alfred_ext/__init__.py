"""Sub-tasks, agents and rollouts for ALFRED. Names are imported on first use, as torch is slow to load."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import gymnasium

if TYPE_CHECKING:
    from alfred_ext.agents.official_checkpoint import import_checkpoint
    from alfred_ext.agents.policy import load_agent
    from alfred_ext.agents.rgb import load_perception
    from alfred_ext.core.errors import UserError
    from alfred_ext.data.corpus import read_corpus
    from alfred_ext.perception.extractor import FrameExtractor
    from alfred_ext.perception.feature_extraction import build_store
    from alfred_ext.rollout import rollout
    from alfred_ext.segmenting.annotation import segment
    from alfred_ext.training.evaluation import evaluate
    from alfred_ext.training.subtask_dataset import SubtaskDataset
    from alfred_ext.training.train import train

__all__ = [
    "FrameExtractor",
    "SubtaskDataset",
    "UserError",
    "build_store",
    "evaluate",
    "import_checkpoint",
    "load_agent",
    "load_perception",
    "read_corpus",
    "rollout",
    "segment",
    "train",
]

_MODULE_BY_NAME = {
    "FrameExtractor": "alfred_ext.perception.extractor",
    "SubtaskDataset": "alfred_ext.training.subtask_dataset",
    "UserError": "alfred_ext.core.errors",
    "build_store": "alfred_ext.perception.feature_extraction",
    "evaluate": "alfred_ext.training.evaluation",
    "import_checkpoint": "alfred_ext.agents.official_checkpoint",
    "load_agent": "alfred_ext.agents.policy",
    "load_perception": "alfred_ext.agents.rgb",
    "read_corpus": "alfred_ext.data.corpus",
    "segment": "alfred_ext.segmenting.annotation",
    "train": "alfred_ext.training.train",
}

gymnasium.register("Alfred-v0", "alfred_ext.worlds.gymnasium_env:GymnasiumEnv")
gymnasium.register("AlfredSkills-v0", "alfred_ext.worlds.skill_env:SkillEnv")


def __getattr__(name: str) -> Any:
    if name == "rollout":  # The package is callable.
        return import_module(f"{__name__}.{name}")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

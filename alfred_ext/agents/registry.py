"""Maps each value of `--vision` to its agent. Agents are imported on first use, as torch is slow to import.

To add an agent, subclass `Agent` in a new module and add an entry to `AGENTS`.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from alfred_ext.core.errors import UserError

if TYPE_CHECKING:
    from alfred_ext.agents.base import Agent
    from alfred_ext.perception.feature_sources import FeatureSource
    from seq2seq.settings import ModelSettings


class AgentSpec(NamedTuple):
    entry_point: str
    """The `Agent` subclass, as `module:name`."""
    config: str
    """The bundled config that is the default on ALFRED."""
    sample_config: str
    """The bundled config that is the default on a generated sample."""
    trains_in_replica: bool = False
    """Whether the replica renders the training observations, so that the data needs no frames."""


_BASELINE = AgentSpec("alfred_ext.agents.baseline:BaselineAgent", "alfred", "sample-frames")
AGENTS = {
    "resnet": _BASELINE,
    "features": _BASELINE,
    "none": _BASELINE._replace(entry_point="alfred_ext.agents.baseline:LanguageOnlyAgent"),
    "semantic": AgentSpec(
        "alfred_ext.agents.semantic:SemanticAgent", "replica", "sample", trains_in_replica=True
    ),
    "rgb": AgentSpec("alfred_ext.agents.rgb:RgbAgent", "replica", "sample", trains_in_replica=True),
}
DEFAULT_VISION, DEFAULT_REPLICA_VISION = "resnet", "semantic"
"""The defaults for data with frames or features, and for data that only the replica can render."""
GOAL_ONLY_CAVEAT = "goal sentences only"
BUNDLED_RUNS = {"alfred": "pretrained", "alfred-rgb": "pretrained/rgb"}
"""Maps a name that `--run` and `--init` accept to a run directory within this package."""


def get_agent_spec(vision: str) -> AgentSpec:
    if vision not in AGENTS:
        raise UserError(f"--vision is {vision!r}, expected one of {', '.join(AGENTS)}")
    return AGENTS[vision]


def create_agent(
    settings: "ModelSettings", features: "FeatureSource | None" = None, room_geometry: str | None = None
) -> "Agent":
    return resolve_name(get_agent_spec(settings.vision).entry_point)(settings, features, room_geometry)

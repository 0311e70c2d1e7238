"""Options and tables shared by the commands that train or score agents."""

from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from alfred_ext.cli.options import DataOptions, SetName
from alfred_ext.perception.extractor import InputSize
from alfred_ext.training.settings import AgentSettings, load_config_values
from seq2seq.settings import ModelSettings, TrainingSettings


class AgentOptions(DataOptions, kw_only=True):
    segments: SetName | None = None
    """The annotation set for --pm subtask and --pointer. Default: `corrected`, else `a2lctc-plus`."""
    features: Path | None = None
    """Directory of the feature store. Default: features/ in --data, else each trajectory's feat_conv.pt."""
    resnet: str | None = None
    """ResNet-18 weights to extract features with: a Hugging Face model or a safetensors file."""
    frame_size: InputSize | None = None
    """Side in pixels at which frames are rendered and ResNet reads them. Default: the store's, or 224."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    init: Path | None = None
    """Initialize weights and settings from this run directory, or with `alfred` from the bundled agent."""
    play_share: Annotated[float, Meta(ge=0)] = 0.03
    """In the replica, the maximum time for rollouts on valid_seen, as a fraction of the training time."""
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()

    def load_defaults(self, flags: set[str]) -> dict[str, Any]:
        return load_config_values(self.get_data_argument(), self.config, self.get_config_selectors(flags))

    def get_config_selectors(self, flags: set[str]) -> dict[str, Any]:
        """Return the given options that select the default config."""
        vision_selector = {"vision": self.model.vision} if "--vision" in flags else {}
        return vision_selector | {
            name: value
            for name in ("features", "resnet", "frame_size", "init")
            if (value := getattr(self, name))
        }

    def get_agent_settings(self) -> AgentSettings:
        return AgentSettings(**{name: getattr(self, name) for name in AgentSettings.__struct_fields__})


def show_accuracy(metrics: dict[str, Any]) -> None:
    from alfred_ext.core.console import log_message, show_table
    from alfred_ext.data.splits import get_split_scores
    from seq2seq.evaluation import METRIC

    scores = {split: values for split, values in get_split_scores(metrics).items() if METRIC in values}
    if not scores:
        log_message("No validation split, so no scores.")
        return
    subgoal_types = sorted({name for values in scores.values() for name in values["by_type"]})
    rows = [["all", *(values[METRIC] for values in scores.values())]]
    rows += [
        [name, *(values["by_type"].get(name, {}).get(METRIC) for values in scores.values())]
        for name in subgoal_types
    ]
    show_table("Subgoal sequence accuracy, in percent", ["subgoals", *scores], rows, metrics["caveats"])

"""`alfred-ext evaluate`"""

from pathlib import Path
from typing import Literal

from alfred_ext.cli.agent_options import show_accuracy
from alfred_ext.cli.options import DataOptions
from alfred_ext.worlds.settings import RoomGeometryName


class Command(DataOptions, kw_only=True):
    """Score an agent offline: the percentage of subgoals predicted exactly, given the expert's history.

    This is not task success, which `alfred-ext rollout` measures. Without --data, the run's own data is used.
    """

    run: Path | None = None
    """Directory of a trained agent, or `alfred` for the bundled one. Default: the latest under runs/."""
    split: tuple[str, ...] = ()
    """The splits to score. Default: the validation splits."""
    checkpoint: Literal["best", "last"] = "best"
    """The checkpoint that was best on valid_seen, or that of the last step."""
    features: Path | None = None
    """Directory of the feature store. Default: the run's."""
    resnet: str | None = None
    """ResNet-18 weights to extract features with: a Hugging Face model or a safetensors file."""
    room_geometry: RoomGeometryName | None = None
    """The replica's geometry for a semantic agent. Default: that of its training."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    out: Path | None = None
    """Directory for metrics.json and predictions.jsonl. Default: under runs/."""
    overwrite: bool = False
    """Replace the scores of another agent or other data in --out."""


def run(options: Command) -> None:
    from alfred_ext.agents.trained_runs import read_input_paths
    from alfred_ext.core.console import log_message
    from alfred_ext.core.run_directory import METRICS_FILE, find_latest_run
    from alfred_ext.training.evaluation import evaluate

    run_directory = options.run or find_latest_run("train")
    metrics = evaluate(
        run_directory,
        DataOptions(
            data=options.data or read_input_paths(run_directory).get("data")
        ).resolve_data_directory(),
        splits=options.splits,
        split=options.split,
        checkpoint=options.checkpoint,
        features=options.features,
        resnet=options.resnet,
        room_geometry=options.room_geometry,
        device=options.device,
        out=options.out,
        overwrite=options.overwrite,
    )
    show_accuracy(metrics)
    log_message(f"Scores: {metrics['run'] / METRICS_FILE}")

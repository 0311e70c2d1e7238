"""`alfred-ext pipeline`"""

import os
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, field

from alfred_ext.agents.registry import get_agent_spec
from alfred_ext.cli.agent_options import AgentOptions
from alfred_ext.worlds.settings import WorldSettings

_LABEL_BY_METRIC = {
    "em": "segmentation: subgoals rebuilt exactly",
    "phrase_accuracy": "segmentation: phrases with their true actions",
    "subgoal_sequence_accuracy": "agent: subgoal sequence accuracy",
    "success_rate": "agent: task success",
    "goal_condition_success_rate": "agent: goal conditions met",
}


class Command(AgentOptions, kw_only=True):
    """Extract features, segment, train, score offline and roll out, on the built-in sample or on --data.

    Stages that the data or the machine cannot support are skipped, with the reason.
    Running it again with the same --out resumes with the stored settings.
    """

    limit: Annotated[int, Meta(ge=1)] | None = None
    """Maximum number of rollout episodes per split."""
    out: Path | None = None
    """Run directory, with a subdirectory per stage. Default: under runs/."""
    overwrite: bool = False
    """Replace the agent in --out, and an annotation set that no longer matches the data."""
    simulator: WorldSettings = field(default_factory=WorldSettings)

    def load_defaults(self, flags: set[str]) -> dict[str, Any]:
        from alfred_ext.experiments.pipeline import load_pipeline_defaults

        return load_pipeline_defaults(
            self.get_data_argument(),
            self.config,
            self.device,
            None if self.overwrite else self.out,
            self.get_config_selectors(flags),
        )


def run(options: Command) -> None:
    import torch

    from alfred_ext.core.console import log_message, show_table
    from alfred_ext.data.layout import VALIDATION_SPLITS
    from alfred_ext.experiments.pipeline import REPORT_FILE, run_pipeline

    is_small_run = (
        options.get_data_argument() is None and get_agent_spec(options.model.vision).trains_in_replica
    )
    if is_small_run and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # With such small batches, more threads only add CPU time.
    metrics = run_pipeline(
        options.resolve_data_directory(),
        splits=options.splits,
        config=options.config,
        settings=options.get_agent_settings(),
        limit=options.limit,
        simulator=options.simulator,
        out=options.out,
        overwrite=options.overwrite,
    )
    rows = [
        [label, *(metrics[split].get(key) for split in VALIDATION_SPLITS)]
        for key, label in _LABEL_BY_METRIC.items()
    ]
    nonempty_rows = [row for row in rows if any(cell is not None for cell in row[1:])]
    show_table("Summary, in percent", ["", *VALIDATION_SPLITS], nonempty_rows, metrics["caveats"])
    run_directory = metrics["run"]
    log_message(f"Alignments:  {run_directory / REPORT_FILE}")
    if (run_directory / "rollout" / "animations").is_dir():
        log_message(f"Rollouts:    {run_directory / 'rollout' / 'animations'}")
    log_message(f"Curves:      tensorboard --logdir {run_directory}")

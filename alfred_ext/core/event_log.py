"""TensorBoard events of a run."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams


def log_scalars(writer: SummaryWriter, values: Mapping[str, Any], step: int, prefix: str = "") -> None:
    """Log every float in the nested mapping `values`, under tags such as `valid_seen/em`."""
    for key, value in values.items():
        if isinstance(value, Mapping):
            log_scalars(writer, value, step, f"{prefix}{key}/")
        elif isinstance(value, float):
            writer.add_scalar(f"{prefix}{key}", value, step)


def log_settings(
    writer: SummaryWriter, settings: Mapping[str, Any], metric_tags: Sequence[str], step: int
) -> None:
    """Log `settings` as text, and as a row of the HParams table with the metrics `metric_tags`."""
    writer.add_text("settings", f"```\n{json.dumps(settings, indent=2, ensure_ascii=False)}\n```", step)
    tables = [value if isinstance(value, Mapping) else {name: value} for name, value in settings.items()]
    hyperparameters = {
        name: value if isinstance(value, int | float) else str(value)
        for table in tables
        for name, value in table.items()
    }
    # `add_hparams` would create a separate TensorBoard run, without the scalars.
    assert writer.file_writer is not None
    for summary in hparams(hyperparameters, dict.fromkeys(metric_tags, 0.0)):
        writer.file_writer.add_summary(summary)

"""`alfred-ext reproduce`"""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from alfred_ext.cli.options import DataOptions


class Command(DataOptions, kw_only=True):
    """Rebuild the paper's segmentation table: methods, phrase encoders, and ablations.

    No trajectory is modified. Running it again with the same --out resumes.
    """

    seeds: Annotated[int, Meta(ge=1, le=1000)] = 10
    """Number of runs per learned method."""
    rows: tuple[str, ...] = ()
    """Rows to compute, such as a2lctc-plus. Default: all."""
    glove: str | None = None
    """A GloVe text file, or `download` for gensim's glove-wiki-gigaword-50."""
    out: Path = Path("runs/reproduce")
    """Directory for each run's scores and for metrics.json."""


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message, show_table
    from alfred_ext.data.layout import VALIDATION_SPLITS
    from alfred_ext.experiments.reproduction import SCORE_NAMES, reproduce
    from alfred_ext.experiments.studies import format_statistics

    metrics = reproduce(
        options.resolve_data_directory(),
        splits=options.splits,
        seeds=options.seeds,
        rows=options.rows,
        glove=options.glove,
        out=options.out,
    )
    for split in VALIDATION_SPLITS:
        rows = [
            [
                name,
                *(format_statistics(row[split][score]) for score in SCORE_NAMES),
                (row[split]["em"] or {}).get("best"),
            ]
            for name, row in metrics["rows"].items()
        ]
        title = f"{split}: mean ± deviation over {options.seeds} seeds, in percent"
        show_table(title, ["row", "EM", "F1", "cue accuracy", "best EM"], rows, metrics["caveats"])
    log_message(f"Every seed's scores: {options.out / 'metrics.json'}")

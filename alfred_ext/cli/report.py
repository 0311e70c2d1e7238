from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import tyro

from alfred_ext.cli.options import DataOptions
from alfred_ext.core.errors import UserError
from alfred_ext.worlds.settings import RoomGeometryName

if TYPE_CHECKING:
    from alfred_ext.report.comparison import Comparison


class Command(DataOptions, kw_only=True):
    """Write one self-contained HTML page: of the alignments in --data, of a --run, or of two runs compared.

    --data may also be the JSON Lines that `align` wrote.
    A run records its data directory, so --run requires --data only if that directory has moved.
    """

    run: Path | None = None
    """Directory of a `train`, `evaluate`, `rollout` or `ground train` run, or `alfred` for the bundled
    agent. Without it, the page shows the annotations in --data."""
    against: Path | None = None
    """A second run, to compare with --run on their common episodes."""
    output: Annotated[Path | None, tyro.conf.arg(aliases=["--out"])] = None
    """Output .html file or directory. Default: a single --run's directory, else the current one."""
    split: tuple[str, ...] = ()
    """Splits to show. Default: the run's, or the validation splits."""
    segments: tuple[str, ...] = ()
    """Annotation sets to show. Default: all."""
    episode: tuple[str, ...] = ()
    """Ids of episodes to show an agent's attention for, in addition to 14 per split."""
    room_geometry: RoomGeometryName | None = None
    """For a run of `train`, the geometry to score a semantic agent in. Default: as in its training."""


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message
    from alfred_ext.report.writing import report_alignments

    if options.run is not None:
        page_path = _report_run(options.run, options)
    elif options.against or options.episode:
        raise UserError("--against and --episode require --run")
    elif options.room_geometry:
        raise UserError("--room-geometry needs --run")
    else:
        page_path = report_alignments(
            options.resolve_data_directory(),
            options.output,
            splits=options.splits,
            split=options.split,
            segments=options.segments,
        )
    log_message(f"Wrote {page_path}")


def _report_run(run_directory: Path, options: Command) -> Path:
    from alfred_ext.agents.trained_runs import find_run
    from alfred_ext.report.writing import (
        GROUND_TRAIN_COMMAND,
        compare_runs,
        read_run_command,
        report_run,
        report_words,
    )

    if options.segments:
        raise UserError(
            f"--segments selects annotation sets and cannot be combined with --run {run_directory}"
        )
    if read_run_command(run_directory) == GROUND_TRAIN_COMMAND:
        selection = (options.data, options.splits, options.split, options.episode, options.room_geometry)
        if options.against or any(selection):
            raise UserError(
                f"--run {run_directory} is a `ground train` run, whose report accepts only --output"
            )
        return report_words(run_directory, options.output)
    has_bundled_agent = any(path and find_run(path) != path for path in (run_directory, options.against))
    data_directory = options.get_data_argument() if has_bundled_agent else options.data
    inputs: dict[str, Any] = {"data": data_directory} | {
        name: getattr(options, name) for name in ("splits", "split", "episode", "room_geometry")
    }
    if options.against is None:
        return report_run(run_directory, options.output, **inputs)
    comparison = compare_runs(run_directory, options.against, options.output, **inputs)
    _print_comparison(comparison, f"A is {run_directory} and B is {options.against}")
    return comparison.page


def _print_comparison(comparison: "Comparison", run_labels: str) -> None:
    from alfred_ext.core.console import log_message, show_table
    from alfred_ext.report.scored_run import METRIC_LABELS

    for split, differences in comparison.differences.items():
        rows = [
            [
                METRIC_LABELS[metric][0],
                result.run,
                result.against,
                f"{result.difference:+.1f}" + ("*" if result.is_significant else " "),
                result.format_interval(),
                result.trajectory_count,
            ]
            for metric, result in differences.items()
        ]
        header = ["", "A", "B", "A - B", "95% interval", "trajectories"]
        show_table(f"{split}, in percent; {run_labels}", header, rows, comparison.caveats)
    log_message("* marks a significant difference: its 95% interval excludes 0.")

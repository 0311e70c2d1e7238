"""`alfred-ext export`"""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, field

from alfred_ext.cli.options import DataOptions, SetName
from alfred_ext.core.errors import UserError
from alfred_ext.worlds.settings import WorldSettings

_DEFAULT_FRAME_SIZE = 300


class Command(DataOptions, kw_only=True):
    """Write a stored annotation set as a table with one row per sub-task, or as JSON Lines."""

    output: Path
    """The .csv, .tsv, .jsonl or .parquet file to write."""
    name: SetName | None = None
    """The annotation set. Default: `corrected` if it exists, else `a2lctc-plus`."""
    overwrite: bool = False
    """Replace an --output that was edited, or that this command did not write."""
    split: tuple[str, ...] = ()
    """For Parquet: one or more splits. Default: all that have demonstrations."""
    frames: bool = False
    """For Parquet: add each sub-task's images, from the trial directories or, with --world, by replay."""
    frame_size: Annotated[int, Meta(ge=1, le=2048)] = _DEFAULT_FRAME_SIZE
    """Width and height of the images of --frames, in pixels."""
    simulator: WorldSettings = field(default_factory=WorldSettings)


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message

    if not options.frames and (
        options.frame_size != _DEFAULT_FRAME_SIZE or options.simulator != WorldSettings()
    ):
        raise UserError("--frame-size and the simulator's flags, such as --world, require --frames")
    data = options.resolve_data_directory()
    if options.output.suffix.lower() == ".parquet":
        from alfred_ext.training.parquet_export import export_parquet

        counts = export_parquet(
            data,
            options.output,
            splits=options.splits,
            split=options.split,
            name=options.name,
            frames=options.frames,
            frame_size=options.frame_size,
            simulator=options.simulator,
            overwrite=options.overwrite,
        )
    elif options.frames or options.split:
        flag = "--frames" if options.frames else "--split"
        raise UserError(f"--output {options.output}: {flag} requires a .parquet file")
    else:
        from alfred_ext.segmenting.stored import export

        counts = export(
            data, options.output, splits=options.splits, name=options.name, overwrite=options.overwrite
        )
    log_message(
        f"Wrote {counts['subtasks']:,} sub-tasks of {counts['episodes']:,} episodes to {options.output}"
    )

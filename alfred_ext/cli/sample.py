"""`alfred-ext sample`."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta

from alfred_ext.cli.options import Options, Seed


class Command(Options, kw_only=True):
    """Generate a small data set in ALFRED's format in the replica, with frames, masks and instructions."""

    out: Path
    """Output directory, which must be new or empty."""
    size: Annotated[int, Meta(ge=7, le=50_000)] | None = None
    """Training trajectories, from 7 (one of each task type) to 50,000. Default: 280."""
    seed: Seed = 0
    """Random seed for the rooms, tasks and instructions."""
    frames: bool = True
    """Render the frames now. Otherwise the first command that reads frames renders them."""


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message
    from alfred_ext.data.corpus import read_corpus
    from alfred_ext.sample import DEFAULT_SIZE, write_sample
    from alfred_ext.sample.dataset import render_missing_frames

    size = options.size or DEFAULT_SIZE
    write_sample(options.out, size, options.seed)
    if options.frames:
        render_missing_frames(read_corpus(options.out))
    log_message(
        f"{options.out} contains a generated sample of {size:,} training trajectories. Pass it as --data."
    )

"""`alfred-ext render`."""

from pathlib import Path
from typing import Annotated

from msgspec import Meta, field

from alfred_ext.cli.options import DataOptions
from alfred_ext.worlds.settings import WorldSettings


class Command(DataOptions, kw_only=True):
    """Replay demonstrations in a world, and write the class, depth and colour image before each action."""

    out: Path
    """A new or empty directory. Pass the same directory again to resume."""
    split: tuple[str, ...] = ()
    """One or more splits. Default: all that have demonstrations."""
    size: Annotated[int, Meta(ge=1, le=2048)] = 300
    """Width and height in pixels. The replica renders at this size; AI2-THOR's images are resized."""
    limit: Annotated[int, Meta(ge=1)] | None = None
    """Maximum number of demonstrations per split."""
    simulator: WorldSettings = field(default_factory=WorldSettings)


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message
    from alfred_ext.data.corpus import read_corpus
    from alfred_ext.worlds.frame_export import export_frames

    corpus = read_corpus(options.resolve_data_directory(), options.splits, options.split or None)
    result = export_frames(corpus, options.out, options.simulator, options.size, options.limit)
    for failure in result.failures:
        log_message(f"Exported with a failed action: {failure}")
    for reason in result.skipped:
        log_message(f"Skipped: {reason}")
    log_message(
        f"{options.out}: {result.added_count:,} demonstrations added, {result.existing_count:,} existing."
    )
    for caveat in result.caveats:
        log_message(f"Note: {caveat}.")

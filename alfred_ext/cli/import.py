"""`alfred-ext import`"""

from pathlib import Path

from tyro.conf import Positional

from alfred_ext.cli.options import Options


class Command(Options, kw_only=True):
    """Convert a checkpoint of the official ALFRED code, without running pickled code.

    The result is a run for `evaluate --run`, `rollout --run` and `train --init`.
    """

    file: Positional[Path]
    """The checkpoint, such as best_seen.pth."""
    out: Path | None = None
    """The run directory. Default: under runs/."""
    overwrite: bool = False
    """Replace another imported agent in --out."""


def run(options: Command) -> None:
    from alfred_ext.agents.official_checkpoint import import_checkpoint
    from alfred_ext.core.console import log_message

    metrics = import_checkpoint(options.file, out=options.out, overwrite=options.overwrite)
    log_message(
        f"Imported {metrics['parameters']:,} parameters and {metrics['words']:,} words into {metrics['run']}"
    )

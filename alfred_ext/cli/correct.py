"""`alfred-ext correct`"""

from pathlib import Path

from tyro.conf import Positional

from alfred_ext.cli.options import DataOptions, SetName


class Command(DataOptions, kw_only=True):
    """Merge the edits in a table from `alfred-ext export` into a set of sub-tasks.

    Episodes that are not in the table are unchanged. Nothing is written unless every row is valid.
    """

    table: Positional[Path]
    """The CSV or TSV file."""
    name: SetName = "a2lctc-plus"
    """The annotation set from which --save-as is initialised."""
    save_as: SetName = "corrected"
    """The annotation set to create or update. If it equals --name, that set is corrected in place."""
    overwrite: bool = False
    """Reset --save-as to --name, discarding its corrections, and resolve conflicts in favour of the table."""


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message
    from alfred_ext.segmenting.corrections import correct

    counts = correct(
        options.resolve_data_directory(),
        options.table,
        splits=options.splits,
        name=options.name,
        save_as=options.save_as,
        overwrite=options.overwrite,
    )
    log_message(
        f"Corrected {counts['corrected']:,} of {counts['episodes']:,} episodes, in set {options.save_as!r}."
    )

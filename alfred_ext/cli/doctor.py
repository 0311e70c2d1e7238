"""`alfred-ext doctor`."""

from msgspec import field

from alfred_ext.cli.options import DataOptions
from alfred_ext.worlds.settings import WorldSettings


class Command(DataOptions, kw_only=True):
    """Check versions, GPU, data and display, and print a fix for each problem. Nothing is modified.

    With --world thor, an error in the AI2-THOR installation gives exit status 1.
    With --world replica or --room-geometry, the replica's rooms are checked against the data instead.
    """

    simulator: WorldSettings = field(default_factory=WorldSettings)


def run(options: Command) -> int:
    from alfred_ext.core.console import log_message
    from alfred_ext.doctor import run_checks

    problem_count = 0
    for subject, status, text in run_checks(options.get_data_argument(), options.splits, options.simulator):
        log_message(f"{status:<9}{subject:<13}{text}")
        problem_count += status == "problem"
    return min(problem_count, 1)

"""Console messages, tables and progress bars. Text is never parsed as markup."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

from rich.box import SIMPLE_HEAD
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

_console = Console(markup=False, highlight=False, emoji=False)
_LOG_INTERVAL_SECONDS, _SPEED_WINDOW_SECONDS = 30, 3600


def log_message(message: str) -> None:
    _console.print(message, soft_wrap=True)


def show_table(
    title: str, header: Sequence[str], rows: Iterable[Sequence[object]], caveats: Sequence[str] = ()
) -> None:
    """Print a table, formatting floats with one decimal and None as a dash."""
    table = Table(*header, box=SIMPLE_HEAD)
    for column in table.columns[1:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*map(_format_cell, row))
    log_message(f"\n{title} ({'; '.join(caveats)})" if caveats else f"\n{title}")
    _console.print(table)


def _format_cell(value: object) -> str:
    if value is None:
        return "-"
    return f"{value:.1f}" if isinstance(value, float) else str(value)


@contextmanager
def show_progress(label: str, total: int, completed: int = 0) -> Iterator[Callable[[int], None]]:
    """Yield `advance(count)`. Draw a progress bar on a terminal, and log periodic lines otherwise."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns,
        console=_console,
        transient=True,
        speed_estimate_period=_SPEED_WINDOW_SECONDS,
        disable=not _console.is_terminal,
    ) as progress_bar:
        task = progress_bar.add_task(label, total=total, completed=completed)
        last_log_time = monotonic()

        def advance(count: int) -> None:
            nonlocal last_log_time
            progress_bar.advance(task, count)
            state = progress_bar.tasks[0]
            if (
                not _console.is_terminal
                and monotonic() - last_log_time > _LOG_INTERVAL_SECONDS
                and state.speed
            ):
                last_log_time, remaining_minutes = monotonic(), (total - state.completed) / state.speed / 60
                log_message(
                    f"{label}: {state.completed:,.0f} of {total:,}, about {remaining_minutes:.1f} min left"
                )

        yield advance

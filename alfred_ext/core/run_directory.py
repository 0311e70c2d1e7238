"""Run directories: their settings and metrics files, and the overwrite and resume policy of all commands."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from alfred_ext.core.config import merge_tables
from alfred_ext.core.console import log_message
from alfred_ext.core.errors import FingerprintMismatchError, UserError
from alfred_ext.core.file_io import lock_path, read_json, to_builtins, write_json
from alfred_ext.core.provenance import UNRECORDED_HASH, Fingerprint, check_fingerprint, fingerprint_options

RUNS_DIRECTORY = Path("runs")
SETTINGS_FILE = "settings.json"
METRICS_FILE = "metrics.json"
LOCKS_DIRECTORY = ".locks"
INPUTS_FINGERPRINT = "inputs_fingerprint"
UNNAMED_INPUTS = "data"
"""The key under which `inputs` is compared if it is a single hash."""
NEW_DIRECTORY_HINT = "Pass another --out"

Mode = Literal["create", "repeat", "resume", "extend", "overwrite"]
"""The policy for a previous run of the same command:

- `create`: reject it.
- `repeat`: compute it again. If it has results, its fingerprint must equal the current one.
- `resume`: continue it. If it has results, the entries that both fingerprints have must be equal.
- `extend`: continue it; the caller checks each result. Its settings are replaced only on success.
- `overwrite`: delete its results.
"""
FingerprintFunction = Callable[[dict[str, Any]], Fingerprint]

_UNCOMPARED_KEYS = ("command", "out", "overwrite", "config", "dry_run", INPUTS_FINGERPRINT)
_RESULT_PATTERNS_OF_ANY_COMMAND = (METRICS_FILE, "*.safetensors", "episodes/*/*.json")
_OVERWRITE_HINT = "Pass --overwrite to replace it, or another --out"
_HINT_BY_MODE = {"repeat": _OVERWRITE_HINT, "create": f"{_OVERWRITE_HINT}, or --resume to continue it"}


def _fingerprint_settings(settings: dict[str, Any]) -> Fingerprint:
    inputs = settings.get(INPUTS_FINGERPRINT, {})
    return fingerprint_options(settings, _UNCOMPARED_KEYS) | _to_fingerprint(inputs)


def _to_fingerprint(inputs: Fingerprint | str) -> Fingerprint:
    return {UNNAMED_INPUTS: inputs} if isinstance(inputs, str) else inputs


@contextmanager
def open_run_directory(
    command: str,
    directory: Path | None,
    settings: object,
    mode: Mode = "repeat",
    *,
    inputs: Fingerprint | str | None = None,
    result_patterns: Sequence[str] = (METRICS_FILE,),
    fingerprint: FingerprintFunction = _fingerprint_settings,
    checkpoint_name: str | None = None,
    is_shared: bool = False,
) -> Iterator[Path]:
    """Lock `directory`, apply `mode` to a previous run in it, record `settings` and yield the directory.

    `directory` defaults to a new one under `runs/`. `inputs` identifies the data that the run reads.
    A run has results if a file matches `result_patterns`. `fingerprint` maps the content of `settings.json`
    to the entries that are compared. `extend` accepts a directory without `settings.json` if it holds the
    file `checkpoint_name`. With `is_shared`, wait for `lock_settings` instead of locking the directory, so
    that several processes can join one run.
    """
    record = to_builtins(settings) | ({} if inputs is None else {INPUTS_FINGERPRINT: inputs})
    directory = directory or _create_directory(command)
    directory.mkdir(parents=True, exist_ok=True)
    with lock_settings(directory) if is_shared else lock_path(directory, wait=False):
        has_run = (directory / SETTINGS_FILE).exists() or _has_checkpoint(directory, checkpoint_name)
        is_same_run = check_run_directory(
            command,
            directory,
            record,
            mode,
            result_patterns=result_patterns,
            fingerprint=fingerprint,
            checkpoint_name=checkpoint_name,
        )
        # Delete first: if this run is killed, the previous results must not appear under its settings.
        stale_patterns = [*result_patterns] * (mode == "overwrite")
        stale_patterns += ["events.out.tfevents.*"] * (has_run and mode in ("repeat", "overwrite"))
        for path in _find_files(directory, stale_patterns):
            path.unlink(missing_ok=True)
        if mode == "resume" and is_same_run:
            record = merge_tables(read_settings(directory), record)
        if not (mode == "extend" and has_run):
            write_settings(command, directory, record)
        yield directory
        if mode == "extend":
            write_settings(command, directory, record)


def check_run_directory(
    command: str,
    directory: Path | None,
    settings: object,
    mode: Mode = "repeat",
    *,
    result_patterns: Sequence[str] = (METRICS_FILE,),
    fingerprint: FingerprintFunction = _fingerprint_settings,
    checkpoint_name: str | None = None,
) -> bool:
    """Run the checks of `open_run_directory` without writing, so that a command can fail early.

    Return whether `directory` holds a run that `mode` compared with `settings` and found equal.
    """
    if directory is None:
        return False
    hint = _HINT_BY_MODE.get(mode, NEW_DIRECTORY_HINT)
    accepts_results = mode == "overwrite" or (
        mode == "extend" and _has_checkpoint(directory, checkpoint_name)
    )
    _check_stored_command(command, directory, None if accepts_results else hint)
    if mode in ("extend", "overwrite") or not (directory / SETTINGS_FILE).exists():
        return False
    if mode == "create":
        raise UserError(f"{directory} already holds a run. {hint}")
    stored_fingerprint, current_fingerprint = (
        fingerprint(read_settings(directory)),
        fingerprint(to_builtins(settings)),
    )
    try:
        check_fingerprint(
            directory, stored_fingerprint, current_fingerprint, hint, require_all=mode == "repeat"
        )
    except FingerprintMismatchError:
        if _find_files(directory, result_patterns):
            raise
        return False
    return True


def _check_stored_command(command: str, directory: Path, hint: str | None) -> None:
    """Raise if `directory` has another command's run or, given `hint`, results without `settings.json`."""
    if (directory / SETTINGS_FILE).exists():
        if (stored_command := read_settings(directory).get("command")) != command:
            content = (
                f"a run of `alfred-ext {stored_command}`"
                if stored_command
                else f"another program's {SETTINGS_FILE}"
            )
            raise UserError(f"{directory} holds {content}, not of `{command}`. {NEW_DIRECTORY_HINT}")
    elif hint and (results := _find_files(directory, _RESULT_PATTERNS_OF_ANY_COMMAND)):
        raise UserError(f"{directory} already holds {results[0].relative_to(directory)}. {hint}")


def _has_checkpoint(directory: Path, checkpoint_name: str | None) -> bool:
    return checkpoint_name is not None and (directory / checkpoint_name).exists()


def _find_files(directory: Path, patterns: Sequence[str]) -> list[Path]:
    return [path for pattern in patterns for path in directory.glob(pattern)]


def _create_directory(command: str) -> Path:
    RUNS_DIRECTORY.mkdir(exist_ok=True)
    prefix = f"{command.replace(' ', '-')}-{datetime.now():%Y%m%d-%H%M%S}-"
    directory = RUNS_DIRECTORY / Path(tempfile.mkdtemp(prefix=prefix, dir=RUNS_DIRECTORY)).name
    directory.chmod(RUNS_DIRECTORY.stat().st_mode)
    return directory


def lock_settings(directory: Path) -> AbstractContextManager[None]:
    """Lock the settings of a run that several processes share. Each holds the lock only briefly."""
    return lock_path(directory / LOCKS_DIRECTORY / SETTINGS_FILE, quiet=True)


def write_settings(command: str, directory: Path | None, settings: object) -> Path:
    """Write `settings.json` to `directory`, or to a new one under `runs/`, and return the directory."""
    directory = directory or _create_directory(command)
    _check_stored_command(command, directory, hint=None)
    write_json(directory / SETTINGS_FILE, {"command": command, **to_builtins(settings)})
    return directory


def read_settings(directory: Path) -> dict[str, Any]:
    return read_json(directory / SETTINGS_FILE, dict[str, Any], "a run's settings")


def read_fingerprint(directory: Path) -> Fingerprint:
    """Return the `inputs` that `open_run_directory` recorded."""
    return _to_fingerprint(read_settings(directory).get(INPUTS_FINGERPRINT, UNRECORDED_HASH))


def write_metrics(directory: Path, metrics: Mapping[str, Any]) -> None:
    """Write `metrics.json`: percentages under each split's name, and a list of `caveats`."""
    write_json(directory / METRICS_FILE, metrics)


def read_metrics(directory: Path) -> dict[str, Any]:
    return read_json(directory / METRICS_FILE, dict[str, Any], "a run's metrics")


def find_latest_run(command: str) -> Path:
    """Return the newest run directory of `command` under `runs/`, including those inside pipelines."""
    paths = _find_files(RUNS_DIRECTORY, (f"*/{SETTINGS_FILE}", f"*/*/{SETTINGS_FILE}"))
    for path in sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True):
        if read_settings(path.parent).get("command") == command:
            log_message(f"Using the latest run, {path.parent}.")
            return path.parent
    raise UserError(f"no run of `alfred-ext {command}` under {RUNS_DIRECTORY}/; pass its directory")

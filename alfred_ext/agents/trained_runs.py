"""Reading the metadata of a trained agent's run directory. This module does not import torch."""

from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import msgspec
from safetensors import SafetensorError, safe_open

from alfred_ext.agents.registry import BUNDLED_RUNS
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import wrap_read_errors
from alfred_ext.core.provenance import hash_file
from alfred_ext.core.run_directory import SETTINGS_FILE, read_settings
from alfred_ext.perception.settings import MODEL_FILE
from alfred_ext.worlds.settings import MESH_REPLICA

_WEIGHTS_FILE = "agent.safetensors"
_DESCRIPTION = "an agent's weights"


class StoredHeader(msgspec.Struct):
    """Fields of a checkpoint's header, without migration or validation."""

    model: dict[str, Any] = {}
    training: dict[str, Any] = {}
    provenance: dict[str, Any] = {}


def find_run(run_directory: Path) -> Path:
    """Resolve a key of `BUNDLED_RUNS`, unless a directory of that name contains a trained agent."""
    if str(run_directory) in BUNDLED_RUNS and not (run_directory / _WEIGHTS_FILE).exists():
        return Path(str(files("alfred_ext.agents"))) / BUNDLED_RUNS[str(run_directory)]
    return run_directory


def find_perception_file(perception: Path | None, run_directory: Path | None = None) -> Path | None:
    """Return the weights in the directory `perception` or, by default, in `run_directory`, if any."""
    if perception is None:
        return run_directory / MODEL_FILE if run_directory and (run_directory / MODEL_FILE).exists() else None
    if not (path := find_run(perception) / MODEL_FILE).exists():
        raise UserError(f"{perception} has no {MODEL_FILE}, expected a run of `alfred-ext perception`")
    return path


def hash_weights(run_directory: Path, checkpoint: str = _WEIGHTS_FILE) -> str:
    return hash_file(run_directory / checkpoint, _DESCRIPTION)


def read_input_paths(run_directory: Path, data: Path | None = None) -> dict[str, Path]:
    """Return the recorded `data`, `splits` and `features` paths, or none if `data` is not the run's data."""
    stored_settings = read_settings(run_directory) if (run_directory / SETTINGS_FILE).exists() else {}
    input_paths = {
        name: Path(stored_settings[name])
        for name in ("data", "splits", "features")
        if stored_settings.get(name)
    }
    return input_paths if data is None or input_paths.get("data") == data.resolve() else {}


def read_stored_header(run_directory: Path) -> StoredHeader:
    with wrap_read_errors(run_directory / _WEIGHTS_FILE, _DESCRIPTION):
        try:
            with safe_open(run_directory / _WEIGHTS_FILE, "numpy") as file:
                return msgspec.json.decode((file.metadata() or {}).get("seq2seq", "{}"), type=StoredHeader)
        except SafetensorError as error:
            raise UserError(f"{run_directory / _WEIGHTS_FILE}: not {_DESCRIPTION}: {error}") from error


def read_default_world(run_directory: Path, perception: Path | None) -> str | None:
    """Return the world to run an agent in. A perception network is trained among the meshes."""
    return (
        MESH_REPLICA.name
        if find_perception_file(perception, run_directory)
        else read_training_world(run_directory)
    )


def read_training_world(run_directory: Path) -> str | None:
    """Return the world that rendered the training data, or None if it is unrecorded or unreadable."""
    with suppress(UserError):
        return read_stored_header(run_directory).provenance.get("world")
    return None

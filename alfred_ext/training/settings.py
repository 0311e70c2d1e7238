"""The settings of a training run, and their defaults. This module does not import torch."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from alfred_ext.agents.registry import DEFAULT_REPLICA_VISION, DEFAULT_VISION, get_agent_spec
from alfred_ext.agents.trained_runs import find_run, read_input_paths, read_stored_header
from alfred_ext.core.config import (
    apply_config,
    convert_settings,
    find_config,
    merge_tables,
    read_bundled_config,
)
from alfred_ext.core.console import log_message
from alfred_ext.core.file_io import to_builtins
from alfred_ext.core.run_directory import SETTINGS_FILE, find_latest_run, read_settings
from alfred_ext.perception.extractor import InputSize
from seq2seq.migrations import drop_removed_settings
from seq2seq.settings import ModelSettings, TrainingSettings


class AgentSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    model: ModelSettings = ModelSettings()
    training: TrainingSettings = TrainingSettings()
    segments: Annotated[str, Meta(min_length=1, max_length=100)] | None = None
    features: Path | None = None
    resnet: str | None = None
    frame_size: InputSize | None = None
    device: str = "auto"
    init: Path | None = None
    play_share: Annotated[float, Meta(ge=0)] = 0.03


_TRAIN_ARGUMENTS = ("data", "splits", "out", "room_geometry")
"""Config keys that are arguments of `train` and not fields of `AgentSettings`."""
_RESUMED_KEYS = ("data", "splits", *AgentSettings.__struct_fields__)


def _apply_config(defaults: dict[str, Any], config: Path | None) -> dict[str, Any]:
    """Override `defaults` with the file `config`, and ignore its removed settings with a notice."""
    values = apply_config(defaults, config)
    if isinstance(training := values.get("training"), dict):
        values = values | {"training": drop_removed_settings(training)}
        for name in training.keys() - values["training"].keys():
            log_message(f"Ignoring `{name}` in {config}: this setting has been removed.")
    return values


def _select_config(data: Path | None, vision: object, has_features: bool) -> str:
    """Return the name of the default config for `data`, where None is the built-in sample."""
    from alfred_ext.data.sample_marker import is_replica_sample, is_sample
    from alfred_ext.perception.feature_store import has_visual_data

    uses_sample = data is None or is_sample(data)
    if vision is None:
        has_features = has_features or (
            data is not None and (not is_replica_sample(data) if uses_sample else has_visual_data(data))
        )
        vision = DEFAULT_VISION if has_features else DEFAULT_REPLICA_VISION
    spec = get_agent_spec(str(vision))
    return spec.sample_config if uses_sample else spec.config


def load_config_values(
    data: Path | None, config: Path | None, options: Mapping[str, Any], official: str = "alfred"
) -> dict[str, Any]:
    """Return the config values of a new run. If `data` is None, `config` may name it.

    `options` are the given flags. The bundled config `official` replaces the config named `alfred`.
    """
    values = apply_config({}, config)
    data = data or (Path(values["data"]).expanduser() if isinstance(values.get("data"), str) else None)
    given_values = values | (values["model"] if isinstance(values.get("model"), dict) else {}) | dict(options)
    if isinstance(init := given_values.get("init"), str | os.PathLike):
        return _apply_config(_read_inherited_values(find_run(Path(init).expanduser()), data), config)
    name = _select_config(
        data, given_values.get("vision"), any(map(given_values.get, ("features", "resnet", "frame_size")))
    )
    return _apply_config(read_bundled_config(official if name == "alfred" else name), config)


def _read_inherited_values(run_directory: Path, data: Path | None) -> dict[str, Any]:
    """Return the defaults for `--init run`: its settings and, unless `data` differs, its inputs."""
    header, inputs = read_stored_header(run_directory), read_input_paths(run_directory, data)
    values = {"model": header.model, "training": drop_removed_settings(header.training) | {"max_steps": None}}
    segments = inputs and (header.provenance.get("alignment") or {}).get("segments")
    return (
        values
        | to_builtins(inputs)
        | ({"segments": segments} if segments and segments != "a2lctc-plus" else {})
    )


def load_training_defaults(
    data: Path | None,
    config: Path | None,
    output_directory: Path | None,
    resume: bool,
    options: Mapping[str, Any],
) -> dict[str, Any]:
    """Return the values that `options` override: those of the run to resume, or else of the config."""
    output_directory = output_directory or (find_latest_run("train") if resume else None)
    if not (resume and output_directory and (output_directory / SETTINGS_FILE).exists()):
        return load_config_values(data, config, options)
    values = {name: value for name, value in read_settings(output_directory).items() if name in _RESUMED_KEYS}
    # `max_steps` limits one invocation, so it is not inherited.
    values["training"] = drop_removed_settings(values.get("training", {})) | {"max_steps": None}
    return _apply_config(values, config) | {"out": output_directory}


def resolve_agent_settings(values: dict[str, Any], options: dict[str, Any], source: object) -> AgentSettings:
    """Validate the config `values` from `source`, and apply the flat `options`, such as `epochs`."""
    base_values = {name: value for name, value in values.items() if name not in _TRAIN_ARGUMENTS}
    overrides = to_builtins(options)
    for table, schema in (("model", ModelSettings), ("training", TrainingSettings)):
        flags = {name: overrides.pop(name) for name in schema.__struct_fields__ if name in overrides}
        overrides = merge_tables(overrides, {table: flags})
    base_values = to_builtins(convert_settings(AgentSettings, base_values, str(source or "settings")))
    settings = convert_settings(AgentSettings, merge_tables(base_values, overrides), "invalid option")
    get_agent_spec(settings.model.vision)  # Raises for an unregistered value.
    return settings


def build_run_record(
    settings: AgentSettings, data: Path, splits: Path | None, config: Path | None = None
) -> dict[str, Any]:
    """Return the content of `settings.json`, with absolute paths."""
    paths = {
        "config": config and find_config(config),
        "data": data,
        "splits": splits,
        "features": settings.features,
        "init": settings.init and find_run(settings.init),
    }
    if settings.resnet and Path(settings.resnet).is_file():
        paths["resnet"] = Path(settings.resnet)
    return to_builtins(settings) | {name: path and str(path.resolve()) for name, path in paths.items()}

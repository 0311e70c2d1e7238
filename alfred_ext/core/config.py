"""TOML config files, and conversion of plain values to typed settings."""

from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import read_text, wrap_read_errors

T = TypeVar("T")


def _get_bundled_directory() -> Path:
    return Path(str(files("alfred_ext.configs"))).resolve()


def find_config(path: Path) -> Path:
    """Resolve `small`, `small.toml` or `configs/small.toml` to the bundled config, unless `path` exists."""
    if not path.is_file() and path.parent in (Path(), Path("configs")):
        bundled_path = _get_bundled_directory() / f"{path.stem}.toml"
        return bundled_path if bundled_path.is_file() else path
    return path


def read_config(path: Path) -> dict[str, Any]:
    path = find_config(path)
    with wrap_read_errors(path, "a TOML config"):
        return msgspec.toml.decode(read_text(path, "a TOML config", allow_pipe=True))


def read_bundled_config(name: str) -> dict[str, Any]:
    return read_config(_get_bundled_directory() / f"{name}.toml")


def apply_config(defaults: dict[str, Any], path: Path | None) -> dict[str, Any]:
    """Merge the config at `path` into `defaults`. A bundled config, or a copy of one, replaces all tables."""
    if path is None:
        return defaults
    values = read_config(path)
    if values in map(read_config, _get_bundled_directory().glob("*.toml")):
        return {key: value for key, value in defaults.items() if not isinstance(value, dict)} | values
    return merge_tables(defaults, values)


def merge_tables(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `overrides`, recursing into nested dictionaries."""
    return base | {
        key: merge_tables(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in overrides.items()
    }


def convert_settings(schema: type[T], values: dict[str, Any], source: str) -> T:
    """Convert `values` to `schema`, or raise a `UserError` that names `source` and the invalid key."""
    try:
        return msgspec.convert(values, schema, dec_hook=lambda _, value: Path(value).expanduser())
    except msgspec.ValidationError as error:
        raise UserError(f"{source}: {str(error).replace('`$.', '`')}") from error

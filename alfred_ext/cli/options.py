"""Shared command-line options and their parser. Flags override the config file, which overrides defaults."""

import os
from pathlib import Path
from typing import Annotated, Any, TypeVar

import tyro
from msgspec import Meta, Struct
from msgspec.structs import fields

from alfred_ext.core.config import convert_settings, read_config
from alfred_ext.core.file_io import to_builtins

Seed = Annotated[int, Meta(ge=0, lt=2**32)]
SetName = Annotated[str, Meta(min_length=1, max_length=100)]


_logged_samples: set[Path] = set()
"""Cleared by `parse`, so that each command logs the sample notice once."""


class Options(Struct, kw_only=True, forbid_unknown_fields=True):
    """A command's flags. A config file has the same names, with a table for each nested group."""

    config: Path | None = None
    """TOML file of settings, or the name of a bundled config. Flags override it."""

    def load_defaults(self, flags: set[str]) -> dict[str, Any]:
        """Return the values that apply to the options that `flags` omit."""
        return read_config(self.config) if self.config else {}

    def check_flags(self, flags: set[str]) -> None:
        """Reject mutually exclusive `flags`, even if their values equal the defaults."""


class DataOptions(Options, kw_only=True):
    data: Path | None = None
    """Directory with train/ and the other splits. Default: $ALFRED_DATA, else the built-in sample."""
    splits: Path | None = None
    """ALFRED's split file. Without it, every annotation on disk is used."""

    def get_data_argument(self) -> Path | None:
        """Return --data or $ALFRED_DATA, or None for the built-in sample."""
        environment_value = os.environ.get("ALFRED_DATA")
        return self.data or (Path(environment_value).expanduser() if environment_value else None)

    def resolve_data_directory(self) -> Path:
        """Return the data directory, generating the built-in sample if needed. Log a notice for a sample."""
        from alfred_ext.core.console import log_message
        from alfred_ext.data.sample_marker import is_sample

        root = self.get_data_argument()
        if root is None:
            from alfred_ext.sample import built_in_sample

            root = built_in_sample()
        if is_sample(root) and root.resolve() not in _logged_samples:
            _logged_samples.add(root.resolve())
            log_message(
                f"Using the generated sample in {root}, not ALFRED. --data or $ALFRED_DATA selects ALFRED."
            )
        return root


OptionsT = TypeVar("OptionsT", bound=Options)


def parse(schema: type[OptionsT], command: str, arguments: list[str]) -> OptionsT:
    def parse_flags(default: OptionsT | None) -> OptionsT:
        return tyro.cli(
            schema,
            prog=f"alfred-ext {command}",
            args=arguments,
            default=tyro.MISSING_NONPROP if default is None else default,
            config=(tyro.conf.OmitArgPrefixes,),
        )

    _logged_samples.clear()
    options = parse_flags(None)
    flags = {argument.partition("=")[0].replace("_", "-") for argument in arguments}
    options.check_flags(flags)
    if defaults := options.load_defaults(flags):
        required_values = {
            field.name: getattr(options, field.name) for field in fields(schema) if field.required
        }
        options = parse_flags(
            convert_settings(schema, required_values | defaults, str(options.config or "settings"))
        )
    # tyro does not enforce the bounds in `msgspec.Meta`.
    return convert_settings(schema, to_builtins(options), "invalid option")

"""Fingerprints, which record what a stored result depends on, and their comparison."""

import ast
import hashlib
from collections.abc import Collection, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from alfred_ext.core.errors import FingerprintMismatchError
from alfred_ext.core.file_io import to_json_value, wrap_read_errors

Fingerprint = dict[str, Any]
"""Maps each input's name to its hash, and each option's name, which starts with `--`, to its value."""

SOURCE_ROOT = Path(__file__).parents[2]
"""The directory that contains the three packages."""
UNRECORDED_HASH = "unrecorded"
"""The hash of an input that an older format did not record. It matches no current hash."""


def check_fingerprint(
    path: Path,
    stored_fingerprint: Mapping[str, Any],
    current_fingerprint: Mapping[str, Any],
    hint: str,
    require_all: bool = False,
) -> None:
    """Raise if the two fingerprints have different values for a common key. `path` is the stored result.

    With `require_all`, a key that is missing from `stored_fingerprint` is compared as None.
    """
    changes = [
        f"{name} {stored_fingerprint.get(name)}, not {value}" if name.startswith("--") else f"other {name}"
        for name, value in current_fingerprint.items()
        if stored_fingerprint.get(name, None if require_all else value) != value
    ]
    if changes:
        raise FingerprintMismatchError(
            f"{path} was made with other settings or data ({'; '.join(changes)}). {hint}"
        )


def fingerprint_options(settings: object, ignored: Collection[str] = ()) -> Fingerprint:
    """Flatten nested settings into their command-line names and JSON values, except the `ignored` fields."""
    fingerprint: Fingerprint = {}
    for name, value in to_json_value(settings).items():
        if name in ignored:
            continue
        option = f"--{name.replace('_', '-')}"
        entries = {option: value}
        if isinstance(value, dict):
            # Add an entry for `option` itself, so that a nested group and None have different fingerprints.
            entries = {option: "given"} | fingerprint_options(value, ignored)
        # Two groups may have a field of the same name.
        fingerprint |= {
            f"{key} ({name})" if key in fingerprint else key: entry for key, entry in entries.items()
        }
    return fingerprint


def hash_json(value: object) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `value` encoded as JSON."""
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:16]


def hash_file(path: Path, description: str) -> str:
    """Return the SHA-256 of the file at `path`. `description` names the file in error messages."""
    with wrap_read_errors(path, description), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_sources(included: Iterable[str], excluded: Iterable[str] = ()) -> str:
    """Hash the code and data files at or under the `included` paths, which are relative to `SOURCE_ROOT`.

    Comments, docstrings and formatting do not affect the hash.
    """
    paths = sorted(_list_source_files(included) - _list_source_files(excluded))
    return hash_json([_hash_source_file(path) for path in paths])


def _list_source_files(names: Iterable[str]) -> set[Path]:
    # `strict=True` raises for a renamed module, which the fingerprint would otherwise omit silently.
    roots = [(SOURCE_ROOT / name).resolve(strict=True) for name in names]
    return {
        path
        for root in roots
        for path in (root, *root.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts and path.name[0] != "." and path.name[-1] != "~"
    }


class _DocstringRemover(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node


@cache  # Later edits to `path` do not affect the code that this process has already imported.
def _hash_source_file(path: Path) -> str:
    if path.suffix != ".py":
        return hash_file(path, "package data")
    return hash_json(ast.unparse(_DocstringRemover().visit(ast.parse(path.read_bytes(), path))))

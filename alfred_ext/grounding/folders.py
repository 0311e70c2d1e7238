"""Read described objects from CSV files and one image directory per object."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

from alfred_ext.core.console import log_message, show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, to_optional_path
from alfred_ext.core.tables import read_table
from alfred_ext.grounding.images import (
    IMAGE_SUFFIXES,
    list_image_files,
    read_view,
    read_views,
    warn_unsegmented_images,
)
from alfred_ext.grounding.objects import DescribedObject
from alfred_ext.grounding.percepts import Perceiver

_COLOUR_SEPARATOR = re.compile(r"[\s,;/|&+]+")
_NUMERIC_SUFFIX = re.compile(r"[\s_.-]*\d+$")


def read_objects(
    descriptions: PathLike,
    images: PathLike | None,
    truth: PathLike | None = None,
    perceiver: Perceiver | None = None,
    existing_objects: Sequence[DescribedObject] = (),
) -> list[DescribedObject]:
    """Return the objects sorted by name. `existing_objects` require neither images nor a row in `truth`."""
    descriptions, images, truth = Path(descriptions), to_optional_path(images), to_optional_path(truth)
    texts_by_name = read_descriptions(descriptions)
    existing_by_name = {item.name: item for item in existing_objects}
    paths_by_name = _list_images_by_object(images) if images else {}
    classes_by_name = read_class_labels(truth) if truth else {}
    for name in sorted(texts_by_name.keys() - existing_by_name.keys()):
        if not paths_by_name.get(name):
            location = f"{images / name} ({', '.join(IMAGE_SUFFIXES)})" if images else "--images"
            raise UserError(f"{descriptions}: the object {name!r} has no images, expected them in {location}")
        if truth and name not in classes_by_name:
            raise UserError(f"{truth}: no row for the object {name!r}")
    if skipped_names := sorted(paths_by_name.keys() - texts_by_name.keys() - existing_by_name.keys()):
        log_message(
            f"{images}: skipped {len(skipped_names):,} directories with no description, "
            f"such as {skipped_names[0]!r}."
        )

    perceiver = perceiver or Perceiver.for_images()
    names = sorted(texts_by_name.keys() | {name for name in existing_by_name if paths_by_name.get(name)})
    objects = []
    unsegmented_paths: list[Path] = []
    with show_progress("Extracting object features", len(names)) as advance:
        for name in names:
            texts, classes = tuple(texts_by_name.get(name, ())), classes_by_name.get(name, ())
            if paths := paths_by_name.get(name):
                percepts = perceiver(read_views(paths, unsegmented_paths))
                thumbnail = read_view(paths[0]).create_thumbnail()
                objects.append(DescribedObject(name, texts, percepts, thumbnail, classes))
            else:
                objects.append(replace(existing_by_name[name], descriptions=texts, classes=classes))
            advance(1)
    warn_unsegmented_images(unsegmented_paths)
    return objects


def read_descriptions(path: Path) -> dict[str, list[str]]:
    """Map each object name to its descriptions. Skip empty descriptions with a warning."""
    descriptions: dict[str, list[str]] = {}
    empty_lines = []
    for line_number, name, row in _read_rows(path, "description"):
        descriptions.setdefault(name, []).extend(row["description"])
        if not row["description"]:
            empty_lines.append(str(line_number))
    if name := next((name for name, texts in descriptions.items() if not texts), ""):
        raise UserError(f"{path}: every description of {name!r} is empty; add one or delete its rows")
    if empty_lines:
        suffix = f" and {len(empty_lines) - 10:,} more" if len(empty_lines) > 10 else ""
        log_message(f"{path}: skipped the empty description on line {', '.join(empty_lines[:10])}{suffix}.")
    return descriptions


def read_class_labels(path: Path) -> dict[str, tuple[str, ...]]:
    """Map each object name to its category, followed by the colours in the optional colour column."""
    labels = {}
    for line_number, name, row in _read_rows(path, "category"):
        if len(set(row["category"])) != 1 or name in labels:
            raise UserError(f"{path}, line {line_number}: {name!r} requires exactly one category")
        words = _COLOUR_SEPARATOR.split(" ".join(row["colour"] + row["color"]).casefold())
        colours = [word for word in words if word not in ("", "and", "or")]
        labels[name] = tuple(dict.fromkeys([row["category"][0].casefold(), *colours]))
    return labels


def _read_rows(path: Path, required_column: str) -> Iterator[tuple[int, str, dict[str, list[str]]]]:
    """Yield each row's line number, object name and non-empty cells by column name, which may repeat."""
    header, rows = read_table(path, ("object", required_column), _normalize_column_name)
    for line_number, cells in rows:
        row: dict[str, list[str]] = defaultdict(list)
        for index, (column, cell) in enumerate(zip_longest(header, cells, fillvalue="")):
            # An unnamed column on the left may be a row index. On the right it means an unquoted delimiter.
            if cell and not column and index > header.index(required_column):
                raise UserError(
                    f"{path}, line {line_number}: more cells than named columns: {cell!r} is in no column; "
                    "enclose the text in double quotes"
                )
            row[column] += [cell] if cell else []
        if len(set(row["object"])) != 1:
            reason = f"differs between columns: {row['object']}" if row["object"] else "is empty"
            raise UserError(f"{path}, line {line_number}: the object name {reason}")
        yield line_number, _normalize_object_name(row["object"][0]), row


def _normalize_column_name(cell: str) -> str:
    """Strip the number that spreadsheets and pandas append to duplicate columns, as in `description.1`."""
    name = cell.strip().casefold()
    stem = _NUMERIC_SUFFIX.sub("", name).removesuffix("s")
    return stem if stem in ("description", "colour", "color") else name


def _normalize_object_name(name: str) -> str:
    """Convert `name` to NFC, because macOS stores directory names in decomposed Unicode."""
    return unicodedata.normalize("NFC", name.strip())


def _list_images_by_object(image_directory: Path) -> dict[str, list[Path]]:
    if not image_directory.is_dir():
        raise UserError(f"--images {image_directory}: no such directory")
    paths_by_name: dict[str, list[Path]] = {}
    for path in sorted(image_directory.iterdir()):  # Two directory names may normalize to one object name.
        if path.is_dir() and not path.name.startswith("."):
            paths_by_name.setdefault(_normalize_object_name(path.name), []).extend(list_image_files(path))
    return paths_by_name

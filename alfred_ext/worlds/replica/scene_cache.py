"""The directory of imported scenes: rooms, meshes, materials and texels."""

import hashlib
import shutil
from collections.abc import Mapping, Set
from pathlib import Path
from tokenize import TokenError

import numpy as np
from msgspec import Struct

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import is_read_only, lock_path, read_json, write_json
from alfred_ext.worlds.replica.renderer.meshes import MeshLibrary
from alfred_ext.worlds.replica.renderer.shader import MaterialLibrary
from alfred_ext.worlds.replica.room_file import RoomFile, write_rooms
from alfred_ext.worlds.replica.rooms import Room
from alfred_ext.worlds.settings import IMPORT_HINT, SCENE_INDEX

ROOM_FILE = "rooms.json.xz"


class SceneIndex(Struct):
    file_sizes: dict[str, int]
    digest: str
    """The hash of all other files."""


def check_replaceable(directory: Path, room_numbers: Set[int], overwrite: bool) -> None:
    """Reject a read-only cache and, without `overwrite`, a valid one with rooms not in `room_numbers`."""
    for path in (directory.parent, directory):
        if path.exists() and is_read_only(path):
            raise UserError(f"{path} is read-only. Set ALFRED_EXT_CACHE to a writable directory")
    try:
        read_scene_index(directory)
        omitted_rooms = set(RoomFile(directory / ROOM_FILE)) - room_numbers
    except UserError:  # The cache is absent or damaged, so it has no usable room.
        return
    if omitted_rooms and not overwrite:
        raise UserError(
            f"{directory} has {len(omitted_rooms)} rooms whose scene files --assets lacks, such as "
            f"FloorPlan{min(omitted_rooms)}. Pass --overwrite to replace it with {len(room_numbers)} rooms"
        )


def write_scene_cache(
    directory: Path, rooms: Mapping[int, Room], meshes: MeshLibrary, materials: MaterialLibrary
) -> None:
    """Replace the whole cache. Processes that have mapped the previous files can still read them."""
    staging_directory = directory.with_name(f"{directory.name}.partial")
    with lock_path(directory.with_name(f"{directory.name}.lock")):
        shutil.rmtree(staging_directory, ignore_errors=True)
        try:
            write_rooms(staging_directory / ROOM_FILE, rooms, include_meshes=True)
            for name, array in (meshes._asdict() | materials._asdict()).items():
                np.save(staging_directory / f"{name}.npy", array)
            paths, hasher = sorted(staging_directory.iterdir()), hashlib.sha256()
            for path in paths:
                hasher.update(path.read_bytes())
            sizes = {path.name: path.stat().st_size for path in paths}
            write_json(staging_directory / SCENE_INDEX, SceneIndex(sizes, hasher.hexdigest()[:16]))
            shutil.rmtree(directory, ignore_errors=True)
            staging_directory.rename(directory)
        except OSError as error:
            raise UserError(
                f"{staging_directory}: cannot write the scene cache: {error.strerror or error}"
            ) from error
        finally:
            shutil.rmtree(staging_directory, ignore_errors=True)


def read_scene_index(directory: Path) -> SceneIndex:
    index = read_json(directory / SCENE_INDEX, SceneIndex, "the index of a scene cache")
    for name, expected_size in index.file_sizes.items():
        path = directory / name
        if (size := path.stat().st_size if path.exists() else 0) != expected_size:
            raise UserError(f"{path}: {size} bytes, expected {expected_size}. {IMPORT_HINT}")
    return index


def _map_array(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.lib.format.open_memmap(path, "c"))
    except (ValueError, TokenError) as error:
        raise UserError(f"{path}: the array's header is damaged. {IMPORT_HINT}") from error


def read_libraries(directory: Path) -> tuple[MeshLibrary, MaterialLibrary]:
    """Memory-map the arrays, so that processes share them and load only the pages that they render."""

    def map_arrays(names: tuple[str, ...]) -> list[np.ndarray]:
        return [_map_array(directory / f"{name}.npy") for name in names]

    meshes = MeshLibrary(*map_arrays(MeshLibrary._fields))
    return meshes, MaterialLibrary(*map_arrays(MaterialLibrary._fields))

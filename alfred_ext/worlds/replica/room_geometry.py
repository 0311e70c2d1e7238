"""The box and mesh geometries. They share the action rules and the rasterizer."""

from collections.abc import Mapping
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, Self

from alfred_ext.core.errors import UserError
from alfred_ext.worlds.replica.renderer.meshes import MeshLibrary, create_cube_mesh, pack_meshes
from alfred_ext.worlds.replica.renderer.shader import MaterialLibrary
from alfred_ext.worlds.replica.room_file import RoomFile
from alfred_ext.worlds.replica.rooms import Model, Room
from alfred_ext.worlds.replica.scene_cache import ROOM_FILE, read_libraries, read_scene_index
from alfred_ext.worlds.settings import IMPORT_HINT, require_imported_scenes

BUNDLED_ROOMS = Path(__file__).with_name(ROOM_FILE)


class RoomGeometry:
    def __init__(
        self,
        rooms: Mapping[int, Room],
        meshes: MeshLibrary | None = None,
        materials: MaterialLibrary | None = None,
    ) -> None:
        """Without `meshes` and `materials`, the rooms' colliders are drawn as boxes."""
        self.rooms, self.materials = rooms, materials
        self.meshes = pack_meshes([create_cube_mesh(1)]) if meshes is None else meshes

    @property
    def name(self) -> str:
        return "box" if self.materials is None else "mesh"

    def get_room(self, room_number: int) -> Room:
        if room_number not in self.rooms:
            hint = "ALFRED's rooms are 1 to 30, 201 to 230, 301 to 330 and 401 to 430"
            if self.name == "mesh":
                hint = f"{IMPORT_HINT}, or pass --room-geometry box"
            raise UserError(f"the replica's {self.name} rooms have no FloorPlan{room_number}. {hint}")
        return self.rooms[room_number]

    def find_item_model(self, room: Room, object_name: str) -> Model:
        """Return the model of `object_name` in `room`, or else in the first room that has its type."""
        for source_room in chain([room], self.rooms.values()):
            if model := source_room.find_item_model(object_name):
                return model
        raise UserError(f"the replica has no model for objectName={object_name!r}")

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle a geometry that was loaded from a file as its path."""
        if not isinstance(self.rooms, RoomFile):
            return super().__reduce_ex__(protocol)
        if self.materials is None:
            return load_boxes, (self.rooms.path,)
        return load_meshes, (self.rooms.path.parent,)


def load_geometry(name: str) -> RoomGeometry:
    return load_boxes(BUNDLED_ROOMS) if name == "box" else load_meshes(require_imported_scenes())


@cache
def load_boxes(path: Path) -> RoomGeometry:
    return RoomGeometry(RoomFile(path))


def load_meshes(directory: Path) -> RoomGeometry:
    return _load_scene_cache(directory, read_scene_index(directory).digest)


@lru_cache(maxsize=1)
def _load_scene_cache(directory: Path, digest: str) -> RoomGeometry:
    """Load the cache. `digest` is only a cache key, so that a new import invalidates the entry."""
    return RoomGeometry(RoomFile(directory / ROOM_FILE), *read_libraries(directory))

"""Simulator options, the properties of each world, and the scene cache's location.

Commands import this module for `--help`, so it must not import numba or a simulator.
"""

from pathlib import Path
from typing import Annotated, Literal, NamedTuple, get_args

from msgspec import Meta, Struct, ValidationError, convert

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import get_cache_directory
from alfred_ext.data.sample_marker import SAMPLE_CAVEAT

MOCK_PLAYER = "stand-in"
OFFICIAL_MAX_STEPS = 1000
SCENE_CACHE_FORMAT = 1
SCENE_INDEX = "scenes.json"
IMPORT_HINT = "Run `alfred-ext download --scenes`, then `alfred-ext rooms --assets DIR --data DIR`"
RoomGeometryName = Literal["box", "mesh"]


class WorldSettings(Struct, kw_only=True, forbid_unknown_fields=True):
    """The simulator."""

    world: Literal["thor", "replica", "sandbox"] | None = None
    """AI2-THOR, or the replica of ALFRED's rooms, which needs no Unity. Default: the replica for a sample or
    an agent trained in it, otherwise AI2-THOR. `sandbox` is valid only in stored results."""
    room_geometry: RoomGeometryName | None = None
    """The replica's geometry: the bundled boxes, or the imported meshes and textures. Default: the agent's
    training geometry, else mesh if scenes are imported, else box."""
    display: str | None = None
    """X display for AI2-THOR, such as :1. Default: $DISPLAY, else :0."""
    player: str | None = None
    """AI2-THOR's executable, or `stand-in` to serve the replica through the real client.
    Default: the 2.1.0 build, which the client downloads on first use."""
    deadline: Annotated[float, Meta(gt=0, le=86_400)] = 60.0
    """Timeout in seconds for the player to start or respond, after which it is restarted."""


def parse_world_settings(name: str | None, room_geometry: str | None = None) -> WorldSettings:
    if room_geometry not in (None, *get_args(RoomGeometryName)):
        raise UserError(f"room_geometry is {room_geometry!r}, expected 'box' or 'mesh'")
    try:
        return convert({"world": name, "room_geometry": room_geometry}, WorldSettings)
    except ValidationError as error:
        raise UserError(f"world is {name!r}, expected 'thor' or 'replica'") from error


def check_world_exists(settings: WorldSettings) -> None:
    if settings.world == "sandbox":
        raise UserError(
            "--world sandbox was removed. Leave it out or pass --world replica, which runs the built-in "
            "sample and the output of `alfred-ext sample`"
        )


class WorldSpec(NamedTuple):
    """The properties of a world, and the caveats to report with its results."""

    name: str
    caveats: tuple[str, ...]
    is_in_process: bool
    """Whether it runs in this process without physics, so that episodes can be batched."""
    max_steps: int = OFFICIAL_MAX_STEPS
    room_geometry: RoomGeometryName | None = None
    """None for any world but the replica."""

    def create_settings(self) -> WorldSettings:
        return parse_world_settings("replica" if self.room_geometry else self.name, self.room_geometry)


THOR = WorldSpec("thor", (), is_in_process=False)
REPLICA_CAVEAT = "replica of ALFRED's rooms, not AI2-THOR"
REPLICA = WorldSpec("replica", (REPLICA_CAVEAT, "box geometry"), is_in_process=True, room_geometry="box")
MESH_REPLICA = WorldSpec(
    "replica-mesh", (REPLICA_CAVEAT, "mesh geometry"), is_in_process=True, room_geometry="mesh"
)
REPLICAS = {spec.room_geometry: spec for spec in (REPLICA, MESH_REPLICA)}
SANDBOX = WorldSpec("sandbox", (SAMPLE_CAVEAT,), is_in_process=False)
"""The provenance of format-1 samples and their results. This world cannot be opened."""
WORLDS = {spec.name: spec for spec in (THOR, REPLICA, MESH_REPLICA)}


def get_room_geometry(world: str | None) -> RoomGeometryName | None:
    """Return the geometry of `world`, a name stored in a checkpoint or a feature store."""
    return WORLDS[world].room_geometry if world in WORLDS else None


def list_geometry_caveats(trained_in: str | None, scored_in: str | None) -> list[str]:
    """Return a caveat if both worlds are replicas and their geometries differ."""
    training_geometry, scoring_geometry = get_room_geometry(trained_in), get_room_geometry(scored_in)
    is_changed = training_geometry and scoring_geometry and training_geometry != scoring_geometry
    return (
        [f"trained on {training_geometry} geometry but run on {scoring_geometry} geometry"]
        if is_changed
        else []
    )


def get_scene_directory() -> Path:
    return get_cache_directory() / f"scenes-{SCENE_CACHE_FORMAT}"


def has_imported_scenes() -> bool:
    return (get_scene_directory() / SCENE_INDEX).exists()


def require_imported_scenes() -> Path:
    """Return the scene cache's directory. Raise `UserError` if no scenes are imported."""
    if not has_imported_scenes():
        raise UserError(
            f"the mesh geometry needs imported scenes, and {get_scene_directory()} has none. {IMPORT_HINT}"
        )
    return get_scene_directory()

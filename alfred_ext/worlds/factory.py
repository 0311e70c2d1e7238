"""Resolve, open and fingerprint a world. Simulators are imported lazily to keep `--help` fast."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec.structs import replace

from alfred_ext.core.errors import UserError
from alfred_ext.core.provenance import Fingerprint, fingerprint_options, hash_file, hash_json, hash_sources
from alfred_ext.data.sample_marker import SAMPLE_CAVEAT, check_sample_format, is_replica_sample, is_sample
from alfred_ext.worlds.contract import World
from alfred_ext.worlds.requirements import resolve_player_path
from alfred_ext.worlds.settings import (
    MOCK_PLAYER,
    REPLICAS,
    SANDBOX,
    SCENE_INDEX,
    THOR,
    RoomGeometryName,
    WorldSettings,
    WorldSpec,
    check_world_exists,
    get_room_geometry,
    has_imported_scenes,
    require_imported_scenes,
)

SIMULATOR_FINGERPRINT_KEY = "simulator code or data"
CONNECTION_OPTIONS = ("display", "deadline")
"""The fields of `WorldSettings` that no result depends on."""
_SOURCE_PATHS = (
    "alfred_ext/worlds",
    *(f"alfred_ext/data/{name}.py" for name in ("actions", "classes", "masks")),
)
_BUILT_IN_SIMULATORS = ("alfred_ext/worlds/replica",)
_SAMPLE_MAX_STEPS = 200
"""Over twice the length of the longest sample demonstration. It bounds the cost of a looping agent."""


def resolve_world(settings: WorldSettings, data: Path, trained_in: str | None = None) -> WorldSettings:
    """Fill in the defaults of `settings`, and reject a world that lacks the scenes of `data`.

    `trained_in` is the name of the agent's training world.
    """
    check_world_exists(settings)
    if not data.is_dir():
        raise UserError(f"{data}: no such directory")
    check_sample_format(data)
    is_sample_data, player, world = is_sample(data), settings.player, settings.world
    trained_geometry = get_room_geometry(trained_in)
    prefers_replica = not player and (is_sample_data or trained_geometry or settings.room_geometry)
    world = world or ("replica" if prefers_replica else "thor")
    if world != "thor" and player:
        raise UserError(f"--player is for --world thor, not for --world {world}")
    if is_sample_data and world == "thor" and not player:
        raise UserError(
            f"{data} is a generated sample, whose object names AI2-THOR does not have. "
            f"Use --world replica, add --player {MOCK_PLAYER}, or pass ALFRED's directory as --data"
        )
    if player and player != MOCK_PLAYER:
        player = resolve_player_path(player)
    geometry = settings.room_geometry
    if world == "replica" or player == MOCK_PLAYER:
        geometry = select_room_geometry(geometry or trained_geometry or ("box" if is_sample_data else None))
    elif geometry:
        raise UserError(f"--room-geometry {geometry} is for --world replica, not for --world {world}")
    return replace(settings, world=world, player=player, room_geometry=geometry)


def select_room_geometry(requested_geometry: RoomGeometryName | None) -> RoomGeometryName:
    """Return `requested_geometry`, or by default "mesh" if scenes are imported and "box" otherwise."""
    if requested_geometry == "mesh":
        require_imported_scenes()
    return requested_geometry or ("mesh" if has_imported_scenes() else "box")


def get_world_spec(settings: WorldSettings, data: Path) -> WorldSpec:
    """Return the spec of the world that renders `data`. The mock player forwards the replica's images."""
    replica = REPLICAS[settings.room_geometry or "box"]
    if is_replica_sample(data):
        return replica._replace(caveats=(SAMPLE_CAVEAT, *replica.caveats), max_steps=_SAMPLE_MAX_STEPS)
    if settings.world == SANDBOX.name or is_sample(data):
        return SANDBOX
    return replica if settings.world == "replica" or settings.player == MOCK_PLAYER else THOR


@contextmanager
def open_world(settings: WorldSettings) -> Iterator[World]:
    """Open the world of the resolved `settings`. A player starts at the first `reset` and stops on exit."""
    if settings.world == "replica":
        from alfred_ext.worlds.replica import Replica

        yield Replica(settings.room_geometry or "box")
    elif settings.world == "thor":
        from alfred_ext.worlds.thor import Thor

        with closing(Thor(settings)) as world:
            yield world
    else:
        raise ValueError(f"settings.world is {settings.world!r}, expected the result of resolve_world")


def fingerprint_simulator(settings: WorldSettings) -> Fingerprint:
    """Hash the resolved `settings`, ALFRED's rules, and the simulator's code, data files and executable."""
    is_unity = settings.world == "thor" and settings.player != MOCK_PLAYER
    parts = [
        fingerprint_options(settings, ignored=(*CONNECTION_OPTIONS, "player")),
        hash_sources(_SOURCE_PATHS, excluded=_BUILT_IN_SIMULATORS if is_unity else ()),
        hash_file(Path(settings.player), "AI2-THOR's executable") if is_unity and settings.player else None,
    ]
    if settings.room_geometry == "mesh":
        parts.append(hash_file(require_imported_scenes() / SCENE_INDEX, "the index of the scene cache"))
    return {SIMULATOR_FINGERPRINT_KEY: hash_json(parts)}

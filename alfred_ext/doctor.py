"""The checks of `alfred-ext doctor`. Each returns a description, or raises an error with a hint."""

import platform
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from huggingface_hub import try_to_load_from_cache
from msgspec.structs import replace

from alfred_ext.core.errors import UserError
from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.layout import SPLITS
from alfred_ext.data.sample_marker import is_sample, read_marker
from alfred_ext.worlds import get_world_spec, open_world, resolve_world
from alfred_ext.worlds.layouts import find_layouts
from alfred_ext.worlds.requirements import (
    check_client,
    check_display,
    get_installed_version,
    resolve_player_path,
)
from alfred_ext.worlds.settings import (
    IMPORT_HINT,
    MOCK_PLAYER,
    WORLDS,
    WorldSettings,
    check_world_exists,
    has_imported_scenes,
    require_imported_scenes,
)

Status = Literal["ok", "note", "problem"]
_PACKAGES = ("alfred-ext", "torch", "torchvision", "numpy")


class CheckResult(NamedTuple):
    subject: str
    status: Status
    """`note` is a missing optional feature; `problem` prevents the requested use."""
    text: str


class _FeatureUnavailableError(Exception):
    """An optional feature is unavailable."""


def run_checks(data: Path | None, splits: Path | None, simulator: WorldSettings) -> Iterator[CheckResult]:
    """Run all checks. AI2-THOR's errors are problems if `simulator` requests it, and notes otherwise."""
    check_world_exists(simulator)
    is_thor_requested = simulator.world == "thor" or simulator.player or simulator.display
    thor_error_status: Status = "problem" if is_thor_requested else "note"
    yield _run_check("versions", _check_versions)
    yield _run_check("GPU", _check_gpu)
    yield _run_check("ResNet-18", _check_resnet)
    yield _run_check("data", lambda: _check_data(data, splits))
    if data and data.is_dir():
        yield _run_check("layouts", lambda: str(find_layouts(data.resolve(), required=True)), "note")
    if simulator.room_geometry and not (simulator.world or simulator.player):
        simulator = replace(simulator, world="replica")
    uses_replica = simulator.world == "replica" or simulator.player == MOCK_PLAYER
    needs_scenes = uses_replica and simulator.room_geometry != "box"
    yield _run_check("scenes", lambda: _check_scenes(simulator), "problem" if needs_scenes else "note")
    if simulator.room_geometry and simulator.world != "replica" and data:
        yield _run_check("replica", lambda: _check_served_rooms(data, splits, simulator))
    if simulator.world == "replica":
        yield _run_check(simulator.world, lambda: _check_rooms(data, splits, simulator))
        return
    yield (client_result := _run_check("THOR client", check_client, thor_error_status))
    if simulator.player != MOCK_PLAYER:
        yield _run_check("display", lambda: check_display(simulator.display), thor_error_status)
    if client_result.status == "ok":
        yield _run_check("THOR player", lambda: _check_executable(simulator), thor_error_status)


def _run_check(subject: str, check: Callable[[], str], error_status: Status = "problem") -> CheckResult:
    try:
        return CheckResult(subject, "ok", check())
    except _FeatureUnavailableError as error:
        return CheckResult(subject, "note", str(error))
    except UserError as error:
        return CheckResult(subject, error_status, str(error))


def _check_versions() -> str:
    versions = ", ".join(f"{package} {get_installed_version(package)}" for package in _PACKAGES)
    try:
        import torchvision  # noqa: F401  (it loads torch, and fails if the two builds do not match)
    except (ImportError, OSError, RuntimeError) as error:
        raise UserError(
            f"{versions}: importing torch or torchvision failed ({error}). "
            "Run: pip install --force-reinstall torch torchvision"
        ) from error
    return f"Python {platform.python_version()}, {versions}"


def _check_gpu() -> str:
    try:
        import torch
    except (ImportError, OSError) as error:
        raise _FeatureUnavailableError("status unknown: importing torch failed") from error
    if not torch.cuda.is_available():
        cause = (
            "`nvidia-smi` should list one"
            if torch.version.cuda
            else "install a CUDA build of torch to use one"
        )
        raise _FeatureUnavailableError(f"none in use, which is enough for segmenting and the sample; {cause}")
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise UserError(
            f"a CUDA operation failed ({reason}). Install the torch build that matches the GPU driver"
        ) from error
    devices = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return ", ".join(f"{device.name} ({device.total_memory / 2**30:.0f} GiB)" for device in devices)


def _check_resnet() -> str:
    try:
        from alfred_ext.perception.resnet import DEFAULT_WEIGHTS
    except (ImportError, OSError, RuntimeError) as error:
        raise _FeatureUnavailableError("status unknown: importing torchvision failed") from error
    if not isinstance(try_to_load_from_cache(DEFAULT_WEIGHTS, "model.safetensors"), str):
        raise _FeatureUnavailableError(
            f"{DEFAULT_WEIGHTS} is fetched on first use. Offline, pass --resnet a copy of its weights"
        )
    return f"{DEFAULT_WEIGHTS} is cached"


def _check_data(data: Path | None, splits: Path | None) -> str:
    if data is None:
        raise _FeatureUnavailableError(
            "none given, so commands use the built-in sample. `alfred-ext download` fetches ALFRED"
        )
    corpus = read_corpus(data, splits, SPLITS)
    if is_sample(data):
        read_marker(data)
    counts = ", ".join(f"{split} {len(episodes):,}" for split, episodes in corpus.episodes.items())
    description = f"{', '.join([str(data), *corpus.caveats])}; episodes: {counts or 'none'}"
    if missing_splits := [split for split in SPLITS if split not in corpus.episodes]:
        raise _FeatureUnavailableError(f"{description}; no {', '.join(missing_splits)}")
    return description


def _check_scenes(simulator: WorldSettings) -> str:
    if not (has_imported_scenes() or simulator.room_geometry == "mesh"):
        raise _FeatureUnavailableError(
            f"none imported, so the replica draws boxes. {IMPORT_HINT} for meshes and textures"
        )
    from alfred_ext.worlds.replica.room_geometry import load_meshes  # numba is slow to import.

    directory = require_imported_scenes()
    room_count = len(load_meshes(directory).rooms)
    return f"{room_count} rooms in {directory}, so the replica defaults to --room-geometry mesh"


def _check_served_rooms(data: Path, splits: Path | None, simulator: WorldSettings) -> str:
    """Check the rooms of `--player stand-in`. `resolve_world` rejects a geometry for other executables."""
    geometry = resolve_world(simulator, data).room_geometry
    return _check_rooms(data, splits, WorldSettings(world="replica", room_geometry=geometry))


def _check_rooms(data: Path | None, splits: Path | None, simulator: WorldSettings) -> str:
    """Load every room that the demonstrations use."""
    caveats = WORLDS[str(simulator.world)].caveats
    if data is None:
        return "; ".join(["simulates the built-in sample", *caveats])
    settings = resolve_world(simulator, data)
    rooms = {
        trajectory.read_details().scene.scene_num
        for trajectory in read_corpus(data, splits).list_trajectories()
    }
    with open_world(settings) as world:
        for scene_number in sorted(rooms):
            world.reset(f"FloorPlan{scene_number}")
    return "; ".join(
        [f"has all {len(rooms)} rooms of the demonstrations", *get_world_spec(settings, data).caveats]
    )


def _check_executable(simulator: WorldSettings) -> str:
    from ai2thor.controller import Controller

    if simulator.player == MOCK_PLAYER:
        return "mock player (--player stand-in), which serves the replica"
    path = resolve_player_path(simulator.player) if simulator.player else Controller().executable_path()
    if not Path(path).is_file():
        raise _FeatureUnavailableError(
            f"the first rollout in AI2-THOR downloads {path}. Offline, give --player a copy"
        )
    return f"{path}; `alfred-ext rollout --expert --limit 7` tests it"

"""`alfred-ext download`."""

import shlex
from pathlib import Path
from typing import Literal

from alfred_ext.cli.options import Options
from alfred_ext.core.errors import UserError
from alfred_ext.data import ARCHIVE_URL, LAYOUTS_URL, SCENES_URL, SPLITS_URL


class Command(Options, kw_only=True):
    """Download ALFRED, its split file and its floor layouts. Run it again to resume after an interruption."""

    out: Path = Path("data")
    """Output directory. Existing files are preserved, except scene files that fail their checksums."""
    archive: Literal["json", "json_feat", "full"] = "json"
    """json: trajectories (35 MB). json_feat adds ResNet features (17 GB). full adds frames (109 GB)."""
    scenes: bool = False
    """Also fetch the meshes and textures of AI2-THOR's rooms (520 MB), for `alfred-ext rooms --assets`."""
    archive_url: str = ARCHIVE_URL
    """Base URL of the archives."""
    splits_url: str = SPLITS_URL
    """Base URL of oct21.json."""
    layouts_url: str = LAYOUTS_URL
    """Base URL of FloorPlan1-layout.npy and the other layout files."""
    scenes_url: str = SCENES_URL
    """Base URL of AI2-THOR's repository at the pinned commit."""


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message
    from alfred_ext.data.download import SPLIT_FILE, download

    if options.scenes_url != SCENES_URL and not options.scenes:
        raise UserError(f"--scenes-url {options.scenes_url} needs --scenes")
    data_directory = download(
        options.out, options.archive, options.archive_url, options.splits_url, options.layouts_url
    )
    if options.scenes:
        from alfred_ext.worlds.replica.scene_import.download import download_scenes

        assets = download_scenes(options.out, options.scenes_url)
        command = ["alfred-ext", "rooms", "--assets", str(assets), "--data", str(data_directory)]
        log_message(
            f"ALFRED is in {data_directory} and its scenes are in {assets}. Next: {shlex.join(command)}"
        )
        return
    command = [
        "alfred-ext",
        "segment",
        "--data",
        str(data_directory),
        "--splits",
        str(options.out / SPLIT_FILE),
    ]
    log_message(f"ALFRED is in {data_directory}. Next: {shlex.join(command)}")

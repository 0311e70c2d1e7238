"""Checks of AI2-THOR's system requirements. Each raises a `UserError` with a hint to fix the problem."""

import os
import platform
import shutil
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from alfred_ext.core.errors import UserError
from alfred_ext.worlds.settings import MOCK_PLAYER

PINNED_VERSIONS = {"ai2thor": "2.1.0", "flask": "2.0.3", "werkzeug": "2.0.3"}
_DISPLAY_TIMEOUT_SECONDS = 10


def get_installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def check_client() -> str:
    """Validate the Python and client package versions, and return the package versions as text."""
    if sys.version_info >= (3, 14):
        raise UserError(
            "AI2-THOR 2.1.0 needs Werkzeug 2.0.3, which does not run on Python 3.14 or later. "
            "Use Python 3.11 to 3.13, or --world replica"
        )
    installed_versions = {package: get_installed_version(package) for package in PINNED_VERSIONS}
    if mismatched_packages := [
        package for package in PINNED_VERSIONS if installed_versions[package] != PINNED_VERSIONS[package]
    ]:
        mismatch_text = ", ".join(
            f"{package} is {installed_versions[package] or 'not installed'}"
            for package in mismatched_packages
        )
        pins = " ".join(f"{package}=={pinned_version}" for package, pinned_version in PINNED_VERSIONS.items())
        raise UserError(
            f"{mismatch_text}. ALFRED's scenes and actions are those of ai2thor 2.1.0, "
            "whose player hangs with "
            f"later Flask or Werkzeug. Run: pip install {pins}"
        )
    return ", ".join(f"{package} {pinned_version}" for package, pinned_version in PINNED_VERSIONS.items())


def resolve_player_path(player: str) -> str:
    path = Path(player).expanduser().absolute()
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise UserError(f"--player {player} is not an executable file, expected one or `{MOCK_PLAYER}`")
    return str(path)


def resolve_display(display: str | None) -> str:
    name = display or os.environ.get("DISPLAY") or ":0"
    return name if ":" in name else f":{name}"


def check_display(display: str | None) -> str:
    """Validate the X display, and return its status as text."""
    if platform.system() != "Linux":
        return "not needed"
    name = resolve_display(display)
    if not shutil.which("xdpyinfo"):
        return f"{name}, not tested: xdpyinfo (package x11-utils) is not installed"
    try:
        environment = os.environ | {"DISPLAY": name}
        subprocess.run(
            ["xdpyinfo"], env=environment, capture_output=True, timeout=_DISPLAY_TIMEOUT_SECONDS, check=True
        )
    except subprocess.SubprocessError as error:
        raise UserError(
            f"no X server responds on display {name}, and AI2-THOR needs one with OpenGL. Set --display to a "
            "running server. On a headless machine, start Xorg on the GPU, or "
            "`Xvfb :1 -screen 0 1024x768x24` for slow software rendering"
        ) from error
    return f"{name} responds"

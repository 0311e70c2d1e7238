"""AI2-THOR through its 2.1.0 client, with timeouts and restarts for a player that exits or hangs."""

import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import Empty, Queue
from threading import Thread
from time import monotonic
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import requests

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import lock_path
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.worlds.contract import ApiAction, Event, WorldError, call_with_retries
from alfred_ext.worlds.requirements import check_client, check_display, resolve_display
from alfred_ext.worlds.settings import MOCK_PLAYER, WorldSettings

_POLL_INTERVAL_SECONDS = 0.05
_SHUTDOWN_TIMEOUT_SECONDS = 2
_LAUNCHER_PATH = Path(__file__).with_name("parent_death_signal.py")


class Thor:
    def __init__(self, settings: WorldSettings) -> None:
        check_client()
        self._settings = settings
        self._controller: Any = None
        self._scene_name: str | None = None
        self._history: list[tuple[ApiAction, bool]] = []
        """Each action since the last `reset`, and whether it succeeded."""

    def __getstate__(self) -> dict[str, Any]:
        """Omit the process. A copy starts a new process at its first `step`, and replays `_history`."""
        return vars(self) | {"_controller": None, "_history": list(self._history)}

    def reset(self, scene_name: str) -> Event:
        if self._controller is None:
            self._start_player()
        self._scene_name, self._history = scene_name, []
        return self._call_or_close(lambda: self._controller.reset(scene_name))

    def step(self, action: ApiAction) -> Event:
        if self._controller is None:
            self._replay_history()
        event = self._call_or_close(lambda: self._controller.step(action))
        self._history.append((action, event.metadata["lastActionSuccess"]))
        return event

    def close(self) -> None:
        controller, self._controller, self._scene_name = self._controller, None, None
        if controller is not None:
            controller.stop()

    def _replay_history(self) -> None:
        if self._scene_name is None:
            raise WorldError("AI2-THOR is not running; call reset")
        history = self._history
        self.reset(self._scene_name)
        for index, (action, expected_success) in enumerate(history):
            if self.step(action).metadata["lastActionSuccess"] != expected_success:
                self.close()
                raise WorldError(f"the copy diverged from the original at call {index} ({action['action']})")

    def _start_player(self) -> None:
        """Start the player. A failure raises `UserError` to end the run, since every episode would fail."""

        def start_controller() -> Event:
            self._controller = _create_controller(self._settings)
            return self._controller.start(player_screen_width=FRAME_SIZE, player_screen_height=FRAME_SIZE)

        if self._settings.player != MOCK_PLAYER:
            check_display(self._settings.display)
        try:
            call_with_retries(lambda: self._call_or_close(start_controller))
        except WorldError as error:
            raise UserError(
                f"AI2-THOR did not start: {error}. Unity needs OpenGL on its display, and logs to Player.log "
                "under ~/.config/unity3d. `alfred-ext doctor` checks the setup; --deadline sets the timeout"
            ) from error
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"AI2-THOR's client did not start: {type(error).__name__}: {error}") from error

    def _call_or_close(self, call: Callable[[], Event]) -> Event:
        try:
            return call()
        except WorldError:
            self.close()
            raise


class _PollingQueue(Queue[Any]):
    """A queue whose `get` calls `on_empty` with the elapsed seconds while it waits.

    `on_empty` ends the wait by raising or by returning an item. The client's own queues have no timeout.
    """

    def __init__(self, on_empty: Callable[[float], Any]) -> None:
        super().__init__()
        self._on_empty = on_empty

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        start_time = monotonic()
        while True:
            try:
                return super().get(timeout=_POLL_INTERVAL_SECONDS)
            except Empty:
                if (item := self._on_empty(monotonic() - start_time)) is not None:
                    return item


def _create_controller(settings: WorldSettings) -> Any:
    # Imported after `check_client` has validated the version.
    from ai2thor.controller import Controller

    class SupervisedController(Controller):
        def __init__(self) -> None:
            super().__init__(quality="MediumCloseFitShadows")
            if settings.player == MOCK_PLAYER:
                command = [sys.executable, "-m", "alfred_ext.worlds.mock_player"]
                self.local_executable_path = shlex.join([*command, settings.room_geometry or "box"])
            elif settings.player:
                self.local_executable_path = shlex.quote(settings.player)
            self._exit_reason: str | None = None
            self._is_stopped = False
            self.request_queue = _PollingQueue(self._check_player)
            self.response_queue = _PollingQueue(lambda _: {} if self._is_stopped else None)

        def _check_player(self, elapsed_seconds: float) -> None:
            if self._exit_reason:
                raise WorldError(f"the player ended ({self._exit_reason})")
            if elapsed_seconds > settings.deadline:
                raise WorldError(f"the player did not respond within --deadline {settings.deadline:g} s")

        def _start_unity_thread(self, env: dict[str, str], *arguments: Any) -> None:
            try:
                super()._start_unity_thread(env | {"DISPLAY": resolve_display(settings.display)}, *arguments)
                self._exit_reason = "it exited"
            except Exception as error:  # The client raises a bare Exception for a non-zero exit status.
                self._exit_reason = str(error).rpartition("] ")[2]

        def unity_command(self, *arguments: Any, **options: Any) -> list[str]:
            """On Linux, wrap the command so that the player exits with this process, even after SIGKILL."""
            launcher = [sys.executable, "-I", str(_LAUNCHER_PATH)] if sys.platform == "linux" else []
            return [*launcher, *super().unity_command(*arguments, **options)]

        def check_x_display(self, x_display: str) -> None:
            """Skip the client's check. `check_display` has already run, with a timeout."""

        def prune_releases(self) -> None:
            """Disable pruning, which would delete other projects' builds in ~/.ai2thor."""

        def download_binary(self) -> None:
            requests_with_timeout = SimpleNamespace(get=partial(requests.get, timeout=settings.deadline))
            try:
                with (
                    lock_path(Path(self.base_dir()) / "download.lock"),  # Workers start concurrently.
                    patch("ai2thor.downloader.requests", requests_with_timeout),
                ):
                    super().download_binary()
            except Exception as error:  # The client raises a bare Exception for a checksum mismatch.
                raise UserError(
                    f"cannot download AI2-THOR's build ({error}). Pass a local copy as --player"
                ) from error

        def stop(self) -> None:
            self._is_stopped = True
            if not self._exit_reason:
                self.stop_unity()
            if self.server_thread is not None:
                # `shutdown` blocks until the socket closes, which a hung child of the player can prevent.
                shutdown_thread = Thread(target=self.server.wsgi_server.shutdown, daemon=True)
                shutdown_thread.start()
                shutdown_thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
            self.unlock_release()

    return SupervisedController()

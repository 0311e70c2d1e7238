"""A mock player that sends itself a signal at a given action. See the `faulty_player` fixture."""

import os
import signal
from pathlib import Path

from alfred_ext.worlds.mock_player import serve_client
from alfred_ext.worlds.replica import Replica


def main(directory, signal_name, action_name, failure_count):
    directory = Path(directory)
    (directory / f"started-{os.getpid()}").touch()

    class FaultyReplica(Replica):
        def step(self, action):
            if action["action"] == action_name and len(list(directory.glob("fault-*"))) < failure_count:
                (directory / f"fault-{os.getpid()}").touch()
                os.kill(os.getpid(), signal.Signals[signal_name])
            return super().step(action)

    serve_client(FaultyReplica())

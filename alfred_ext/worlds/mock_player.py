"""A mock of the Unity player (`--player stand-in`), which serves the replica over Unity's wire protocol.

The client is the HTTP server: the player posts an observation, and the response is its next action.
"""

import json
import os
import signal
import sys
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from typing import Any

import numpy as np
from numpy.typing import NDArray

from alfred_ext.core.errors import UserError
from alfred_ext.data.classes import CLASSES
from alfred_ext.data.masks import FRAME_SIZE
from alfred_ext.worlds.contract import ApiAction, Event
from alfred_ext.worlds.replica import Replica
from alfred_ext.worlds.sensors import compute_instance_runs, get_semantic_images

_CLASS_COLORS = np.array([(0, index, 255) for index in range(len(CLASSES))], np.uint8)
_BOUNDARY = "mock-player-part"


def serve_client(world: Replica) -> None:
    """Serve the client that the AI2THOR_* variables specify, until it stops or disconnects."""
    connection = HTTPConnection(os.environ["AI2THOR_HOST"], int(os.environ["AI2THOR_PORT"]))
    # Unity uses one socket and never reconnects. Reconnecting would mask a server that closes it.
    connection.auto_open = 0
    headers = {"Content-Type": f"multipart/form-data; boundary={_BOUNDARY}"}
    event, sequence_id = world.reset(f"FloorPlan{min(world.geometry.rooms)}"), 0
    failure: dict[str, Any] = {}
    with suppress(ConnectionError, HTTPException):
        connection.connect()
        while True:
            connection.request("POST", "/train", _encode_form(event, failure, sequence_id), headers)
            response = connection.getresponse()
            action: ApiAction = json.load(response) if response.status == 200 else {}
            if "action" not in action:
                return
            sequence_id, failure = action["sequenceId"], {}
            try:
                if action["action"] == "Reset":
                    event = world.reset(action["sceneName"])
                else:
                    event = world.step(action)
            except ValueError as error:
                failure = {
                    "lastActionSuccess": False,
                    "errorCode": "InvalidAction",
                    "errorMessage": str(error),
                }


def _encode_form(event: Event, failure: dict[str, Any], sequence_id: int) -> bytes:
    # As in Unity, one table maps both instance and class colours to names.
    names = [*event.color_to_object_id.items(), *zip(_CLASS_COLORS[1:].tolist(), CLASSES[1:], strict=True)]
    agent = dict(event.metadata) | {
        "objects": [dict(entry) for entry in event.metadata["objects"]],
        "screenWidth": FRAME_SIZE,
        "screenHeight": FRAME_SIZE,
        "thirdPartyCameras": None,
        "errorCode": None,
        "colors": [{"color": color, "name": name} for color, name in names],
        "colorBounds": _compute_color_bounds(event),
    }
    texts = {
        "metadata": json.dumps({"sequenceId": sequence_id, "agents": [agent | failure]}),
        "token": os.environ["AI2THOR_CLIENT_TOKEN"],
    }
    classes, depth = get_semantic_images(event, FRAME_SIZE)
    images = {
        "image": event.frame,
        "image_depth": _encode_depth(depth),
        "image_ids": event.instance_segmentation_frame,
        "image_classes": _CLASS_COLORS.take(classes, 0),
    }
    parts = [
        _encode_part(f'name="{name}"', "text/plain; charset=utf-8", text.encode())
        for name, text in texts.items()
    ]
    parts += [
        _encode_part(f'name="{name}"; filename="{name}"', "application/octet-stream", image[::-1].tobytes())
        for name, image in images.items()
    ]
    return b"".join(parts) + f"\r\n--{_BOUNDARY}--\r\n".encode()


def _encode_part(disposition: str, content_type: str, body: bytes) -> bytes:
    """Encode one form field. The client's parser requires a leading CRLF and this exact header case."""
    header = (
        f"\r\n--{_BOUNDARY}\r\nContent-Type: {content_type}\r\nContent-disposition: form-data; {disposition}"
    )
    return f"{header}\r\n\r\n".encode() + body


def _encode_depth(metres: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Encode depths from 0 to 10 m as big-endian 24-bit integers."""
    codes = (metres.astype(np.float64) * (2**24 / 10)).clip(0, 2**24 - 1).astype(">u4")
    return codes.view(np.uint8).reshape(FRAME_SIZE, FRAME_SIZE, 4)[..., 1:]


def _compute_color_bounds(event: Event) -> list[dict[str, Any]]:
    """Return the bounding box of each object in view, with row 0 at the bottom."""
    runs, colors = (
        compute_instance_runs(event),
        {name: color for color, name in event.color_to_object_id.items()},
    )
    instances = runs.instances.repeat(runs.lengths).reshape(FRAME_SIZE, FRAME_SIZE)[::-1]
    bounds = []
    for index, name in enumerate(runs.object_ids):
        if name:
            columns, rows = (np.flatnonzero((instances == index).any(axis)).tolist() for axis in (0, 1))
            bounds.append({"color": colors[name], "bounds": [columns[0], rows[0], columns[-1], rows[-1]]})
    return bounds


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The client gets the same SIGINT, and stops this process.
    try:
        serve_client(Replica(sys.argv[1]))
    except UserError as error:
        raise SystemExit(f"mock player: {error}") from None

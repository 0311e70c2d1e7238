"""Render a template into a self-contained HTML file, and serialize the data embedded in it."""

import base64
import io
import re
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL.Image import Image

from alfred_ext.core.file_io import write_bytes
from alfred_ext.data.actions import ACTIONS
from alfred_ext.data.trajectory import Episode


def write_page(template_name: str, output: Path, **context: object) -> None:
    environment = Environment(
        loader=PackageLoader("alfred_ext.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters["format_score"] = lambda value: "\N{EN DASH}" if value is None else f"{value:.1f}"
    environment.filters["format_count"] = "{:,}".format
    environment.filters["format_action"] = lambda name: re.sub(r"_\d+$|Object|<<|>>", "", name)
    write_bytes(output, environment.get_template(template_name).render(context).encode(errors="replace"))


def encode_data_url(image: Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def serialize_episode(split: str, episode: Episode, subgoal_index: int | None = None) -> dict[str, Any]:
    """Return `episode` for episodes.js. `key` identifies it in URLs, and `actions` index into `ACTIONS`."""
    return {
        "key": f"{split}/{episode.id}" + ("" if subgoal_index is None else f"/subgoal{subgoal_index + 1}"),
        "split": split,
        "goal": episode.annotation.goal,
        "steps": episode.annotation.steps,
        "actions": [ACTIONS.index(action) for action in episode.trajectory.actions],
        "objects": {index: name for index, name in enumerate(episode.trajectory.objects) if name},
        "gold": [(subgoal.type, subgoal.start, subgoal.end) for subgoal in episode.subgoals],
    }

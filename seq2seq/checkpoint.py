"""Self-contained checkpoints: one safetensors file, with settings and vocabulary as JSON in its header."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from msgspec import Struct
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from seq2seq.errors import AgentError
from seq2seq.migrations import FORMAT, migrate_checkpoint
from seq2seq.models import create_model
from seq2seq.models.base import AgentModel
from seq2seq.optimizers import OptimizerState
from seq2seq.records import Shape
from seq2seq.settings import ModelSettings, TrainingSettings
from seq2seq.vocabulary import Vocabulary

BEST_CHECKPOINT_FILE = "agent.safetensors"
LAST_CHECKPOINT_FILE = "last.safetensors"
_HEADER_KEY = "seq2seq"
_OPTIMIZER_PREFIX = "optimizer/"


class Progress(Struct):
    step: int = 0
    """The number of completed updates."""
    epoch: int = 0
    epoch_start: int = 0
    """The step at which `epoch` began. Epochs differ in length if the training set grows."""
    actions: int = 0
    seconds: float = 0.0
    """Wall time of the updates, including batch loading."""
    best_step: int = 0
    best_scores: dict[str, dict[str, Any]] = {}


class Header(Struct):
    model: ModelSettings
    training: TrainingSettings
    vocabulary: Vocabulary
    shapes: dict[str, Shape]
    """Maps each observation's name to the shape of one step's array."""
    provenance: dict[str, Any]
    """The caller's record of the training data."""
    progress: Progress
    removed_settings: dict[str, Any] = {}
    """Settings that these weights were trained with and that this release does not have."""
    torch_version: str = str(torch.__version__)
    format: int = FORMAT


class Checkpoint(NamedTuple):
    header: Header
    agent: AgentModel
    optimizer_state: OptimizerState


def create_checkpoint(
    vocabulary: Vocabulary,
    shapes: dict[str, Shape],
    model: ModelSettings,
    training: TrainingSettings,
    provenance: dict[str, Any],
) -> Checkpoint:
    """Return a checkpoint at step 0, with weights initialized from `training.seed`."""
    torch.manual_seed(training.seed)
    header = Header(model, training, vocabulary, shapes, provenance, Progress())
    return Checkpoint(header, create_model(vocabulary, model, shapes), {})


def save_checkpoint(
    path: Path, header: Header, agent: AgentModel, optimizer_state: OptimizerState | None = None
) -> None:
    tensors = agent.state_dict()
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise AgentError(f"the weights are not finite at step {header.progress.step}; {path} is unchanged")
    for parameter, state in (optimizer_state or {}).items():
        tensors |= {f"{_OPTIMIZER_PREFIX}{parameter}/{name}": value for name, value in state.items()}
    # Stream to a temporary file and rename it. Serializing to bytes first would double the peak memory.
    temporary_path = path.with_suffix(".part")
    try:
        save_file(tensors, temporary_path, metadata={_HEADER_KEY: msgspec.json.encode(header).decode()})
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.chmod(path.parent.stat().st_mode & 0o666)
        temporary_path.replace(path)
    except (SafetensorError, OSError) as error:
        raise AgentError(f"{path}: cannot write the checkpoint: {error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def load_checkpoint(path: Path, device: torch.device | str = "cpu") -> Checkpoint:
    """Load the checkpoint at `path`, with its model on `device` and in evaluation mode."""
    optimizer_state: OptimizerState = {}
    with _wrap_read_errors(path):
        header, tensors = _read_file(path)
        for key in [key for key in tensors if key.startswith(_OPTIMIZER_PREFIX)]:
            _, parameter, name = key.split("/")
            optimizer_state.setdefault(parameter, {})[name] = tensors.pop(key).clone()
        agent = create_model(header.vocabulary, header.model, header.shapes)
        agent.load_state_dict(tensors)
    return Checkpoint(header, agent.to(device).eval(), optimizer_state)


def load_header(path: Path) -> Header:
    with _wrap_read_errors(path):
        return _read_file(path, with_tensors=False)[0]


@contextmanager
def _wrap_read_errors(path: Path) -> Iterator[None]:
    if not path.is_file():
        raise AgentError(f"{path}: no such checkpoint")
    try:
        yield
    except (SafetensorError, msgspec.DecodeError, RuntimeError, LookupError) as error:
        raise AgentError(f"{path}: not an agent's checkpoint: {str(error).splitlines()[0]}") from error


def _read_file(path: Path, with_tensors: bool = True) -> tuple[Header, dict[str, Tensor]]:
    with safe_open(path, "pt") as file:
        header = msgspec.json.decode((file.metadata() or {}).get(_HEADER_KEY, "{}"), type=dict)
        tensors = {name: file.get_tensor(name) for name in (file.keys() if with_tensors else ())}
    header, tensors = migrate_checkpoint(header, tensors)
    if header.get("format", FORMAT) != FORMAT:
        raise AgentError(f"{path} has checkpoint format {header['format']}, expected 1 to {FORMAT}")
    return msgspec.convert(header, Header), tensors

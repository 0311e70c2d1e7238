"""The starting point of a training run: new weights, those of `--init`, or the checkpoint of `--resume`."""

from pathlib import Path

import msgspec
import torch

from alfred_ext.agents.examples import get_observation_shapes
from alfred_ext.agents.provenance import ParentRun, Provenance
from alfred_ext.agents.registry import create_agent
from alfred_ext.agents.trained_runs import find_run, hash_weights
from alfred_ext.core.errors import UserError
from alfred_ext.core.provenance import check_fingerprint, fingerprint_options
from alfred_ext.training.preparation import InheritedState, TrainingData
from alfred_ext.training.settings import AgentSettings
from seq2seq.checkpoint import (
    BEST_CHECKPOINT_FILE,
    LAST_CHECKPOINT_FILE,
    Checkpoint,
    Header,
    create_checkpoint,
    load_checkpoint,
    load_header,
)

_CHANGEABLE_ON_RESUME = {
    "epochs",
    "early_stopping_epochs",
    "validation_epochs",
    "max_steps",
    "checkpoint_minutes",
    "max_batch_actions",
    "precision",
}


def load_inherited_state(settings: AgentSettings, run_directory: Path | None, resume: bool) -> InheritedState:
    initial_directory = settings.init and find_run(settings.init).resolve()
    if resume and run_directory and (run_directory / LAST_CHECKPOINT_FILE).exists():
        header = load_header(run_directory / LAST_CHECKPOINT_FILE)
        provenance = Provenance.from_header(header)
        parents = tuple(provenance.parent_runs)
        if initial_directory and not (parents and _is_same_run(initial_directory, parents[-1])):
            raise UserError(
                f"{run_directory} did not start from {settings.init}; --resume cannot change --init"
            )
        vocabulary = header.vocabulary if parents else None
        return InheritedState(vocabulary, parents, provenance.world)
    if initial_directory is None:
        return InheritedState()
    if run_directory and initial_directory == run_directory.resolve():
        raise UserError(f"--init {settings.init} would be replaced by the new run; pass another --out")
    checkpoint = load_checkpoint(initial_directory / BEST_CHECKPOINT_FILE)
    provenance = Provenance.from_header(checkpoint.header)
    parent = ParentRun(
        str(initial_directory), hash_weights(initial_directory), provenance.world, provenance.alignment
    )
    return InheritedState(
        checkpoint.header.vocabulary, (*provenance.parent_runs, parent), provenance.world, checkpoint
    )


def _is_same_run(run_directory: Path, parent: ParentRun) -> bool:
    return str(run_directory) == parent.run or (
        (run_directory / BEST_CHECKPOINT_FILE).exists() and hash_weights(run_directory) == parent.sha256
    )


def initialize_checkpoint(
    data: TrainingData,
    resumed_directory: Path | None,
    initial_checkpoint: Checkpoint | None,
    device: torch.device,
) -> Checkpoint:
    """Load the last checkpoint of `resumed_directory` or else initialize from `initial_checkpoint`."""
    model, training, provenance = (
        data.settings.model,
        data.settings.training,
        msgspec.to_builtins(data.provenance),
    )
    if resumed_directory and (resumed_directory / LAST_CHECKPOINT_FILE).exists():
        checkpoint = load_checkpoint(resumed_directory / LAST_CHECKPOINT_FILE, device)
        _check_resumable(checkpoint.header, data, resumed_directory)
        checkpoint.header.training, checkpoint.header.provenance = training, provenance
        return checkpoint
    if resumed_directory and (resumed_directory / BEST_CHECKPOINT_FILE).exists():
        raise UserError(
            f"{resumed_directory} contains {BEST_CHECKPOINT_FILE} but no {LAST_CHECKPOINT_FILE}, "
            "so it cannot be resumed"
        )
    shapes = get_observation_shapes(model, data.provenance.extractor)
    checkpoint = create_checkpoint(data.vocabulary, shapes, model, training, provenance)
    create_agent(model).initialize_model(checkpoint.agent, data.examples)
    if initial_checkpoint is not None:
        checkpoint.agent.load_weights(initial_checkpoint.agent)
    checkpoint.agent.to(device)
    return checkpoint


def _check_resumable(header: Header, data: TrainingData, run_directory: Path) -> None:
    settings, provenance = data.settings, Provenance.from_header(header)
    # For a change of features, `check_features` gives the better message.
    ignored_options = _CHANGEABLE_ON_RESUME | (
        {"vision"} if header.model.reads_features and data.features else set()
    )
    stored_options, current_options = (
        fingerprint_options({"model": source.model, "training": source.training}, ignored_options)
        for source in (header, settings)
    )
    check_fingerprint(run_directory, stored_options, current_options, "--resume cannot change these options")
    if (epoch_count := settings.training.epochs) < header.progress.epoch:
        raise UserError(
            f"--epochs {epoch_count} is below the {header.progress.epoch} epochs completed in {run_directory}"
        )
    if data.features is not None and provenance.world == data.provenance.world:
        provenance.check_features(data.corpus, data.features)
    hint = (
        f"--resume needs the same inputs. To fine-tune on these, pass --init {run_directory} and a new --out"
    )
    check_fingerprint(
        run_directory, provenance.get_full_fingerprint(), data.provenance.get_full_fingerprint(), hint
    )

"""`alfred-ext train`: trains an agent on a data directory and writes a run directory."""

import signal
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from alfred_ext.agents.registry import create_agent
from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, to_builtins, to_optional_path
from alfred_ext.core.run_directory import (
    METRICS_FILE,
    Mode,
    check_run_directory,
    open_run_directory,
    write_settings,
)
from alfred_ext.data.corpus import Corpus, read_corpus
from alfred_ext.training.callbacks import SELECTION_SPLIT, ValidationLogger, collect_metrics, log_training
from alfred_ext.training.initialization import initialize_checkpoint, load_inherited_state
from alfred_ext.training.preparation import SegmentSource, TrainingData, prepare_training_data
from alfred_ext.training.settings import (
    AgentSettings,
    build_run_record,
    load_training_defaults,
    resolve_agent_settings,
)
from alfred_ext.worlds.settings import RoomGeometryName
from seq2seq.checkpoint import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE, Checkpoint
from seq2seq.devices import ProcessGroup, choose_device, is_main_process, open_process_group
from seq2seq.trainer import StepReport, Trainer

_OUTPUT_PATTERNS = (
    METRICS_FILE,
    BEST_CHECKPOINT_FILE,
    LAST_CHECKPOINT_FILE,
    "events.out.tfevents.*",
    "advised/*.npy",
)


def train(
    data: PathLike | Corpus | None = None,
    *,
    splits: PathLike | None = None,
    config: PathLike | None = None,
    settings: AgentSettings | None = None,
    room_geometry: RoomGeometryName | None = None,
    out: PathLike | None = None,
    resume: bool = False,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Train an agent, as `alfred-ext train` does.

    `options` are the command's other flags, such as `pm`, `vision` and `epochs`. They override `settings`
    or, if that is None, `config` or the settings of the resumed run.
    Return the content of `metrics.json`, with the run directory under the key `run`.
    """
    config, out = to_optional_path(config), to_optional_path(out)
    root = data.root if isinstance(data, Corpus) else to_optional_path(data)
    values = to_builtins(settings) if settings else load_training_defaults(root, config, out, resume, options)
    settings = resolve_agent_settings(values, options, config)
    out = out or to_optional_path(values.get("out"))
    if is_main_process():  # Fail early. The other ranks skip this, as they may already see rank 0's new run.
        check_run_directory(
            "train", out, {}, _select_mode(resume, overwrite), checkpoint_name=LAST_CHECKPOINT_FILE
        )
        if resume and out and not (out / LAST_CHECKPOINT_FILE).exists():
            log_message(f"There is nothing to resume in {out}, so a new run starts.")
    if not isinstance(data, Corpus):
        if (root := root or values.get("data")) is None:
            raise UserError("`data` is None, expected the directory that contains train/")
        data = read_corpus(root, splits or values.get("splits"))
    room_geometry = room_geometry or values.get("room_geometry")
    return train_on_corpus(
        data, settings, out, resume=resume, overwrite=overwrite, config=config, room_geometry=room_geometry
    )


def train_on_corpus(
    corpus: Corpus,
    settings: AgentSettings,
    output_directory: Path | None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    config: Path | None = None,
    segments: SegmentSource | None = None,
    room_geometry: RoomGeometryName | None = None,
) -> dict[str, Any]:
    """Train, modifying `output_directory` only after all checks. `segments` replaces stored sub-tasks."""
    mode, device = _select_mode(resume, overwrite), choose_device(settings.device)
    record = build_run_record(settings, corpus.root, corpus.split_file, config)
    with open_process_group(device) as group, ExitStack() as locks:
        if group.is_main and (notice := create_agent(settings.model).training_notice):
            log_message(notice)
        inherited_state = load_inherited_state(settings, output_directory, resume)
        data = prepare_training_data(corpus, settings, device, inherited_state, segments, room_geometry)
        record |= {"room_geometry": data.provenance.room_geometry, "segments": data.settings.segments}
        record["model"]["vision"] = data.settings.model.vision
        # Initialize a new model first, because opening the directory with `overwrite` deletes its results.
        checkpoint = None if resume else initialize_checkpoint(data, None, inherited_state.checkpoint, device)
        if group.is_main:
            output_directory = locks.enter_context(
                open_run_directory(
                    "train",
                    output_directory,
                    record,
                    mode,
                    result_patterns=_OUTPUT_PATTERNS,
                    checkpoint_name=LAST_CHECKPOINT_FILE,
                )
            )
        # Broadcast after locking, so that no rank reads a run that another job is writing.
        run_directory: Path = group.broadcast(output_directory)
        checkpoint = checkpoint or initialize_checkpoint(
            data, run_directory, inherited_state.checkpoint, device
        )
        if not group.is_equal_across_ranks(checkpoint.header.progress.step):
            raise UserError(f"{run_directory} differs between machines; --resume needs a shared directory")
        if group.is_main and resume:  # An interrupted run must keep the options that were just accepted.
            write_settings("train", run_directory, record)
        return _run_training(data, checkpoint, run_directory, group, record) | {"run": run_directory}


def _select_mode(resume: bool, overwrite: bool) -> Mode:
    if resume and overwrite:
        raise UserError("--resume continues a run and --overwrite replaces it; pass only one of them")
    return "overwrite" if overwrite else "extend" if resume else "create"


def _run_training(
    data: TrainingData,
    checkpoint: Checkpoint,
    run_directory: Path,
    group: ProcessGroup,
    record: dict[str, Any],
) -> dict[str, Any]:
    provenance = data.provenance
    agent = create_agent(checkpoint.header.model, data.features, provenance.room_geometry)
    caveats = data.caveats + provenance.list_caveats(checkpoint.header, provenance.world)
    dagger = agent.create_dagger(checkpoint, data.episodes, data.examples, run_directory, group)
    get_extra_examples, growth_per_epoch = dagger or (None, 0.0)
    selection_split = SELECTION_SPLIT if agent.acts_by_imitation else None
    vocabulary, is_spliced = checkpoint.header.vocabulary, checkpoint.header.training.spliced_share > 0
    trainer = Trainer(
        checkpoint,
        data.examples,
        data.validation,
        selection_split,
        run_directory,
        group,
        get_extra_examples,
        agent.create_mirror(vocabulary),
        agent.create_splicer(vocabulary, data.examples) if is_spliced else None,
    )
    reports = _run_until_interrupted(trainer, group, run_directory)
    if group.is_main:
        parameter_count = sum(parameter.numel() for parameter in trainer.agent.parameters())
        last_step = trainer.estimate_last_step(lambda epoch: round((epoch + 1) * growth_per_epoch))
        log_message(
            f"Training {parameter_count:,} parameters on {len(data.examples):,} episodes, "
            f"steps {trainer.progress.step:,} to {last_step:,}, on {trainer.agent.device}. "
            f"To monitor it: tensorboard --logdir {run_directory}"
        )
        log_training(
            reports,
            trainer,
            last_step,
            ValidationLogger(data, checkpoint, run_directory),
            record,
            caveats,
            run_directory,
        )
    else:
        deque(reports, maxlen=0)
    return collect_metrics(trainer, caveats)


def _run_until_interrupted(
    trainer: Trainer, group: ProcessGroup, run_directory: Path
) -> Iterator[StepReport]:
    """On SIGINT or SIGTERM, finish the step, save and raise KeyboardInterrupt. On a repeat, only raise."""
    received_signals: set[int] = set()

    def handle_signal(signal_number: int, _: object) -> None:
        if signal_number in received_signals:
            raise KeyboardInterrupt
        received_signals.add(signal_number)

    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                handlers.callback(signal.signal, signal_number, signal.signal(signal_number, handle_signal))
        for report in trainer.run():
            yield report
            if group.all_reduce(torch.tensor(float(len(received_signals)), device=trainer.agent.device)):
                trainer.save()
                if group.is_main:
                    log_message(
                        f"Saved step {report.step:,}. "
                        f"To continue: alfred-ext train --resume --out {run_directory}"
                    )
                raise KeyboardInterrupt

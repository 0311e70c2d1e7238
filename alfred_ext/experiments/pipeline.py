"""`alfred-ext pipeline`: segmentation, feature extraction, training and rollouts in sequence."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from a2lctc.settings import METHODS, Settings
from alfred_ext.agents.registry import get_agent_spec
from alfred_ext.agents.trained_runs import hash_weights
from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, to_builtins, to_optional_path, write_bytes
from alfred_ext.core.run_directory import (
    METRICS_FILE,
    SETTINGS_FILE,
    open_run_directory,
    write_metrics,
    write_settings,
)
from alfred_ext.data.annotations import read_subtasks
from alfred_ext.data.corpus import Corpus, read_corpus
from alfred_ext.data.layout import VALIDATION_SPLITS
from alfred_ext.data.revisions import select_set_name
from alfred_ext.data.sample_marker import is_replica_sample
from alfred_ext.experiments.studies import archive_rollouts, refresh_rollouts
from alfred_ext.perception.feat_conv import get_feat_conv_path
from alfred_ext.perception.feature_extraction import build_store
from alfred_ext.perception.feature_sources import list_used_trajectories
from alfred_ext.perception.feature_store import has_visual_data
from alfred_ext.perception.frames import has_frames
from alfred_ext.report.writing import report_alignments
from alfred_ext.rollout import RolloutSettings
from alfred_ext.segmenting.annotation import segment
from alfred_ext.segmenting.metrics import score_split
from alfred_ext.training.settings import (
    AgentSettings,
    build_run_record,
    load_config_values,
    load_training_defaults,
    resolve_agent_settings,
)
from alfred_ext.training.train import train
from alfred_ext.worlds import resolve_world
from alfred_ext.worlds.settings import WorldSettings, check_world_exists
from seq2seq.checkpoint import BEST_CHECKPOINT_FILE, LAST_CHECKPOINT_FILE
from seq2seq.devices import choose_device

SCORE_NAMES = (
    "em",
    "phrase_accuracy",
    "subgoal_sequence_accuracy",
    "success_rate",
    "goal_condition_success_rate",
)
REPORT_FILE = "report.html"
_ANIMATIONS_PER_SPLIT = 2


def load_pipeline_defaults(
    data: Path | None,
    config: Path | None,
    device: str,
    resumed_directory: Path | None,
    options: dict[str, Any],
) -> dict[str, Any]:
    """Return the settings of the agent in `resumed_directory`, if there is one, or the default config.

    On a CPU, ALFRED's default is the small agent, because the official one would take days to train.
    """
    if resumed_directory and (resumed_directory / "train" / LAST_CHECKPOINT_FILE).exists():
        return load_training_defaults(data, config, resumed_directory / "train", True, options) | {
            "out": resumed_directory
        }
    return load_config_values(
        data, config, options, "small" if choose_device(device).type == "cpu" else "alfred"
    )


def run_pipeline(
    data: PathLike,
    *,
    splits: PathLike | None = None,
    config: PathLike | None = None,
    settings: AgentSettings | None = None,
    limit: int | None = None,
    simulator: WorldSettings | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Run `alfred-ext pipeline`, resuming the run in `out`.

    The arguments are those of `alfred_ext.train` and the command's flags.
    Return the content of `metrics.json`, with the run directory under `run`.
    """
    corpus, config, simulator = (
        read_corpus(data, splits),
        to_optional_path(config),
        simulator or WorldSettings(),
    )
    check_world_exists(simulator)
    out, device = to_optional_path(out), options.get("device", "auto")
    values = (
        to_builtins(settings)
        if settings
        else load_pipeline_defaults(corpus.root, config, device, None if overwrite else out, options)
    )
    settings = resolve_agent_settings(values, options, config)
    set_name = select_set_name(corpus.list_trajectories(), settings.segments)
    settings = replace(settings, segments=set_name)
    if settings.model.reads_features and not (
        settings.features or corpus.is_sample or has_visual_data(corpus.root)
    ):
        log_message(
            f"{corpus.root} has no frames or features, "
            "so the agent is trained without images and not rolled out."
        )
        log_message(
            "`alfred-ext features --replay` renders the frames in AI2-THOR or, with --room-geometry mesh, "
            "in the replica; --config replica needs none."
        )
        settings = replace(settings, model=replace(settings.model, vision="none"))
    if simulator.room_geometry:
        resolve_world(simulator, corpus.root)  # Reports conflicts and missing scenes before training.
    # Any other agent trains on stored frames, so only its rollouts use the geometry.
    training_geometry = (
        simulator.room_geometry if get_agent_spec(settings.model.vision).trains_in_replica else None
    )
    record = build_run_record(settings, corpus.root, corpus.split_file, config)
    record |= {"limit": limit, "simulator": simulator}
    with open_run_directory("pipeline", out, record, "extend") as directory, _invalidate_metrics(directory):
        log_message("\n== Segmenting")
        corpus, segment_metrics = _segment_corpus(corpus, settings, directory / "segment", overwrite)
        report_alignments(corpus.root, directory / REPORT_FILE, splits=corpus.split_file, segments=[set_name])
        if settings.model.reads_features and not (
            settings.features or settings.resnet or settings.frame_size
        ):
            _extract_features(corpus, settings.device)
        log_message("\n== Training")
        should_resume = (directory / "train").exists() and not overwrite
        train_metrics = train(
            corpus,
            config=config,
            settings=settings,
            room_geometry=training_geometry,
            out=directory / "train",
            resume=should_resume,
            overwrite=overwrite,
        )
        # Write the settings now, so that they describe the trained agent even if the rollouts fail.
        write_settings("pipeline", directory, record)
        stages = [
            segment_metrics,
            train_metrics,
            *_roll_out_agent(corpus, settings, limit, simulator, directory),
        ]
        metrics: dict[str, Any] = {
            split: {
                key: stage[split][key]
                for stage in stages
                for key in SCORE_NAMES
                if key in stage.get(split, {})
            }
            for split in VALIDATION_SPLITS
        }
        metrics["room_geometry"] = stages[-1]["room_geometry"]
        metrics["caveats"] = list(dict.fromkeys(caveat for stage in stages for caveat in stage["caveats"]))
        write_metrics(directory, metrics)
    return metrics | {"run": directory}


@contextmanager
def _invalidate_metrics(directory: Path) -> Iterator[None]:
    """Delete `metrics.json`, and restore it after a `UserError` if the weights are unchanged."""
    path = directory / METRICS_FILE
    previous_state = (path.read_bytes(), _hash_weights(directory)) if path.exists() else None
    path.unlink(missing_ok=True)
    try:
        yield
    except UserError:
        if previous_state and previous_state[1] == _hash_weights(directory):
            write_bytes(path, previous_state[0])
        raise


def _hash_weights(directory: Path) -> str | None:
    return (
        hash_weights(directory / "train") if (directory / "train" / BEST_CHECKPOINT_FILE).exists() else None
    )


def _segment_corpus(
    corpus: Corpus, settings: AgentSettings, output_directory: Path, overwrite: bool
) -> tuple[Corpus, dict[str, Any]]:
    """Segment the corpus, or only score a valid stored set, on which other runs may have been trained."""
    name = select_set_name(corpus.list_trajectories(), settings.segments)
    try:
        subtasks_by_split = {
            split: read_subtasks(episodes, name, corpus.root) for split, episodes in corpus.episodes.items()
        }
    except UserError:
        if name not in METHODS:
            raise
        aligner_settings = Settings(method=name, seed=settings.training.seed)
        metrics = segment(corpus, settings=aligner_settings, out=output_directory, overwrite=overwrite)
        log_message(f"Stored as {name!r} in {corpus.root}.")
        return read_corpus(corpus.root, corpus.split_file), metrics
    log_message(f"Keeping the stored set {name!r}.")
    metrics = {
        split: score_split(corpus.episodes[split], alignments, corpus, provenance.within_subgoals)
        for split, (alignments, provenance) in subtasks_by_split.items()
        if split in VALIDATION_SPLITS
    }
    has_edits = any(provenance.edited for _, provenance in subtasks_by_split.values())
    metrics["caveats"] = corpus.caveats + ["some spans were edited"] * has_edits
    if not (
        output_directory / SETTINGS_FILE
    ).exists():  # A run of `segment` has written more complete metrics.
        write_metrics(output_directory, metrics)
    return corpus, metrics


def _extract_features(corpus: Corpus, device: str) -> None:
    if corpus.is_sample or any(
        has_frames(trajectory) or get_feat_conv_path(trajectory).is_file()
        for trajectory in list_used_trajectories(corpus)
    ):
        log_message("\n== Extracting features")
        log_message(str(build_store(corpus, device=device)))


def _roll_out_agent(
    corpus: Corpus,
    agent_settings: AgentSettings,
    max_episodes: int | None,
    simulator: WorldSettings,
    directory: Path,
) -> list[dict[str, Any]]:
    """Return a list with the rollout metrics, which is empty if the agent has no vision or no simulator."""
    run_directory, output_directory = directory / "train", directory / "rollout"
    settings = RolloutSettings(
        run=run_directory,
        limit=max_episodes,
        # A sample's validation splits finish before a second worker has imported torch.
        workers=1
        if corpus.is_sample and get_agent_spec(agent_settings.model.vision).trains_in_replica
        else None,
        animate=_ANIMATIONS_PER_SPLIT,
        device=agent_settings.device,
        resnet=agent_settings.resnet,
        simulator=simulator,
    )
    if not (agent_settings.model.has_vision and corpus.episodes.keys() & set(VALIDATION_SPLITS)):
        archive_rollouts(output_directory)
        return []
    log_message("\n== Rolling out")
    try:
        return [refresh_rollouts(settings, output_directory)]
    except UserError as error:
        if is_replica_sample(corpus.root) or simulator != WorldSettings():
            raise
        log_message(f"Not rolled out: {error}")
        if corpus.is_sample:  # A format 1 sample cannot be simulated, so its rollouts stay stale.
            archive_rollouts(output_directory)
        else:
            log_message(f"Once `alfred-ext doctor` passes: alfred-ext rollout --run {run_directory}")
        return []

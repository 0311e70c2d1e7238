"""Building a training run's examples and provenance, before anything is written to its directory."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from msgspec import structs

import a2lctc
from alfred_ext.agents.examples import (
    ExampleBuilder,
    build_vocabulary,
    drop_failed_replays,
    get_observation_shapes,
    is_confident,
    list_data_caveats,
)
from alfred_ext.agents.provenance import (
    TRAINING_EPISODES,
    VALIDATION_EPISODES,
    AlignmentUse,
    ParentRun,
    Provenance,
    fingerprint_examples,
    hash_scored_episodes,
)
from alfred_ext.agents.registry import create_agent, get_agent_spec
from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.data.annotations import DEFAULT_NAME, StoredAlignments, read_subtasks
from alfred_ext.data.corpus import Corpus
from alfred_ext.data.layout import TRAIN, VALIDATION_SPLITS
from alfred_ext.data.revisions import select_set_name
from alfred_ext.data.trajectory import Episode, hash_episodes
from alfred_ext.perception.extractor import compute_channel_means
from alfred_ext.perception.feature_extraction import require_features
from alfred_ext.perception.feature_sources import FeatureSource
from alfred_ext.perception.feature_store import get_store_key
from alfred_ext.segmenting.model_selection import BUNDLED_MODEL, build_model_source, load_aligner
from alfred_ext.segmenting.segmenter import Segmenter
from alfred_ext.training.settings import AgentSettings
from alfred_ext.worlds.settings import RoomGeometryName, get_room_geometry
from seq2seq.checkpoint import Checkpoint
from seq2seq.devices import has_fast_bfloat16
from seq2seq.records import NO_LABEL, Example
from seq2seq.settings import needs_phrase_labels
from seq2seq.vocabulary import Vocabulary

_DIAGNOSTIC_EPISODE_COUNT = 256
T = TypeVar("T")

SegmentSource = Callable[[str], StoredAlignments]
"""Returns the sub-tasks of each episode of a split."""


class InheritedState(NamedTuple):
    """The state that a run takes from `--init` or `--resume`."""

    vocabulary: Vocabulary | None = None
    parent_runs: tuple[ParentRun, ...] = ()
    world: str | None = None
    """The world that the weights were last trained in."""
    checkpoint: Checkpoint | None = None
    """The checkpoint of `--init`, unless the run is resumed."""


class TrainingData(NamedTuple):
    corpus: Corpus
    settings: AgentSettings
    """With `precision`, `segments` and `vision` resolved."""
    features: FeatureSource | None
    vocabulary: Vocabulary
    episodes: list[Episode]
    examples: list[Example]
    validation: dict[str, list[Example]]
    diagnostic_examples: dict[str, list[tuple[Episode, Example]]]
    """A subset of each validation split with training labels, for TensorBoard only."""
    provenance: Provenance
    caveats: list[str]
    """The caveats of the data. Those of the agent come from `provenance`."""


def prepare_training_data(
    corpus: Corpus,
    settings: AgentSettings,
    device: torch.device,
    inherited_state: InheritedState,
    segments: SegmentSource | None = None,
    room_geometry: RoomGeometryName | None = None,
) -> TrainingData:
    """Check the inputs and build the examples. `segments` replaces the stored annotation set."""
    model, training, features = settings.model, settings.training, None
    if training.precision == "bf16" and not has_fast_bfloat16(device):
        log_message(
            f"This {device.type} has no bfloat16 instructions, and emulation is far slower: using float32."
        )
        training = structs.replace(training, precision="fp32")
    all_episodes = corpus.require_episodes(TRAIN)
    # Only an agent that trains on stored sub-tasks depends on which annotation sets exist.
    uses_stored_set = model.pm == "subtask" and not segments
    set_name = select_set_name(corpus.list_trajectories() if uses_stored_set else (), settings.segments)
    segments = segments or _create_segment_source(corpus, settings, set_name)
    subtasks, alignment = {}, AlignmentUse(gold_subgoals=True) if model.pm == "subgoal" else None
    if model.pm == "subtask":
        alignments, source = segments(TRAIN)
        _log_excluded_subtasks(alignments, training.min_confidence, set_name)
        subtasks = dict(zip(map(id, all_episodes), alignments, strict=True))
        alignment = AlignmentUse(source.saw_gold_subgoals, set_name, source)
    if model.reads_features:
        parent = inherited_state.checkpoint and Provenance.from_header(inherited_state.checkpoint.header)
        inherited_size = parent.extractor.reduced_size if parent and parent.extractor else None
        features = require_features(
            corpus,
            settings.features,
            settings.resnet,
            str(device),
            frame_size=settings.frame_size or inherited_size,
            may_render=room_geometry != "box",
        )
        model = structs.replace(model, vision="resnet" if features.extractor.is_resnet else "features")
    settings = structs.replace(settings, model=model, training=training, segments=set_name)
    if inherited_state.checkpoint:
        _check_initial_weights(inherited_state.checkpoint, settings, corpus, features)

    world = create_agent(model, features, room_geometry).resolve_training_world(corpus, inherited_state.world)
    room_geometry, caveats = get_room_geometry(world), list_data_caveats(corpus, world)
    episodes = drop_failed_replays(corpus, TRAIN, features, caveats)
    held_out_splits = {
        split: drop_failed_replays(corpus, split, features, caveats)
        for split in VALIDATION_SPLITS
        if split in corpus.episodes
    }
    vocabulary = build_vocabulary(episodes, model.predicts_classes, inherited_state.vocabulary)
    builder, guided = (
        ExampleBuilder(vocabulary, model, features, room_geometry),
        needs_phrase_labels(model, training),
    )
    examples = [
        builder.build_training_example(episode, subtasks.get(id(episode)), guided, training.min_confidence)
        for episode in builder.preload_episodes(episodes)
    ]
    validation, diagnostic_examples = {}, {}
    for split, split_episodes in held_out_splits.items():
        validation[split] = list(map(builder.build_scoring_example, builder.preload_episodes(split_episodes)))
        with suppress(UserError):  # The validation splits need not be annotated.
            subtasks |= (
                zip(map(id, corpus.episodes[split]), segments(split)[0], strict=True) if subtasks else ()
            )
        labelled_episodes = [
            episode for episode in split_episodes if episode.subgoals or model.pm != "subgoal"
        ]
        diagnostic_examples[split] = [
            (episode, _build_diagnostic_example(builder, episode, subtasks.get(id(episode))))
            for episode in sample_evenly(labelled_episodes, _DIAGNOSTIC_EPISODE_COUNT)
        ]

    splits = {split: corpus.episodes.get(split, []) for split in (TRAIN, *VALIDATION_SPLITS)}
    hashes = {
        TRAINING_EPISODES: hash_episodes(episodes),
        VALIDATION_EPISODES: hash_scored_episodes(held_out_splits),
    }
    provenance = Provenance(
        fingerprint=hashes | fingerprint_examples(splits, model, features, room_geometry),
        world=world,
        extractor=features.extractor if features else None,
        alignment=alignment,
        version=version("alfred-ext"),
        parent_runs=list(inherited_state.parent_runs),
    )
    if features:
        for trajectory in (split[0].trajectory for split in (episodes, *held_out_splits.values())):
            means = compute_channel_means(features.get_loader(trajectory)()[0])
            provenance.first_views[get_store_key(trajectory)] = means.round(4).tolist()
    return TrainingData(
        corpus,
        settings,
        features,
        vocabulary,
        episodes,
        examples,
        validation,
        diagnostic_examples,
        provenance,
        caveats,
    )


def _create_segment_source(corpus: Corpus, settings: AgentSettings, set_name: str) -> SegmentSource:
    """Read the annotation set `set_name`. For unsegmented data in the replica, use the bundled aligner."""
    is_unsegmented = set_name == DEFAULT_NAME and not any(
        episode.trajectory.stored_subtasks for episode in corpus.require_episodes(TRAIN)
    )
    if not (is_unsegmented and get_agent_spec(settings.model.vision).trains_in_replica):
        return lambda split: read_subtasks(corpus.require_episodes(split), set_name, corpus.root)

    @cache
    def get_aligner() -> a2lctc.Aligner:
        log_message("No sub-tasks are stored, so the bundled aligner computes them. No file is changed.")
        return load_aligner(BUNDLED_MODEL, a2lctc.Settings())

    return lambda split: (
        Segmenter(corpus).align(get_aligner(), corpus.require_episodes(split)),
        build_model_source(BUNDLED_MODEL, get_aligner()),
    )


def _log_excluded_subtasks(
    alignments: list[list[a2lctc.Subtask]], min_confidence: float, set_name: str
) -> None:
    if min_confidence:
        subtasks = [subtask for alignment in alignments for subtask in alignment]
        excluded_count = sum(not is_confident(subtask, min_confidence) for subtask in subtasks)
        note = (
            " That set has no confidences." if all(subtask.confidence is None for subtask in subtasks) else ""
        )
        log_message(
            f"Leaving out {excluded_count:,} of the {len(subtasks):,} sub-tasks of {set_name!r}.{note}"
        )


def _check_initial_weights(
    initial_checkpoint: Checkpoint, settings: AgentSettings, corpus: Corpus, features: FeatureSource | None
) -> None:
    if features is not None:
        Provenance.from_header(initial_checkpoint.header).check_features(corpus, features)
    model, extractor = settings.model, features.extractor if features else None
    if get_observation_shapes(model, extractor) == initial_checkpoint.agent.shapes:
        # Agents with the same observations, such as `semantic` and `rgb`, have the same network.
        model = structs.replace(model, vision=initial_checkpoint.agent.settings.vision)
    if name := initial_checkpoint.agent.find_incompatible_setting(model):
        raise UserError(
            f"--init {settings.init} has --{name.replace('_', '-')} "
            f"{getattr(initial_checkpoint.header.model, name)}, "
            f"so its weights are incompatible with {getattr(settings.model, name)}"
        )


def _build_diagnostic_example(
    builder: ExampleBuilder, episode: Episode, subtasks: list[a2lctc.Subtask] | None
) -> Example:
    example = builder.build_training_example(episode, subtasks, guided=True)
    empty_labels = np.full(len(example.actions), NO_LABEL, np.float32)
    return replace(example, progress={"segments": empty_labels, **example.progress})


def sample_evenly(items: Sequence[T], max_count: int) -> list[T]:
    """Return at most `max_count` evenly spaced `items`."""
    sample_count = min(max_count, len(items))
    return [items[index * len(items) // sample_count] for index in range(sample_count)]

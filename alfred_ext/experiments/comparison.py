"""The paper's comparison of monitors, and the ablation of guidance, over several seeds."""

from collections import ChainMap
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import quote

from msgspec.structs import replace
from scipy.stats import ttest_ind

import a2lctc
from alfred_ext.agents.provenance import Provenance, fingerprint_examples
from alfred_ext.agents.registry import create_agent
from alfred_ext.agents.trained_runs import find_run, hash_weights, read_training_world
from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, to_builtins, to_optional_path
from alfred_ext.core.provenance import hash_json
from alfred_ext.core.run_directory import open_run_directory, write_metrics
from alfred_ext.data.annotations import StoredAlignments, list_set_names, read_subtasks
from alfred_ext.data.corpus import Corpus, read_corpus
from alfred_ext.data.layout import TRAIN, VALIDATION_SPLITS
from alfred_ext.experiments.conditions import PAPER_CONDITIONS, Condition, parse_condition
from alfred_ext.experiments.studies import (
    ResultCache,
    refresh_rollouts,
    select_demonstrations,
    summarize_runs,
)
from alfred_ext.perception.feature_extraction import require_features
from alfred_ext.rollout import RolloutSettings
from alfred_ext.segmenting.segmenter import Segmenter, TrainedAligner
from alfred_ext.training.settings import (
    AgentSettings,
    build_run_record,
    load_config_values,
    resolve_agent_settings,
)
from alfred_ext.training.train import train_on_corpus
from alfred_ext.worlds import resolve_world
from alfred_ext.worlds.settings import RoomGeometryName, WorldSettings, get_room_geometry
from seq2seq.checkpoint import BEST_CHECKPOINT_FILE, load_checkpoint
from seq2seq.evaluation import METRIC

SCORE_NAMES = (METRIC, "success_rate", "goal_condition_success_rate")


def compare(
    data: PathLike,
    *,
    splits: PathLike | None = None,
    config: PathLike | None = None,
    settings: AgentSettings | None = None,
    conditions: Sequence[str] = tuple(PAPER_CONDITIONS),
    seeds: int = 5,
    demonstration_share: float = 1.0,
    simulator: WorldSettings | None = None,
    limit: int | None = None,
    workers: int | None = None,
    out: PathLike = "runs/compare",
    **options: Any,
) -> dict[str, Any]:
    """Run `alfred-ext compare`: train each condition with each seed, and test it against the first one.

    The arguments are those of `alfred_ext.train` and the command's flags. New alignments stay in memory, so
    no trajectory is modified. Return the content of `metrics.json`, with the run directory under `run`.
    """
    names, config = list(dict.fromkeys(conditions)), to_optional_path(config)
    base_settings = resolve_agent_settings(
        to_builtins(settings) if settings else load_config_values(Path(data), config, options),
        options,
        config,
    )
    corpus, rollout_settings = select_demonstrations(read_corpus(data, splits), demonstration_share), None
    corpus.require_episodes("valid_seen")
    episodes = corpus.require_episodes(TRAIN)
    conditions_by_name = {
        name: parse_condition(name, list_set_names(episodes[0].trajectory)) for name in names
    }
    # Read the stored sets first, so that an invalid one is reported before any agent is trained.
    set_names = [
        condition.stored_set_name for condition in conditions_by_name.values() if condition.stored_set_name
    ]
    set_hashes = {name: hash_json(read_subtasks(episodes, name, corpus.root)) for name in set_names}
    scored_splits = [split for split in VALIDATION_SPLITS if split in corpus.episodes]
    geometry = simulator.room_geometry if simulator else None
    if simulator and (simulator.world or simulator.player):
        if not base_settings.model.has_vision:
            raise UserError("an agent with --vision none cannot act; omit --world")
        rollout_settings = RolloutSettings(
            data=corpus.root,
            splits=corpus.split_file,
            split=tuple(scored_splits),
            limit=limit,
            workers=workers,
            device=base_settings.device,
            resnet=base_settings.resnet,
            # Without a requested geometry, each rollout uses its agent's.
            simulator=replace(resolve_world(simulator, corpus.root), room_geometry=geometry),
        )
        if (
            base_settings.model.reads_features
        ):  # Training reads stored frames, so only rollouts use the geometry.
            geometry = None
    record = build_run_record(base_settings, corpus.root, corpus.split_file, config)
    record |= {
        "conditions": names,
        "seeds": seeds,
        "demonstration_share": demonstration_share,
        "limit": limit,
        "simulator": simulator,
    }
    with open_run_directory("compare", Path(out), record, "extend") as directory:
        runner = _ConditionRunner(directory, corpus, base_settings, rollout_settings, set_hashes, geometry)
        runs: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
        caveats = []
        for seed, name in product(
            range(base_settings.training.seed, base_settings.training.seed + seeds), names
        ):
            stages = runner.run_condition(name, conditions_by_name[name], seed)
            runs[name].append(
                {split: ChainMap(*(stage[split] for stage in reversed(stages))) for split in scored_splits}
            )
            caveats += [caveat for stage in stages for caveat in stage["caveats"]]
        if any(condition.segments == "a2lctc" for condition in conditions_by_name.values()):
            caveats.append("a2lctc without GloVe")
        metrics = {
            "rows": _build_table(runs, scored_splits),
            "room_geometry": stages[-1].get("room_geometry"),
            "caveats": list(dict.fromkeys(caveats)),
        }
        write_metrics(directory, metrics)
    return metrics | {"run": directory}


class _ConditionRunner:
    def __init__(
        self,
        directory: Path,
        corpus: Corpus,
        base_settings: AgentSettings,
        rollout_settings: RolloutSettings | None,
        set_hashes: dict[str, str],
        room_geometry: RoomGeometryName | None,
    ) -> None:
        """`set_hashes` maps the name of each stored annotation set that a condition uses to its hash."""
        self._directory, self._corpus, self._base_settings, self._rollout_settings = (
            directory,
            corpus,
            base_settings,
            rollout_settings,
        )
        self._cache, self._set_hashes = ResultCache(directory, corpus), set_hashes
        self._segmenter, features = Segmenter(corpus), None
        self._get_aligner = lru_cache(len(a2lctc.settings.METHODS))(self._fit_aligner)
        self._get_segments = lru_cache(len(a2lctc.settings.METHODS) * len(corpus.episodes))(self._align_split)
        if base_settings.model.reads_features:
            features = require_features(
                corpus,
                base_settings.features,
                base_settings.resnet,
                base_settings.device,
                frame_size=base_settings.frame_size,
                may_render=room_geometry != "box",
            )
            if rollout_settings and not features.extractor.is_resnet:
                raise UserError(
                    f"an agent trained on {features.extractor} acts only from Python; omit --world"
                )
        # A resumed study keeps its agents' geometry, even if scenes were imported since.
        run_directories = [
            *sorted(directory.glob("agents/*")),
            *([find_run(base_settings.init)] if base_settings.init else []),
        ]
        training_world = next(filter(None, map(read_training_world, run_directories)), None)
        world = create_agent(base_settings.model, features, room_geometry).resolve_training_world(
            corpus, training_world
        )
        self._features, self._room_geometry = features, get_room_geometry(world)
        self._inputs = fingerprint_examples(
            corpus.episodes, base_settings.model, features, self._room_geometry
        ) | {
            "--room-geometry": self._room_geometry,
            "feature extractor": features.extractor.presumed.identity if features else None,
            "initial weights": hash_weights(find_run(base_settings.init)) if base_settings.init else None,
        }

    def run_condition(self, name: str, condition: Condition, seed: int) -> list[dict[str, Any]]:
        """Return the offline metrics and, if a simulator was requested, the rollout metrics."""
        settings, method = condition.apply_to(self._base_settings, seed), condition.segments
        directory = self._directory / "agents" / f"{quote(name, safe='')}-{seed}"
        # Each seed fits its own aligner, so that the condition's variance includes the aligner's.
        aligner_seed = seed if method and a2lctc.Settings(method=method).learns else 0

        def train_agent() -> dict[str, Any]:
            log_message(f"\n{name}, seed {seed}")
            segments = partial(self._get_segments, method, aligner_seed) if method else None
            metrics = train_on_corpus(
                self._corpus,
                settings,
                directory,
                resume=True,
                segments=segments,
                room_geometry=self._room_geometry,
            )
            del metrics["run"]
            return metrics

        if self._features and (directory / BEST_CHECKPOINT_FILE).exists():
            Provenance.from_header(load_checkpoint(directory / BEST_CHECKPOINT_FILE).header).check_features(
                self._corpus, self._features
            )
        inputs = self._inputs | {
            "options": [settings.model, settings.training],
            "sub-task annotations": self._set_hashes.get(condition.stored_set_name or ""),
            "aligner version": a2lctc.settings.TRAINING if method == "a2lctc-plus" else None,
        }
        stages = [self._cache.load_or_compute(directory.name, inputs, train_agent)]
        if self._rollout_settings:
            stages.append(
                refresh_rollouts(replace(self._rollout_settings, run=directory), directory / "rollout")
            )
        return stages

    def _fit_aligner(self, method: a2lctc.settings.Method, seed: int) -> TrainedAligner:
        return self._segmenter.fit(a2lctc.Settings(method=method, seed=seed))

    def _align_split(self, method: a2lctc.settings.Method, seed: int, split: str) -> StoredAlignments:
        trained_aligner = self._get_aligner(method, seed)
        return self._segmenter.align(
            trained_aligner.aligner, self._corpus.require_episodes(split)
        ), trained_aligner.source


def _build_table(runs_by_condition: dict[str, list[dict[str, Any]]], splits: list[str]) -> dict[str, Any]:
    table = {name: summarize_runs(runs, splits, SCORE_NAMES) for name, runs in runs_by_condition.items()}
    baseline, *other_rows = table.values()
    for row, split, score in product(other_rows, splits, SCORE_NAMES):
        if cell := row[split][score]:
            cell["p"] = compute_welch_p_value(cell["runs"], baseline[split][score]["runs"])
    return table


def compute_welch_p_value(first_sample: Sequence[float], second_sample: Sequence[float]) -> float | None:
    """Return the two-sided p-value, or None if a sample has one value or both have zero variance."""
    if (
        min(len(first_sample), len(second_sample)) < 2
        or len(set(first_sample)) == len(set(second_sample)) == 1
    ):
        return None
    return float(ttest_ind(first_sample, second_sample, equal_var=False).pvalue)

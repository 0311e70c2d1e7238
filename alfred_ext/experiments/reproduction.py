"""The paper's segmentation table, extended with rows for a2lctc-plus."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from a2lctc import Settings
from alfred_ext.core.console import show_progress
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike
from alfred_ext.core.run_directory import open_run_directory, write_metrics
from alfred_ext.data.corpus import Corpus, read_corpus
from alfred_ext.data.layout import VALIDATION_SPLITS
from alfred_ext.experiments.studies import ResultCache, summarize_runs
from alfred_ext.segmenting.metrics import score_split
from alfred_ext.segmenting.segmenter import Segmenter

SCORE_NAMES = ("em", "f1", "cue_accuracy")
_SUBSET_EPISODE_COUNT = 200
_FIXED_PENALTY_NATS = 8.0


class Row(NamedTuple):
    settings: Settings
    fit_episodes: int | None = None
    use_categories: bool = True
    use_steps: bool = True


def _define_rows(glove: str | None) -> dict[str, Row]:
    plus_settings = Settings()
    paper_settings = replace(
        plus_settings, method="a2lctc", published=replace(plus_settings.published, glove=glove)
    )

    def make_ablation(**changes: Any) -> Row:
        return Row(replace(paper_settings, published=replace(paper_settings.published, **changes)))

    return {
        "a2lctc-plus": Row(plus_settings),
        "a2lctc-plus-no-steps": Row(plus_settings, use_steps=False),
        "a2lctc-plus-found-kinds": Row(plus_settings, use_categories=False),
        "a2lctc-plus-fixed-prior": Row(replace(plus_settings, kind_penalty=_FIXED_PENALTY_NATS)),
        "a2lctc-plus-no-prior": Row(replace(plus_settings, kind_penalty=0.0)),
        "a2lctc-plus-200": Row(plus_settings, _SUBSET_EPISODE_COUNT),
        **{method: Row(replace(plus_settings, method=method)) for method in ("uniform", "bpe", "kind")},
        "a2lctc": Row(paper_settings),
        "a2lctc-with-prior": Row(replace(paper_settings, kind_penalty=_FIXED_PENALTY_NATS)),
        "a2lctc-sum": make_ablation(encoder="sum"),
        "a2lctc-lstm": make_ablation(encoder="lstm"),
        "a2lctc-no-curriculum": make_ablation(curriculum=False),
        "a2lctc-random-words": make_ablation(pretrained_words=False),
        "a2lctc-random-actions": make_ablation(action_skip_gram=False),
        "a2lctc-ordinary-start": make_ablation(memoryless_start=False),
    }


def reproduce(
    data: PathLike,
    *,
    splits: PathLike | None = None,
    seeds: int = 10,
    rows: Sequence[str] = (),
    glove: str | None = None,
    out: PathLike = "runs/reproduce",
) -> dict[str, Any]:
    """Run `alfred-ext reproduce`. Return the mean, deviation, best and all runs by row, split and score."""
    all_rows = _define_rows(glove)
    if unknown_rows := [name for name in rows if name not in all_rows]:
        raise UserError(f"--rows: no row {unknown_rows[0]!r}; expected one of {', '.join(all_rows)}")
    corpus, selected_rows = read_corpus(data, splits), {name: all_rows[name] for name in rows or all_rows}
    for split in VALIDATION_SPLITS:
        corpus.require_episodes(split)
    paths = {"data": corpus.root.resolve(), "splits": splits and Path(splits).resolve()}
    record = paths | {"seeds": seeds, "rows": rows, "glove": glove}
    with open_run_directory("reproduce", Path(out), record, "extend") as directory:
        table = _build_table(ResultCache(directory, corpus), corpus, selected_rows, seeds)
        lacks_glove = not glove and any(row.settings.method == "a2lctc" for row in selected_rows.values())
        metrics = {"rows": table, "caveats": corpus.caveats + ["no GloVe vectors (--glove)"] * lacks_glove}
        write_metrics(directory, metrics)
    return metrics | {"run": directory}


def _build_table(cache: ResultCache, corpus: Corpus, rows: dict[str, Row], seed_count: int) -> dict[str, Any]:
    segmenter, splits = (
        Segmenter(corpus),
        {split: corpus.require_episodes(split) for split in VALIDATION_SPLITS},
    )

    def score_row(row: Row) -> dict[str, Any]:
        aligner = segmenter.fit(
            row.settings, row.fit_episodes, use_categories=row.use_categories, use_steps=row.use_steps
        ).aligner
        # BPE has no fitted model: it counts pairs in the episodes that it aligns.
        episodes = (
            segmenter.episodes_on_disk if row.settings.method == "bpe" else list(chain(*splits.values()))
        )
        ids = [episode.id for episode in episodes]
        alignments = dict(zip(ids, segmenter.align(aligner, episodes), strict=True))
        return {
            split: score_split(gold_episodes, [alignments[episode.id] for episode in gold_episodes], corpus)
            for split, gold_episodes in splits.items()
        }

    jobs = [
        (name, seed) for name, row in rows.items() for seed in range(seed_count if row.settings.learns else 1)
    ]
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in rows}
    with show_progress("Reproducing", len(jobs)) as advance:
        for name, seed in jobs:
            row = rows[name]._replace(settings=replace(rows[name].settings, seed=seed))
            inputs = {"options": row.settings.get_effective_values()}
            runs[name].append(cache.load_or_compute(f"{name}-{seed}", inputs, partial(score_row, row)))
            advance(1)
    return {name: summarize_runs(runs[name], VALIDATION_SPLITS, SCORE_NAMES) for name in rows}

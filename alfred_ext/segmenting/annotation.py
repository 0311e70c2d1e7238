"""`alfred-ext segment`: align every annotation of a corpus and store the result in its trajectory."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
from boltons.iterutils import chunked

import a2lctc
from a2lctc.aligner import Aligner
from a2lctc.settings import METHODS, Method
from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, lock_path, to_builtins, to_optional_path
from alfred_ext.core.parallel import iterate_in_subprocess
from alfred_ext.core.provenance import hash_json
from alfred_ext.core.run_directory import open_run_directory, write_metrics
from alfred_ext.data.annotation_writer import (
    EncodedSet,
    WriteResult,
    check_replaceable,
    check_writable,
    create_copies,
    encode_set,
    plan_copies,
    write_subtasks,
)
from alfred_ext.data.annotations import SetProvenance, decode_subtasks, get_default_set_name
from alfred_ext.data.corpus import Corpus, read_corpus
from alfred_ext.data.layout import TEST_SPLITS
from alfred_ext.data.trajectory import Trajectory, hash_episodes
from alfred_ext.segmenting.event_log import write_events
from alfred_ext.segmenting.model_selection import FINE_TUNED_MODEL, select_model
from alfred_ext.segmenting.parallel import PreloadedCorpus
from alfred_ext.segmenting.segmenter import Segmenter
from alfred_ext.segmenting.summary import RunSummary, summarize_run

_CHUNK_SIZE = 64


def segment(
    data: PathLike | Corpus | PreloadedCorpus,
    *,
    splits: PathLike | None = None,
    settings: a2lctc.Settings | None = None,
    method: Method | None = None,
    seed: int | None = None,
    model: PathLike | None = None,
    name: str | None = None,
    known_subgoals: bool = False,
    fit_episodes: int | None = None,
    dry_run: bool = False,
    copy_to: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Find every annotation's sub-tasks and store them in its trajectory, as `alfred-ext segment` does.

    The arguments are the command's options; `method` and `seed` override those of `settings`.
    Return the content of `metrics.json`, with the run directory under `run`.
    """
    overrides = {key: value for key, value in {"method": method, "seed": seed}.items() if value is not None}
    settings = msgspec.structs.replace(settings or a2lctc.Settings(), **overrides).validate()
    model, copy_to = to_optional_path(model), to_optional_path(copy_to)
    if known_subgoals and name in METHODS:
        raise UserError(
            f"--name {name} is reserved for label-free annotations; --known-subgoals needs another"
        )
    if fit_episodes is not None and (model or fit_episodes < 1):
        raise UserError(f"--fit-episodes={fit_episodes} must be at least 1, and cannot be used with --model")
    if not isinstance(data, PreloadedCorpus):
        data = PreloadedCorpus(data if isinstance(data, Corpus) else read_corpus(data, splits), {})
    corpus = data.corpus
    for split in TEST_SPLITS:
        if (corpus.root / split).is_dir():
            log_message(f"Skipping {split}: test splits have no actions to align.")
    segmenter = Segmenter(corpus, data.phrases)
    saved_aligner, source = select_model(segmenter, settings, model, fit_episodes)
    if known_subgoals:
        source_settings = source.settings | {"known_subgoals": True}
        source = msgspec.structs.replace(source, saw_gold_subgoals=True, settings=source_settings)
    name = name or get_default_set_name(source.method, known_subgoals)
    writer = None if dry_run else _AnnotationWriter(segmenter, copy_to, name, source, overwrite)

    record = {
        "data": corpus.root.resolve(),
        "splits": corpus.split_file and corpus.split_file.resolve(),
        "name": name,
        "model": model,
        "known_subgoals": known_subgoals,
        "fit_episodes": fit_episodes,
        "dry_run": dry_run,
        "copy_to": copy_to and copy_to.resolve(),
        "segmenter": settings,
    }
    inputs = hash_json([source, hash_episodes(corpus.list_episodes())])
    with open_run_directory(
        "segment", to_optional_path(out), record, inputs=inputs, mode="overwrite" if overwrite else "repeat"
    ) as run_directory:
        start = Aligner.pretrained() if source.model == FINE_TUNED_MODEL else None
        aligner = saved_aligner or segmenter.fit(settings, fit_episodes, start=start).aligner
        aligner.save(run_directory)
        summary, written = _align_and_write(
            segmenter, aligner, known_subgoals, writer, run_directory, data.can_fork
        )
        metrics: dict[str, Any] = summary.scores | {
            "name": name,
            "source": to_builtins(source),
            "counts": summary.counts,
            "worst_fits": summary.worst_fits,
            "caveats": corpus.caveats + _list_caveats(aligner.settings, known_subgoals),
        }
        if written:
            changed_count, edited_paths = written
            metrics["counts"] |= {"files_changed": changed_count, "edited_files_kept": len(edited_paths)}
            if edited_paths:
                log_message(
                    f"Keeping the edited spans of {len(edited_paths):,} trajectories, such as "
                    f"{edited_paths[0]}. The scores exclude the edits. Pass --overwrite to replace them."
                )
        write_events(run_directory, summary.scores, aligner.history, metrics["caveats"], summary.heat_maps)
        write_metrics(run_directory, metrics)
    return metrics | {"run": run_directory}


class _AnnotationWriter:
    """Stores one annotation set. The constructor validates every target file before any work is done."""

    def __init__(
        self, segmenter: Segmenter, copy_to: Path | None, name: str, source: SetProvenance, overwrite: bool
    ) -> None:
        self._corpus, self._copy_to = segmenter.corpus, copy_to
        self._name, self._source, self._overwrite = name, source, overwrite
        originals = segmenter.annotated_trajectories
        self._copies = plan_copies(self._corpus, copy_to) if copy_to else {}
        self._targets = {original.path: self._copies.get(original.path, original) for original in originals}
        # A copy's set may be replaced if the original still holds the same spans.
        self._replaceable_paths = {
            copy.path
            for original in originals
            if (copy := self._copies.get(original.path))
            and self._get_spans(copy) == self._get_spans(original)
        }
        targets = self._targets.values()
        if not overwrite:
            protected = [target for target in targets if target.path not in self._replaceable_paths]
            check_replaceable(protected, name, source)
        check_writable([target for target in targets if not copy_to or target.path.exists()])

    def _get_spans(self, trajectory: Trajectory) -> msgspec.Raw | None:
        return decode_subtasks(trajectory.stored_subtasks, trajectory.path).methods.get(self._name)

    def encode(self, original: Trajectory, explanations: Sequence[a2lctc.Explanation]) -> EncodedSet:
        return encode_set(self._targets[original.path], explanations, self._source)

    def write(self, encoded_sets: Iterable[EncodedSet], run_directory: Path) -> WriteResult:
        """Store `encoded_sets`, which has one item per annotated trajectory, in corpus order."""
        root = self._copy_to or self._corpus.root
        root.mkdir(parents=True, exist_ok=True)
        with nullcontext() if root.samefile(run_directory) else lock_path(root):  # The run is already locked.
            if self._copy_to:
                create_copies(self._corpus, self._copies, root)
            return write_subtasks(
                list(self._targets.values()),
                encoded_sets,
                self._name,
                self._source,
                overwrite=self._overwrite,
                replaceable_paths=self._replaceable_paths,
            )


def _align_and_write(
    segmenter: Segmenter,
    aligner: Aligner,
    known_subgoals: bool,
    writer: _AnnotationWriter | None,
    run_directory: Path,
    can_fork: bool,
) -> tuple[RunSummary, WriteResult | None]:
    """Align the corpus, in a subprocess if `can_fork`: in a thread it would hold the GIL against the writers.

    Only this process writes, so killing it stops all changes.
    """
    chunks = chunked(segmenter.annotated_trajectories, _CHUNK_SIZE)

    def generate_messages() -> Iterator[Any]:
        """Yield a list of encoded sets for each chunk if there is a writer, and then the summary."""
        results = segmenter.iterate_explanations(aligner, segmenter.episodes_on_disk, known_subgoals)
        explanations: dict[Path, list[a2lctc.Explanation]] = {}
        for chunk in chunks:
            for trajectory in chunk:
                explanations[trajectory.path] = list(islice(results, len(trajectory.annotations)))
            if writer:
                yield [writer.encode(trajectory, explanations[trajectory.path]) for trajectory in chunk]
        yield summarize_run(segmenter, aligner, explanations, known_subgoals)

    if writer is None:
        return next(generate_messages()), None
    if not can_fork or sys.platform != "linux":  # On macOS, BLAS fails after a fork once it has been used.
        *encoded_chunks, summary = generate_messages()
        return summary, writer.write(chain.from_iterable(encoded_chunks), run_directory)
    with iterate_in_subprocess(generate_messages()) as messages:
        first_chunk = next(messages)  # Raises on invalid input before any file is created.
        written = writer.write(
            chain(first_chunk, chain.from_iterable(islice(messages, len(chunks) - 1))), run_directory
        )
        return next(messages), written


def _list_caveats(settings: a2lctc.Settings, known_subgoals: bool) -> list[str]:
    caveats = ["aligned inside the gold subgoals, so EM and F1 are not scored"] if known_subgoals else []
    if settings.method == "a2lctc" and not settings.published.glove:
        caveats.append("no GloVe vectors (--glove)")
    return caveats

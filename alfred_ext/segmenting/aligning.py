"""`alfred-ext align`: alignment of a JSON Lines file of episodes from any source."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from boltons.iterutils import bucketize

import a2lctc
from a2lctc.aligner import Aligner
from a2lctc.storage import FILE_NAME
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, read_json, to_optional_path, write_bytes
from alfred_ext.core.output_files import check_output, check_unmodified, write_output
from alfred_ext.core.provenance import hash_json
from alfred_ext.core.run_directory import METRICS_FILE, SETTINGS_FILE, open_run_directory, write_metrics
from alfred_ext.core.tables import select_output_format
from alfred_ext.segmenting.episodes_file import EpisodeEntry, check_in_place, read_episodes
from alfred_ext.segmenting.export import encode_alignments
from alfred_ext.segmenting.metrics import find_lowest_fits, score_lines
from alfred_ext.segmenting.model_selection import load_aligner, resolve_model_directory, select_bundled_mode

_RUN_FILE_NAMES = (FILE_NAME, SETTINGS_FILE, METRICS_FILE)


def align_file(
    input: PathLike,
    output: PathLike,
    settings: a2lctc.Settings | None = None,
    *,
    model: PathLike | None = None,
    kinds: PathLike | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Align the JSON Lines file `input` and write `output`.

    `model` is the directory of a saved model, or "alfred". Without it a model is trained, and saved in `out`
    if that is given. Return the `method`, counts, `found_kinds`, the compared `candidates` (best first),
    `worst_fits`, `caveats` and, if lines have `gold`, `scores`.
    """
    input, output, settings = Path(input), Path(output), (settings or a2lctc.Settings()).validate()
    model, kinds, out = to_optional_path(model), to_optional_path(kinds), to_optional_path(out)
    if model and (kinds or out):
        raise UserError(f"--model {model} is already trained, so it cannot be combined with --kinds or --out")
    entries = read_episodes(input)
    episodes = [entry.episode for entry in entries]
    # The output repeats every input field, so aligning in place loses nothing.
    in_place = output.is_file() and output.samefile(input)
    glove = to_optional_path(settings.published.glove)
    model_files = [resolve_model_directory(model) / name for name in _RUN_FILE_NAMES] if model else []
    check_output(output, [None if in_place else input, kinds, glove, *model_files])
    if out and output.resolve() in [(out / name).resolve() for name in _RUN_FILE_NAMES]:
        raise UserError(f"--output {output} would overwrite a file of the run in --out {out}")
    output_format = "jsonl" if in_place else select_output_format(output, "jsonl")
    if not (in_place or overwrite):
        check_unmodified(output)
    raw_categories = (
        read_json(kinds, dict[str, str], "an object from action to kind", allow_pipe=True) if kinds else None
    )
    categories = _normalize_categories(kinds, raw_categories) if kinds and raw_categories else None
    bundled_mode = None if model else select_bundled_mode(episodes, settings, categories)

    with ExitStack() as stack:
        if out:
            record = {"input": input.resolve(), "kinds": kinds and kinds.resolve(), "segmenter": settings}
            # A different training version would replace the saved model with different weights.
            is_trained = settings.method == "a2lctc-plus" and bundled_mode != "unchanged"
            inputs = hash_json([episodes, raw_categories, *[a2lctc.settings.TRAINING] * is_trained])
            stack.enter_context(
                open_run_directory(
                    "align",
                    out,
                    record,
                    inputs=inputs,
                    mode="overwrite" if overwrite else "repeat",
                    result_patterns=[FILE_NAME],
                )
            )
        if model:
            aligner = load_aligner(model, settings)
        elif bundled_mode == "unchanged":
            aligner = Aligner.pretrained()
        else:
            aligner = Aligner.fit(
                episodes, settings, kinds=categories, start=Aligner.pretrained() if bundled_mode else None
            )
        if out:
            aligner.save(out)
        explanations = aligner.explain(episodes)
        result = _summarize_alignments(
            aligner, entries, explanations, are_categories_inferred=not (model or kinds or bundled_mode)
        )
        if out:
            write_metrics(out, result)
    content = encode_alignments(entries, explanations, output_format)
    if in_place:
        if not overwrite:
            check_in_place(input, entries, explanations)
        write_bytes(output, content)  # Not `write_output`, whose files later commands may overwrite.
    else:
        write_output(output, content, overwrite)
    return result


def _normalize_categories(path: Path, raw_categories: dict[str, str]) -> dict[str, str]:
    """Strip whitespace and fold case, so that typing differences do not create categories."""
    categories = {action.strip(): category.strip().casefold() for action, category in raw_categories.items()}
    if blank_actions := [action for action, category in categories.items() if not category]:
        raise UserError(f"{path}: the kind of the action {blank_actions[0]!r} is empty; expected a name")
    return categories


def _summarize_alignments(
    aligner: Aligner,
    entries: list[EpisodeEntry],
    explanations: list[a2lctc.Explanation],
    are_categories_inferred: bool,
) -> dict[str, Any]:
    alignments = [explanation.subtasks for explanation in explanations]
    subtasks = [subtask for alignment in alignments for subtask in alignment]
    caveats = []
    if aligner.settings.method == "a2lctc" and not aligner.settings.published.glove:
        caveats.append("No GloVe vectors were used (--glove).")
    if invalid_labels := [entry.episode.label for entry in entries if entry.gold == []]:
        caveats.append(
            f"{len(invalid_labels):,} lines, such as {invalid_labels[0]}, are not scored: "
            "their `gold` is not a list of [start, end] within their actions."
        )
    categories = aligner.vocabulary.categories if are_categories_inferred else {}
    return {
        "method": aligner.settings.method,
        "episodes": len(entries),
        "subtasks": len(subtasks),
        "subtasks_without_actions": sum(subtask.start == subtask.end for subtask in subtasks),
        "found_kinds": list(bucketize(list(categories), categories.get).values()),
        "candidates": [
            {
                "merge_runs": candidate.vocabulary.merges_runs,
                "kind_count": len(set(candidate.vocabulary.categories.values())) or 1,
                "score": round(candidate.score, 2),
            }
            for candidate in aligner.candidates
        ],
        "scores": score_lines(entries, alignments),
        "worst_fits": find_lowest_fits(
            (entry.episode.id, explanation.fit, explanation.subtasks)
            for entry, explanation in zip(entries, explanations, strict=True)
        ),
        "caveats": caveats,
    }

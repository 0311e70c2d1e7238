"""Implementation of `alfred-ext report`. Readers are imported lazily, as they load torch or scikit-learn."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from alfred_ext.agents.trained_runs import find_run
from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, is_stream, to_optional_path
from alfred_ext.core.output_files import check_output
from alfred_ext.core.run_directory import SETTINGS_FILE, read_settings
from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.layout import VALIDATION_SPLITS
from alfred_ext.report.alignments import write_aligned_file_report, write_alignment_report
from alfred_ext.report.scored_run import ScoredRun, write_run_page
from alfred_ext.worlds.settings import RoomGeometryName

if TYPE_CHECKING:
    from alfred_ext.report.comparison import Comparison

GROUND_TRAIN_COMMAND = "ground train"
_SCORED_COMMANDS = ("train", "evaluate", "rollout")


def report_alignments(
    data: PathLike,
    output: PathLike | None = None,
    *,
    splits: PathLike | None = None,
    split: Sequence[str] = (),
    segments: Sequence[str] = (),
) -> Path:
    """Write the report of `data`, a data directory or an output file of `align`, and return its path."""
    page_path = _resolve_page_path(output or ".")
    if Path(data).is_file():
        if splits or split or segments:
            raise UserError(f"--data {data} is a file, so --splits, --split and --segments do not apply")
        check_output(page_path, [Path(data)])
        write_aligned_file_report(Path(data), page_path)
        return page_path
    # The training split is large, so it is read only if there is no validation split.
    validation_splits = [name for name in VALIDATION_SPLITS if Path(data, name).is_dir()]
    corpus = read_corpus(data, splits, split or validation_splits or None)
    if not (corpus.episodes or split):
        corpus = read_corpus(data, splits)
    check_output(page_path, corpus.list_input_paths())
    write_alignment_report(corpus, page_path, split, segments)
    return page_path


def report_words(run: PathLike, output: PathLike | None = None) -> Path:
    """Write the report of a `ground train` run, by default in its directory, and return its path."""
    from alfred_ext.report.words import write_word_report

    run = Path(run)
    if (command := read_settings(run).get("command")) != GROUND_TRAIN_COMMAND:
        raise UserError(
            f"--run {run} is a run of `{command}`, expected `ground train`. For alignments, pass --data"
        )
    page_path = _resolve_page_path(output or run)
    check_output(page_path, [run])
    write_word_report(run, page_path)
    return page_path


def report_run(
    run: PathLike,
    output: PathLike | None = None,
    *,
    data: PathLike | None = None,
    splits: PathLike | None = None,
    split: str | Sequence[str] = (),
    episode: str | Sequence[str] = (),
    room_geometry: RoomGeometryName | None = None,
) -> Path:
    """Write the report of a `train`, `evaluate` or `rollout` run, and return its path."""
    run = Path(run)
    page_path = _resolve_page_path(output or (run if find_run(run) == run else "."))
    check_output(page_path, [run, to_optional_path(data), to_optional_path(splits)])
    write_run_page(_read_scored_run(run, data, splits, split, episode, room_geometry), page_path)
    return page_path


def compare_runs(
    run: PathLike,
    against: PathLike,
    output: PathLike | None = None,
    *,
    data: PathLike | None = None,
    splits: PathLike | None = None,
    split: str | Sequence[str] = (),
    episode: str | Sequence[str] = (),
    room_geometry: RoomGeometryName | None = None,
) -> "Comparison":
    """Compare two finished runs on their common episodes. `output` defaults to `./comparison.html`."""
    from alfred_ext.report.comparison import write_comparison_page

    run, against, page_path = Path(run), Path(against), _resolve_page_path(output or ".", "comparison.html")
    check_output(page_path, [run, against, to_optional_path(data), to_optional_path(splits)])
    if (read_run_command(run) == "rollout") != (read_run_command(against) == "rollout"):
        raise UserError(
            f"only one of --run {run} and --against {against} is a `rollout` run, expected both or neither"
        )
    options = data, splits, split, episode, room_geometry
    return write_comparison_page(
        _read_scored_run(run, *options), _read_scored_run(against, *options), page_path
    )


def read_run_command(run_directory: Path) -> str | None:
    """Return the command that wrote the run. Imported agents and bare checkpoints count as `train`."""
    run_directory = find_run(run_directory)
    if not (run_directory / SETTINGS_FILE).exists() and (run_directory / "agent.safetensors").exists():
        return "train"
    command = read_settings(run_directory).get("command")
    return "train" if command == "import" else command


def _read_scored_run(
    run_directory: Path,
    data: PathLike | None,
    splits: PathLike | None,
    split: str | Sequence[str],
    episode_ids: str | Sequence[str],
    room_geometry: RoomGeometryName | None,
) -> ScoredRun:
    split, episode_ids = ([value] if isinstance(value, str) else value for value in (split, episode_ids))
    command, inputs = (
        read_run_command(run_directory),
        (to_optional_path(data), to_optional_path(splits), split),
    )
    if command not in _SCORED_COMMANDS:
        subdirectories = [
            path.parent
            for pattern in ("*", "agents/*")
            for path in sorted(run_directory.glob(f"{pattern}/{SETTINGS_FILE}"))
        ]
        example_directory = next(
            (
                subdirectory
                for subdirectory in subdirectories
                if read_run_command(subdirectory) in _SCORED_COMMANDS
            ),
            None,
        )
        hint = (
            f"Pass a subdirectory, such as {example_directory}"
            if example_directory
            else "For alignments, pass --data"
        )
        raise UserError(
            f"--run {run_directory} is a run of `{command}`, "
            f"expected `train`, `evaluate` or `rollout`. {hint}"
        )
    if room_geometry and command != "train":
        raise UserError(
            f"--room-geometry {room_geometry} is for a run of `train`. "
            f"{run_directory} holds finished scores: "
            f"run `alfred-ext {command} --room-geometry {room_geometry}` and report that run"
        )
    if command == "rollout":
        from alfred_ext.report.rollouts import read_rollouts

        if episode_ids:
            raise UserError(
                f"--episode selects attention, which the `rollout` run {run_directory} does not have"
            )
        return read_rollouts(run_directory, *inputs)
    from alfred_ext.report.predictions import read_predictions, score_agent

    if command == "train":
        scored_run = score_agent(run_directory, *inputs, episode_ids, room_geometry)
    else:
        scored_run = read_predictions(run_directory, *inputs, episode_ids)
    for warning in scored_run.warnings:
        log_message(warning)
    return scored_run


def _resolve_page_path(output: PathLike, default_name: str = "report.html") -> Path:
    output = Path(output)
    if output.suffix.lower() in (".html", ".htm") or is_stream(output):
        return output
    if output.is_file():
        raise UserError(f"--output {output} is neither an .html file nor a directory")
    return output / default_name

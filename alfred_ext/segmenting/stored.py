"""Export and removal of stored annotation sets. Neither imports torch."""

from pathlib import Path

import msgspec

from a2lctc.records import Alignment
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, lock_path
from alfred_ext.core.output_files import check_output, write_output
from alfred_ext.core.tables import select_output_format
from alfred_ext.data.annotation_writer import check_writable, remove_subtasks
from alfred_ext.data.annotations import decode_provenance, decode_subtasks, is_edited, read_subtasks
from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.revisions import REVISION_COLUMN, read_set_history, select_set_name
from alfred_ext.data.trajectory import Episode
from alfred_ext.segmenting.export import encode_subtask_table


def export(
    data: PathLike,
    output: PathLike,
    *,
    splits: PathLike | None = None,
    name: str | None = None,
    overwrite: bool = False,
) -> dict[str, int]:
    """Write the annotation set `name` in the format of `output`'s suffix, and return the counts."""
    corpus, output = read_corpus(data, splits), Path(output)
    check_output(output, corpus.list_input_paths())
    output_format = select_output_format(output, "csv")
    name = select_set_name(corpus.list_trajectories(), name)
    episodes = corpus.list_episodes()
    alignments, _ = read_subtasks(episodes, name, corpus.root)
    # A split file may list one annotation several times, and `correct` needs its rows once.
    pairs = {
        (episode.trajectory.path, episode.repeat_idx): (
            Episode(episode.trajectory, episode.repeat_idx),
            alignment,
        )
        for episode, alignment in zip(episodes, alignments, strict=True)
    }.values()
    if output_format == "jsonl":
        content = msgspec.json.Encoder().encode_lines(_make_line(*pair) for pair in pairs)
    else:
        trajectories = {episode.trajectory.path: episode.trajectory for episode in episodes}
        histories = {path: read_set_history(trajectory, name) for path, trajectory in trajectories.items()}
        table = (
            (episode.id, episode.trajectory.actions, alignment, revision)
            for episode, alignment in pairs
            for revision in [histories[episode.trajectory.path].get_revision(episode.repeat_idx)]
        )
        content = encode_subtask_table(table, REVISION_COLUMN, output_format)
    write_output(output, content, overwrite)
    return {"episodes": len(pairs), "subtasks": sum(len(alignment) for _, alignment in pairs)}


def _make_line(episode: Episode, alignment: Alignment) -> dict[str, object]:
    """Build a line in the format that `align` reads and writes."""
    return {
        "id": episode.id,
        "instruction": episode.annotation.steps,
        "actions": episode.trajectory.actions,
        "objects": [name or None for name in episode.trajectory.objects],
        "subtasks": alignment,
    }


def remove(
    data: PathLike,
    *,
    splits: PathLike | None = None,
    name: str | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
) -> int:
    """Remove the annotation set `name`, or all sets, and return the file count. Edits need `overwrite`."""
    corpus, affected_trajectories = read_corpus(data, splits), []
    for trajectory in corpus.list_trajectories():
        stored = decode_subtasks(trajectory.stored_subtasks, trajectory.path)
        names = [set_name for set_name in stored.methods if name in (None, set_name)]
        for set_name in () if overwrite else names:
            if is_edited(stored, set_name, trajectory.path):
                raise UserError(
                    f"{trajectory.path}: its set {set_name!r} was edited. Pass --overwrite to remove it"
                )
            if (
                source := decode_provenance(stored, set_name, trajectory.path)
            ) and not source.spans_fingerprint:
                raise UserError(
                    f"{trajectory.path}: its set {set_name!r} has no `spans_fingerprint`, so it may have "
                    "been edited. Pass --overwrite to remove it"
                )
        affected_trajectories += [trajectory] * bool(names)
    if dry_run:
        return len(affected_trajectories)
    check_writable(affected_trajectories)
    with lock_path(corpus.root):
        return remove_subtasks(affected_trajectories, name)

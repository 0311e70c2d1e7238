"""`alfred-ext segment`"""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from a2lctc.settings import Settings
from alfred_ext.cli.options import DataOptions, SetName
from alfred_ext.core.errors import UserError


class Command(DataOptions, kw_only=True):
    """Align each phrase with its actions, and store the result in every traj_data.json under `subtasks`."""

    name: SetName | None = None
    """Name of the annotation set. Default: the method, with `-known` appended for --known-subgoals."""
    model: Path | None = None
    """Directory of a saved model, or `alfred` for the bundled one. Default: train one, given enough data."""
    known_subgoals: bool = False
    """Align within ALFRED's gold subgoals. Most accurate, but the result is no longer label-free."""
    fit_episodes: Annotated[int, Meta(ge=1)] | None = None
    """Train on a seeded sample of this many training episodes."""
    dry_run: bool = False
    """Compute the scores without modifying any trajectory."""
    copy_to: Path | None = None
    """Annotate a copy in this directory and leave --data unchanged. Frames and features are linked."""
    remove: bool = False
    """Remove all annotation sets, or only --name. Removing the last set restores the original file."""
    out: Path | None = None
    """Run directory for the settings, metrics.json, the model and TensorBoard events. Default: in runs/."""
    overwrite: bool = False
    """Replace an annotation set that was edited or has other settings, and a finished run in --out."""
    segmenter: Settings = Settings()

    def check_flags(self, flags: set[str]) -> None:
        if self.remove and self.name is None and flags & {"--method", "--known-subgoals"}:
            from alfred_ext.data.annotations import get_default_set_name

            name = get_default_set_name(self.segmenter.method, self.known_subgoals)
            raise UserError(f"--remove deletes every annotation set. To remove only one, pass --name {name}")


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message

    if options.remove:
        _remove_sets(options)
        return
    from alfred_ext.segmenting.parallel import preload_corpus

    root = options.resolve_data_directory()
    data = preload_corpus(root, options.splits, warm_up=lambda: _import_aligner(options.segmenter))
    from alfred_ext.segmenting.annotation import segment

    metrics = segment(
        data,
        settings=options.segmenter,
        model=options.model,
        name=options.name,
        known_subgoals=options.known_subgoals,
        fit_episodes=options.fit_episodes,
        dry_run=options.dry_run,
        copy_to=options.copy_to,
        out=options.out,
        overwrite=options.overwrite,
    )
    _print_metrics(metrics)
    if options.dry_run:
        log_message("Dry run: no trajectory was changed.")
    else:
        changed_count = metrics["counts"]["files_changed"]
        log_message(
            f"Stored as {metrics['name']!r} in {options.copy_to or root}: {changed_count:,} files changed."
        )
    log_message(f"Scores, model and TensorBoard events: {metrics['run']}")


def _import_aligner(settings: Settings) -> None:
    import_module("alfred_ext.segmenting.annotation")
    if settings.learns:
        import_module("a2lctc").align("", [])  # Loads the numba kernels.


def _remove_sets(options: Command) -> None:
    from alfred_ext.core.console import log_message
    from alfred_ext.segmenting.stored import remove

    if options.copy_to:
        raise UserError(f"--remove does not accept --copy-to; pass --data {options.copy_to} instead")
    file_count = remove(
        options.resolve_data_directory(),
        splits=options.splits,
        name=options.name,
        dry_run=options.dry_run,
        overwrite=options.overwrite,
    )
    description = f"the set {options.name!r}" if options.name else "every set"
    prefix = "Dry run: would remove" if options.dry_run else "Removed"
    log_message(f"{prefix} {description} from {file_count:,} trajectories.")


def _print_metrics(metrics: dict[str, Any]) -> None:
    from alfred_ext.core.console import log_message, show_table
    from alfred_ext.segmenting.metrics import print_lowest_fits

    counts = metrics["counts"]
    scored_splits = [
        split for split, scores in metrics.items() if isinstance(scores, dict) and "em" in scores
    ]
    log_message(
        f"Aligned {counts['annotations']:,} instructions of {counts['trajectories']:,} trajectories: "
        f"{counts['subtasks']:,} sub-tasks, of which {counts['subtasks_without_actions']:,} have no action."
    )
    if merged_count := counts["plans_with_a_subgoal_too_many"]:
        log_message(f"{merged_count:,} plans have one more subgoal than steps; the last two count as one.")
    if unscored_count := sum(metrics[split]["unscored"] for split in scored_splits):
        log_message(
            f"{unscored_count:,} episodes are not scored: their steps do not match the `high_idx` subgoals."
        )
    columns = {"episodes": "episodes", "em": "EM", "f1": "F1", "cue_accuracy": "cue accuracy"}
    if "phrase_accuracy" in metrics[scored_splits[0]]:
        columns["phrase_accuracy"] = "phrase accuracy"
    rows = [[split, *(metrics[split][key] for key in columns)] for split in scored_splits]
    show_table(f"{metrics['name']}, in percent", ["split", *columns.values()], rows, metrics["caveats"])
    print_lowest_fits(metrics["worst_fits"])

"""`alfred-ext align`"""

import shlex
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from a2lctc.settings import Settings
from alfred_ext.cli.options import Options


class Command(Options, kw_only=True):
    """Align episodes from any source. Each line has `id`, `actions`, and `instruction` or `phrases`.

    Lines with reference spans under `gold` are scored.
    """

    input: Positional[Path]
    """The episodes, as JSON Lines."""
    output: Path
    """Output file: each input line with `subtasks` and `fit`, or a table if it ends in .csv or .tsv."""
    model: Path | None = None
    """Directory of a saved model, or `alfred` for the bundled one. Default: train on the input."""
    kinds: Path | None = None
    """JSON file that maps actions to categories, as in {"left": "move", "take": "handle"}. Default: inferred.
    """
    out: Path | None = None
    """Run directory for metrics.json and the trained model, which --model accepts."""
    overwrite: bool = False
    """Replace a model in --out, an --output that was edited, and the input's own `subtasks`."""
    segmenter: Settings = Settings()


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message, show_table
    from alfred_ext.core.tables import select_output_format
    from alfred_ext.segmenting.aligning import align_file
    from alfred_ext.segmenting.metrics import print_lowest_fits

    result = align_file(
        options.input,
        options.output,
        options.segmenter,
        model=options.model,
        kinds=options.kinds,
        out=options.out,
        overwrite=options.overwrite,
    )
    log_message(
        f"Aligned {result['episodes']:,} episodes with {result['method']}: {result['subtasks']:,} sub-tasks, "
        f"of which {result['subtasks_without_actions']:,} have no action. Wrote {options.output}"
    )
    if candidates := result["candidates"]:
        rows = [
            ["no" if index else "yes", str(row["merge_runs"]), row["kind_count"], f"{row['score']:.2f}"]
            for index, row in enumerate(candidates)
        ]
        columns = ["selected", "--merge-runs", "action categories", "nats per episode"]
        show_table("Candidate models by held-out score", columns, rows)
    if categories := result["found_kinds"]:
        log_message(
            "Inferred action categories (--kinds): "
            + " | ".join(", ".join(actions) for actions in categories)
        )
    if result["scores"]:
        _print_scores(result["scores"])
    print_lowest_fits(result["worst_fits"])
    for caveat in result["caveats"]:
        log_message(caveat)
    if options.out:
        log_message(f"Saved the model in {options.out}")
    if options.output.is_file() and (
        options.output.samefile(options.input) or select_output_format(options.output, "jsonl") == "jsonl"
    ):
        log_message(f"To view it: alfred-ext report --data {shlex.quote(str(options.output))}")


def _print_scores(scores: dict[str, Any]) -> None:
    from alfred_ext.core.console import log_message, show_table

    columns = {"episodes": "episodes", "em": "EM", "f1": "F1"}
    show_table("Against `gold`, in percent", list(columns.values()), [[scores[key] for key in columns]])
    if scores["miscut"]:
        log_message(f"{scores['miscut']:,} lines have neither one step nor one phrase per gold span.")
    if bands := scores["confidence_bands"]:
        rows = [
            [f"{band['low']:g} to {band['high']:g}", band["subtasks"], band["step_accuracy"]]
            for band in bands
        ]
        show_table("Exact spans by confidence, in percent", ["confidence", "sub-tasks", "exact"], rows)

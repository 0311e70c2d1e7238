from typing import Annotated

from msgspec import Meta

from alfred_ext.cli.ground_options import GroundOptions

_METRIC_BY_COLUMN = {
    "F1": "f1",
    "sd": "f1_deviation",
    "AP": "average_precision",
    "AUC": "auc",
    "false %": "false_negatives",
    "words": "words_learned",
}


class Command(GroundOptions, kw_only=True):
    """Score word learning on unseen objects: one per category of --truth, or ALFRED's validation splits."""

    num_seeds: Annotated[int, Meta(ge=1, le=1000)] = 5
    """Number of seeds to average over, counting up from --seed."""
    per_object: tuple[Annotated[int, Meta(ge=1)], ...] = ()
    """Also score with only this many descriptions for each object of --descriptions, such as 1 3 5."""
    compare: bool = False
    """Also score every other negative selector, with each classifier."""


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message, show_table
    from alfred_ext.grounding.scoring import evaluate_words

    metrics = evaluate_words(
        options.create_source(),
        options.learning,
        num_seeds=options.num_seeds,
        per_object=options.per_object,
        compare=options.compare,
        out=options.out,
        overwrite=options.overwrite,
    )
    run_directory, caveats = metrics.pop("run"), metrics.pop("caveats")
    for condition, scores in metrics.items():
        title = f"{condition}: {scores['words_wanted']:.0f} words, {options.num_seeds} seed(s)"
        cells = (
            [name, *(row[key] for key in _METRIC_BY_COLUMN.values())]
            for name, row in scores["systems"].items()
        )
        show_table("; ".join([title, *caveats]), ["negatives, classifier", *_METRIC_BY_COLUMN], cells)
    log_message("Scores are means over the words that were learned.")
    log_message("False % is the percentage of selected negatives that have the word as a label.")
    log_message(f"Per-word scores are in {run_directory / 'metrics.json'}.")

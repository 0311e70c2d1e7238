from pathlib import Path
from typing import Any

from alfred_ext.cli.ground_options import GroundOptions

_MAX_PRINTED_WORDS = 20


class Command(GroundOptions, kw_only=True):
    """Train a visual classifier per word, from described images or the pickups of segmented ALFRED data."""

    extend: Path | None = None
    """A previous run to add the new objects and descriptions to. Its settings become the defaults."""

    def load_defaults(self, flags: set[str]) -> dict[str, Any]:
        values = super().load_defaults(flags)
        if self.extend is None:
            return values
        from alfred_ext.core.file_io import to_builtins
        from alfred_ext.grounding.storage import load_model

        learning_settings = to_builtins(load_model(self.extend).settings) | values.get("learning", {})
        return values | {"learning": learning_settings}


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message, show_table
    from alfred_ext.grounding.model import format_skipped_words
    from alfred_ext.grounding.training import WORD_COLUMNS, format_word_row, train_words

    model, run_directory, caveats = train_words(
        options.create_source(),
        options.learning,
        extend=options.extend,
        out=options.out,
        overwrite=options.overwrite,
    )
    rows = [format_word_row(word) for word in model.words]
    title = f"{len(rows):,} words from {len(model.objects):,} objects"
    show_table("; ".join([title, *caveats]), WORD_COLUMNS, rows[:_MAX_PRINTED_WORDS])
    log_message("Agreement is the leave-one-object-out average precision on a word's positives.")
    if model.words_without_negatives:
        log_message(f"Not learned. {format_skipped_words(model.words_without_negatives)}")
    log_message(
        f"Saved in {run_directory}, with every word in words.csv. "
        f"`alfred-ext report --run {run_directory}` shows them."
    )

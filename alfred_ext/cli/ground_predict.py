from pathlib import Path

from alfred_ext.cli.options import Options


class Command(Options, kw_only=True):
    """Score new images for each learned word."""

    run: Path
    """Directory of a `ground train` run."""
    images: Path
    """An image, or a directory to search recursively for images."""
    output: Path
    """The .csv, .tsv or .jsonl file to write, with the columns image, word and probability."""
    resnet: str | None = None
    """Another copy of the ResNet-18 weights that the run was trained with."""
    overwrite: bool = False
    """Replace an --output that was edited, or that this command did not write."""


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message
    from alfred_ext.grounding.predicting import predict_words

    probabilities = predict_words(
        options.run, options.images, options.output, options.resnet, overwrite=options.overwrite
    )
    image_count, word_count = probabilities.shape
    log_message(f"Scored {image_count:,} image(s) for {word_count:,} words in {options.output}.")

"""Options shared by `ground train` and `ground evaluate`."""

from pathlib import Path

from alfred_ext.cli.options import DataOptions
from alfred_ext.grounding.settings import Settings
from alfred_ext.grounding.source import Source


class GroundOptions(DataOptions, kw_only=True):
    descriptions: Path | None = None
    """CSV with the columns object and description. Without it, the pickups of --data are used."""
    images: Path | None = None
    """Directory with a subdirectory of images for each object of --descriptions."""
    truth: Path | None = None
    """CSV with the columns object, category and, optionally, colour. Used only for scores and tables."""
    resnet: str | None = None
    """ResNet-18 for images: a Hugging Face name, a safetensors file, or none. Default: ImageNet's."""
    segments: str | None = None
    """Annotation set whose phrases describe the pickups. Default: `corrected`, else `a2lctc-plus`."""
    out: Path | None = None
    """Run directory. Default: a new one under runs/."""
    overwrite: bool = False
    """Replace a finished run in --out."""
    learning: Settings = Settings()
    """Word-learning hyperparameters."""

    def create_source(self) -> Source:
        data_directory = self.data if self.descriptions else self.resolve_data_directory()
        return Source(
            self.descriptions,
            self.images,
            self.truth,
            self.resnet,
            data_directory,
            self.splits,
            self.segments,
        )

"""The input of word learning: a description table with images, or the pickups of segmented ALFRED data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike
from alfred_ext.data.annotations import DEFAULT_NAME


@dataclass(frozen=True)
class Source:
    """The input options of `ground train` and `ground evaluate`."""

    descriptions: PathLike | None = None
    images: PathLike | None = None
    truth: PathLike | None = None
    resnet: str | None = None
    data: PathLike | None = None
    splits: PathLike | None = None
    segments: str | None = None

    def __post_init__(self) -> None:
        if self.descriptions and (self.data or self.splits):
            raise UserError(f"--descriptions {self.descriptions} cannot be combined with --data or --splits")
        if not self.descriptions and (self.images or self.truth):
            raise UserError("--images and --truth require --descriptions")
        if not (self.descriptions or self.data):
            raise UserError("either --descriptions or --data is required")

    def resolve_resnet(self) -> str | None:
        """Return `resnet`, as an absolute path if it is a file, so that it loads from any directory."""
        if self.resnet and Path(self.resnet).is_file():
            return str(Path(self.resnet).resolve())
        return self.resnet

    def to_run_settings(self) -> dict[str, Any]:
        """Return the fields with absolute paths, for `settings.json`."""
        names = ("descriptions", "images", "truth", "data", "splits")
        paths = {name: (path := getattr(self, name)) and Path(path).resolve() for name in names}
        return paths | {"resnet": self.resolve_resnet(), "segments": self.segments or DEFAULT_NAME}

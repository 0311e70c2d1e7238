"""`alfred-ext features`"""

from pathlib import Path

from msgspec import field

from alfred_ext.cli.options import DataOptions
from alfred_ext.perception.extractor import InputSize
from alfred_ext.worlds.settings import WorldSettings


class Command(DataOptions, kw_only=True):
    """Build the store of frame features from feat_conv.pt, from frames on disk, or by replaying.

    Running it again resumes the extraction, and updates the trajectories whose frames have changed.
    """

    features: Path | None = None
    """Directory of the store. Default: features/ in the data directory."""
    replay: bool = False
    """Render the frames by replaying each demonstration in a simulator."""
    rendered: Path | None = None
    """Read the frames from this directory of `alfred-ext render`."""
    resnet: str | None = None
    """ResNet-18 weights: a Hugging Face model or a safetensors file. Default: torchvision's ImageNet ones."""
    frame_size: InputSize | None = None
    """Side in pixels at which frames are rendered and ResNet reads them. Default: the store's, or 224."""
    file: str | None = None
    """Read this file in each trial directory instead of feat_conv.pt. Its features may have any shape."""
    name: str | None = None
    """The network that computed the files of --file, such as clip-vit-b16. Default: the file's name."""
    device: str = "auto"
    """The device for ResNet: auto, cpu, cuda or cuda:N."""
    simulator: WorldSettings = field(default_factory=WorldSettings)


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message
    from alfred_ext.data.corpus import read_corpus

    corpus = read_corpus(options.resolve_data_directory(), options.splits)

    from alfred_ext.perception.feature_extraction import build_store

    simulator = options.simulator
    replay_settings = simulator if options.replay or simulator.world or simulator.room_geometry else None
    summary = build_store(
        corpus,
        options.features,
        resnet=options.resnet,
        frame_size=options.frame_size,
        file=options.file,
        name=options.name,
        device=options.device,
        replay=replay_settings,
        rendered=options.rendered,
    )
    log_message(str(summary))

"""`alfred-ext perception`"""

from pathlib import Path
from typing import Any

from alfred_ext.cli.options import DataOptions
from alfred_ext.core.errors import UserError
from alfred_ext.core.run_directory import SETTINGS_FILE, Mode, read_settings
from alfred_ext.perception.settings import PerceptionSettings


class Command(DataOptions, kw_only=True):
    """Train the network that gives the RGB agent classes and depth, on frames rendered in the training rooms.

    It needs imported scenes. The rooms 20, 220, 320 and 420 are held out for the scores.
    """

    out: Path | None = None
    """The run directory. Default: under runs/."""
    resume: bool = False
    """Continue the run in --out. A larger --minutes extends it."""
    overwrite: bool = False
    """Replace the run in --out with a new one."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    training: PerceptionSettings = PerceptionSettings()

    def load_defaults(self, flags: set[str]) -> dict[str, Any]:
        if not (self.resume and self.out and (self.out / SETTINGS_FILE).exists()):
            return super().load_defaults(flags)
        stored_settings = read_settings(self.out)
        if "resnet" in stored_settings:  # Release 0.7.0 stored the backbone under this name.
            stored_settings["backbone"] = stored_settings["resnet"]
        return {
            "training": {
                name: stored_settings[name]
                for name in PerceptionSettings.__struct_fields__
                if name in stored_settings
            }
        }


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message, show_table
    from alfred_ext.data.corpus import read_corpus
    from alfred_ext.data.layout import TRAIN
    from alfred_ext.perception.training import train_perception
    from seq2seq.devices import choose_device

    if options.resume and (options.overwrite or options.out is None):
        raise UserError("--resume needs --out, and excludes --overwrite")
    corpus = read_corpus(options.resolve_data_directory(), options.splits, [TRAIN])
    mode: Mode = "overwrite" if options.overwrite else "extend" if options.resume else "create"
    directory, metrics = train_perception(
        corpus, options.training, options.out, mode, choose_device(options.device)
    )
    if scores := metrics.get("held_out_rooms"):
        rows = [(name.replace("_", " "), 100 * value) for name, value in scores.items()]
        show_table("Held-out rooms, in percent", ["metric", "value"], rows, ["frames from the replica"])
    log_message(f"Trained on {metrics['samples']:,} samples. To use the network: --perception {directory}")

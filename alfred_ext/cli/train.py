"""`alfred-ext train`"""

from pathlib import Path
from typing import Any

from alfred_ext.cli.agent_options import AgentOptions, show_accuracy
from alfred_ext.training.settings import load_training_defaults
from alfred_ext.worlds.settings import RoomGeometryName


class Command(AgentOptions, kw_only=True):
    """Train an agent, and save and score the checkpoint that is best on valid_seen.

    The defaults shown are those of configs/alfred.toml. The default config is configs/sample.toml on a
    sample, and configs/replica.toml on ALFRED without frames or features. Both keep the last checkpoint.
    For several GPUs or machines: torchrun --nproc-per-node N -m alfred_ext train ...
    """

    room_geometry: RoomGeometryName | None = None
    """The replica's geometry for a semantic agent. Default: that of --resume or --init, else mesh if scenes
    are imported, else box. A feature store has the geometry that it was built with."""
    out: Path | None = None
    """The run directory, for settings, checkpoints, metrics.json and TensorBoard. Default: under runs/."""
    resume: bool = False
    """Continue the run in --out (default: the latest), with its settings."""
    overwrite: bool = False
    """Replace the run in --out with a new one."""

    def load_defaults(self, flags: set[str]) -> dict[str, Any]:
        return load_training_defaults(
            self.get_data_argument(), self.config, self.out, self.resume, self.get_config_selectors(flags)
        )


def run(options: Command) -> None:
    from alfred_ext.core.console import log_message
    from alfred_ext.training.train import train
    from seq2seq.devices import is_main_process

    metrics = train(
        options.resolve_data_directory(),
        splits=options.splits,
        config=options.config,
        settings=options.get_agent_settings(),
        room_geometry=options.room_geometry,
        out=options.out,
        resume=options.resume,
        overwrite=options.overwrite,
    )
    if is_main_process():
        show_accuracy(metrics)
        actions_per_second, best_step = metrics["train"]["actions_per_second"], metrics["train"]["best_step"]
        log_message(
            f"{actions_per_second:,.0f} actions per second. "
            f"Best checkpoint: step {best_step:,}, in {metrics['run']}"
        )

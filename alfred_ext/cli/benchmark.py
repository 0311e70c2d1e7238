"""`alfred-ext benchmark`"""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from alfred_ext.cli.options import DataOptions

BenchmarkPart = Literal["lattice", "aligner", "agent", "features"]


class Command(DataOptions, kw_only=True):
    """Measure throughput on this machine, using the training split of --data with synthetic features."""

    parts: tuple[BenchmarkPart, ...] = ("lattice", "aligner", "agent", "features")
    """Components to benchmark."""
    sizes: tuple[str, ...] = ("small", "alfred")
    """Configs of the agents to benchmark."""
    batches: Annotated[int, Meta(ge=1)] = 8
    """Number of timed batches per agent."""
    device: str = "auto"
    """auto, cpu, cuda or cuda:N."""
    out: Path | None = None
    """Directory for metrics.json. Default: under runs/."""
    overwrite: bool = False
    """Replace a run in --out that has other settings."""


def run(options: Command) -> None:
    from alfred_ext.core.console import show_table
    from alfred_ext.experiments.benchmark.running import benchmark

    metrics = benchmark(
        options.resolve_data_directory(),
        splits=options.splits,
        parts=options.parts,
        sizes=options.sizes,
        batches=options.batches,
        device=options.device,
        out=options.out,
        overwrite=options.overwrite,
    )
    peak_summary = ", ".join(
        f"{flops_per_second / 1e9:,.0f} GFLOP/s in {name}"
        for name, flops_per_second in metrics["matrix_rate"].items()
    )
    title = (
        f"On {metrics['device']} with {metrics['threads']} threads; "
        f"large matrix products reach {peak_summary}"
    )
    rows = [list(timing.values()) for timing in metrics["timings"]]
    show_table(title, ["", "per second", "unit", "% of the matrix rate"], rows, metrics["caveats"])

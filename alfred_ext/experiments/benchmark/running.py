"""`alfred-ext benchmark`: throughput of the selected parts, relative to the peak matmul FLOP/s."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from alfred_ext.core.console import log_message
from alfred_ext.core.errors import UserError
from alfred_ext.core.file_io import PathLike, to_optional_path
from alfred_ext.core.run_directory import open_run_directory, write_metrics
from alfred_ext.data.corpus import read_corpus
from alfred_ext.data.layout import TRAIN
from alfred_ext.experiments.benchmark.agent import benchmark_agent, benchmark_features
from alfred_ext.experiments.benchmark.aligner import benchmark_aligner, benchmark_lattice
from alfred_ext.experiments.benchmark.timing import Timing, measure_matmul_rate
from alfred_ext.training.settings import load_config_values, resolve_agent_settings
from seq2seq.devices import choose_device, has_fast_bfloat16

PARTS = ("lattice", "aligner", "agent", "features")


def benchmark(
    data: PathLike,
    *,
    splits: PathLike | None = None,
    parts: Sequence[str] = PARTS,
    sizes: Sequence[str] = ("small", "alfred"),
    batches: int = 8,
    device: str = "auto",
    out: PathLike | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Run `alfred-ext benchmark` with its flags as arguments, and return the content of `metrics.json`."""
    if unknown_parts := [name for name in parts if name not in PARTS]:
        raise UserError(f"--parts: no part {unknown_parts[0]!r}; expected one of {', '.join(PARTS)}")
    corpus, torch_device = read_corpus(data, splits, [TRAIN]), choose_device(device)
    episodes = corpus.require_episodes(TRAIN)
    dtypes = {"fp32": torch.float32} | ({"bf16": torch.bfloat16} if has_fast_bfloat16(torch_device) else {})
    agents = [
        (
            size,
            resolve_agent_settings(
                load_config_values(corpus.root, Path(size), {}), {"precision": precision}, size
            ),
        )
        for size in (sizes if "agent" in parts else ())
        for precision in dtypes
    ]
    record = {
        "data": corpus.root.resolve(),
        "splits": splits and Path(splits).resolve(),
        "device": str(torch_device),
    }
    with open_run_directory(
        "benchmark",
        to_optional_path(out),
        record | {"parts": parts, "sizes": sizes, "batches": batches},
        mode="overwrite" if overwrite else "repeat",
    ) as directory:
        if "bf16" not in dtypes:
            log_message(f"This {torch_device.type} has no bfloat16 instructions, so bfloat16 is not timed.")
        flops_by_precision = {
            name: measure_matmul_rate(torch_device, dtype) for name, dtype in dtypes.items()
        }
        timings = []
        for part, run_part in {"lattice": benchmark_lattice, "aligner": benchmark_aligner}.items():
            if part in parts:
                timings += [_build_row(timing, flops_by_precision["fp32"]) for timing in run_part(episodes)]
        for size, settings in agents:
            peak_flops = flops_by_precision[settings.training.precision]
            timings += [
                _build_row(timing, peak_flops)
                for timing in benchmark_agent(size, episodes, settings, torch_device, batches)
            ]
        if "features" in parts:
            timings += [
                _build_row(timing, flops_by_precision["fp32"]) for timing in benchmark_features(torch_device)
            ]
        machine_info = {
            "device": str(torch_device),
            "threads": torch.get_num_threads(),
            "matrix_rate": flops_by_precision,
        }
        metrics = machine_info | {"timings": timings, "caveats": corpus.caveats}
        write_metrics(directory, metrics)
    return metrics


def _build_row(timing: Timing, peak_flops: float) -> dict[str, Any]:
    flops_per_second = timing.operations_per_second
    percentage = flops_per_second and 100 * float(flops_per_second) / peak_flops
    return {
        "name": timing.name,
        "per_second": timing.per_second,
        "unit": timing.unit,
        "share_of_matrix_rate": percentage,
    }

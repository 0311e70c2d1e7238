"""Wall-clock timing, and the machine's peak matrix multiplication throughput as a reference."""

from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter
from typing import NamedTuple

import torch

_MATMUL_TRIAL_COUNT = 16


class Timing(NamedTuple):
    name: str
    per_second: float
    unit: str
    operations_per_second: float | None = None
    """FLOP/s of the required matrix products and convolutions, excluding padding."""


def measure_seconds(function: Callable[[], object], device: torch.device, repeats: int = 3) -> float:
    """Return the median duration of `repeats` calls of `function`, after one warm-up call."""
    durations = []
    for _ in range(repeats + 1):
        start_time = perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        durations.append(perf_counter() - start_time)
    return median(durations[1:])


def measure_matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of the fastest of several large matrix products, which excludes contention."""
    size = 2048 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    product = partial(matrix.matmul, matrix)
    return 2 * size**3 / min(measure_seconds(product, device, repeats=1) for _ in range(_MATMUL_TRIAL_COUNT))

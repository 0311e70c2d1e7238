"""Device selection, autocast helpers, and the group of processes that torchrun starts."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import distributed

from seq2seq.errors import AgentError

# The other ranks block while rank 0 scores the validation splits.
_COLLECTIVE_TIMEOUT = timedelta(hours=1)


def choose_device(name: str = "auto") -> torch.device:
    """Return the device `name`. `auto` is this rank's GPU if that is usable, else the CPU."""
    gpu_count = torch.cuda.device_count() if name in ("auto", "cuda") else 0
    if not gpu_count:
        return _check_device("cpu" if name == "auto" else name)
    try:
        return _check_device(f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpu_count}")
    except AgentError as error:
        if name != "auto":
            raise
        logging.getLogger(__name__).warning("Using the CPU: %s", error)
        return torch.device("cpu")


def _check_device(name: str) -> torch.device:
    """Run a kernel on the device, because allocation succeeds even on a GPU that torch does not support."""
    try:
        ones = torch.ones(1, device=name)
        (ones + ones).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise AgentError(f"cannot use the device {name!r}: {str(error).splitlines()[0]}") from error
    return ones.device


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions. Emulation is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # The operator is private, so another torch version may lack it.
    return device.type == "cpu" and getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)()


def disable_autocast(tensor: torch.Tensor) -> torch.autocast:
    """Disable autocast on the device of `tensor`. Small matrix products are faster in float32."""
    return torch.autocast(tensor.device.type, enabled=False)


def get_autocast_dtype(device: torch.device) -> torch.dtype:
    """Return the dtype that autocast currently uses for matrix products on `device`."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


class ProcessGroup(NamedTuple):
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def broadcast(self, value: Any) -> Any:
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def is_equal_across_ranks(self, value: Any) -> bool:
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return all(rank_value == value for rank_value in values)

    def all_reduce(self, values: torch.Tensor) -> torch.Tensor:
        if self.world_size > 1:
            distributed.all_reduce(values)
        return values


SINGLE_PROCESS = ProcessGroup()


def is_main_process() -> bool:
    """Return whether this process has rank 0. No process group needs to be initialized."""
    return int(os.environ.get("RANK", 0)) == 0


@contextmanager
def open_process_group(device: torch.device) -> Iterator[ProcessGroup]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield SINGLE_PROCESS
        return
    if device.type == "cuda":
        _require_exclusive_gpu(device)
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT)
    try:
        yield ProcessGroup(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


def _require_exclusive_gpu(device: torch.device) -> None:
    """Raise if two processes would share a GPU, which NCCL does not support."""
    process_count, gpu_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
    if process_count > gpu_count:
        raise AgentError(
            f"each process needs a GPU, but this machine has {gpu_count} for {process_count} processes. "
            f"Pass --nproc-per-node {gpu_count} to torchrun, or train with --device cpu"
        )
    if process_count > 1 and device.index != int(os.environ["LOCAL_RANK"]):
        raise AgentError(f"all {process_count} processes would share {device}; omit --device")

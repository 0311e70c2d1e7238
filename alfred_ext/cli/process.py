"""Process-wide allocator and threading settings, which only the command line applies."""

import atexit
import ctypes
import gc
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def tune_process() -> None:
    """Apply the settings. Call this before importing torch, whose libraries read the environment once."""
    _tune_memory()
    # By default, an idle OpenMP thread busy-waits for milliseconds on a core that another thread may need.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "2000")


def _tune_memory() -> None:
    # A corpus is a million long-lived objects, which the collector would otherwise traverse repeatedly,
    # including at exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # Batch shapes vary, and oneDNN would evict a shape's compiled kernels before it recurs.
    # Each entry takes about 0.4 MB.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "2048")
    # Make glibc reuse large blocks. Otherwise each large tensor is a new mmap, with a page fault per 4 kB.
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_ARENA_MAX, 1)  # A per-thread arena would still return blocks to the OS.

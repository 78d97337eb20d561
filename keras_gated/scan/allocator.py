"""Keeps the loop's buffers on the heap.

The first dataset made from a Python generator has TensorFlow lower glibc's `M_MMAP_THRESHOLD` to 128 kB
for the whole process. Each buffer of each chunk is then mapped, faulted in and unmapped again, which
doubles the time of a step.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# Left alone, glibc raises the threshold up to this by itself, and keeps twice as much free memory.
_CEILING = 32 << 20

_chosen = "MALLOC_MMAP_THRESHOLD_" in os.environ or "mmap_threshold" in os.environ.get("GLIBC_TUNABLES", "")
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not _chosen else None


def reuse_buffers() -> None:
    """Restore glibc's own limits, unless the user has chosen a threshold."""
    if _glibc is not None:
        _glibc.mallopt(_M_MMAP_THRESHOLD, _CEILING)
        _glibc.mallopt(_M_TRIM_THRESHOLD, 2 * _CEILING)

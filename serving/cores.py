"""How many cores this process may use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """Those that it may run on, or fewer under a container's quota. `root` has /proc and /sys."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *(max(1, math.ceil(quota)) for quota in _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """The limit, in cores, of each control group that the process is in, and of those above them."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            mount, files = (
                ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]) if controllers else ("", ["cpu.max"])
            )
            for group in (Path(path), *Path(path).parents):
                folder = root / "sys/fs/cgroup" / mount / group.relative_to("/")
                with suppress(OSError, ValueError):  # no file, or "max"
                    time, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                    if time > 0:
                        yield time / period

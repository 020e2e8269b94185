"""Reads the resource limits of this process from cgroup v1 or v2."""

from collections.abc import Iterator
from contextlib import suppress
from math import inf
from pathlib import Path


def read_memory_limit(root: Path = Path("/")) -> float:
    """Returns the lowest memory limit in bytes, or infinity if there is none."""
    limits = [inf]
    for directory, is_v1 in _iterate_cgroups("memory", root):
        with suppress(OSError, ValueError):  # The file is absent or contains "max".
            limits.append(int((directory / ("memory.limit_in_bytes" if is_v1 else "memory.max")).read_text()))
    return min(limits)


def read_cpu_limit(root: Path = Path("/")) -> float:
    """Returns the lowest CPU quota in cores, which may be fractional, or infinity if there is none."""
    limits = [inf]
    for directory, is_v1 in _iterate_cgroups("cpu", root):
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_v1 else ["cpu.max"]
        with suppress(OSError, ValueError):  # The file is absent or contains "max".
            quota, period = map(int, " ".join((directory / name).read_text() for name in names).split())
            if quota > 0:
                limits.append(quota / period)
    return min(limits)


def _iterate_cgroups(controller: str, root: Path) -> Iterator[tuple[Path, bool]]:
    """Yields the directories of this process's cgroup and its ancestors, and whether they are v1."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        is_v1 = bool(controllers)
        if not is_v1 or controller in controllers.split(","):
            mount_point = root / "sys/fs/cgroup" / (controller if is_v1 else "")
            cgroup = Path(path.lstrip("/"))
            for directory in (cgroup, *cgroup.parents):
                yield mount_point / directory, is_v1

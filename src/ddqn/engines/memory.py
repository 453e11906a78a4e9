"""How much memory this process can still take."""

import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_available() -> int:
    """The least of what the host has free, a container or job may use, and `ulimit -v` allows."""
    process = psutil.Process()
    used = process.memory_info()
    left = [psutil.virtual_memory().available, *(limit - used.rss for limit in _cgroup_limits())]
    if sys.platform == "linux" and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        left.append(limit - used.vms)
    return max(min(left), 0)


def _cgroup_limits() -> Iterator[int]:
    """Of this process's group and each above it. Slurm sets a job's limit some levels up."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, group = line.split(":", 2)
        if not controllers:  # cgroup v2
            root, name = CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = CGROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        for folder in (own := Path(group.lstrip("/")), *own.parents):
            if (file := root / folder / name).exists() and file.read_text().strip() != "max":
                yield int(file.read_text())

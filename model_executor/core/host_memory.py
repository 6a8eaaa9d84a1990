"""The host's memory, as far as this process may use it."""

import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

#: For each version of Linux's control groups: its folder, its files, and its name for cached files that can go.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_host_bytes(root: Path = Path("/")) -> int:
    """A container sees the whole machine's memory, and is killed at its own limit."""
    return max(min([psutil.virtual_memory().available, *_left_in_cgroups(root)]), 0)


def free_bytes_with_swap() -> int:
    return free_host_bytes() + psutil.swap_memory().free


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _left_in_cgroups(root: Path) -> Iterator[int]:
    """What each limit leaves: that of the process's own group, and those of the groups above it."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit_file, usage_file, droppable = _CGROUPS[controller]
        for each in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / mount / each.relative_to("/")
            try:
                limit = int((folder / limit_file).read_text())
                usage = int((folder / usage_file).read_text())
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # The group is outside the container's view, or its limit is "max".
                continue
            yield limit - usage + int(statistics.get(droppable, 0))

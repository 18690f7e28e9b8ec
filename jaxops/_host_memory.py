"""How much memory the host has. A process that takes more is killed, and gets no error."""

import contextlib
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")


def host_bytes() -> int:
    """All of it, or less in a container whose limit is lower."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # No such group, or no limit.
            total = min(total, int((_CGROUP / name).read_text()))
    return total


def free_host_bytes() -> int:
    """As Linux estimates it."""
    fields = Path("/proc/meminfo").read_text().split()
    return min(1024 * int(fields[fields.index("MemAvailable:") + 1]), host_bytes())

"""Refuses work that cannot fit in memory, before the operating system kills the notebook's kernel for it."""

from contextlib import suppress
from pathlib import Path

_ALWAYS_FITS = 2**28
_CGROUPS = Path("/sys/fs/cgroup")
_CONTAINER_LIMITS = ("memory.max", "memory/memory.limit_in_bytes")  # in cgroup v2 and v1


def total_bytes() -> int:
    import psutil

    total = int(psutil.virtual_memory().total)
    for name in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # No limit is "max" in v2, and a huge number in v1.
            total = min(total, int((_CGROUPS / name).read_text()))
    return total


def check_fits(needed_bytes: int, what: str, *, advice: str = "") -> None:
    if needed_bytes > _ALWAYS_FITS and needed_bytes > (total := total_bytes()):
        raise ValueError(
            f"{what} would need {needed_bytes / 1e9:,.1f} GB of memory, and this machine has {total / 1e9:,.1f} GB"
            + (f"; {advice}" if advice else "")
        )

"""Refuses work that cannot fit in memory, before the operating system kills the notebook's kernel for it."""

from pathlib import Path

_ALWAYS_FITS = 2**28
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def total_bytes() -> int:
    import psutil

    total = int(psutil.virtual_memory().total)
    try:
        return min(total, int(_CONTAINER_LIMIT.read_text()))
    except (OSError, ValueError):
        return total


def check_fits(needed_bytes: int, what: str, *, advice: str = "") -> None:
    if needed_bytes > _ALWAYS_FITS and needed_bytes > (total := total_bytes()):
        raise ValueError(
            f"{what} would need {needed_bytes / 1e9:,.1f} GB of memory, and this machine has {total / 1e9:,.1f} GB"
            + (f"; {advice}" if advice else "")
        )

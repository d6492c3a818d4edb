"""Progress as text: a coloured line that rewrites itself in a terminal, plain lines anywhere else."""

import os
import shutil
import sys
import time
from collections.abc import Iterable
from typing import NamedTuple, TextIO

from workbench._checks import one_of
from workbench._training.reports import BatchReport, SuperbatchReport
from workbench._views import report_text


class _Palette(NamedTuple):
    """ANSI colour codes, by what the text is about."""

    progress: str
    quality: str
    sparsity: str
    trouble: str
    aside: str = "2"


_PALETTES = {
    "default": _Palette(progress="36", quality="32", sparsity="35", trouble="31"),
    # Blue, orange and weight stay apart in every common kind of colour blindness; red and green do not.
    "colorblind": _Palette(progress="38;5;32", quality="38;5;172", sparsity="1", trouble="1;38;5;166"),
}
_palette = _PALETTES["default"]

_COLUMN_WIDTHS = (10, 6, 7, 8, 7, 8, 9, 6, 10)  # With the gaps, a row fits in 80 columns.
_BAR_WIDTH = 20
_ROOM_FOR_A_BAR = 99
_SECONDS_BETWEEN_PLAIN_LINES = 5.0
_ERASE_LINE = "\r\x1b[2K"


def set_palette(name: str) -> None:
    """Choose the colours of the terminal's progress reports: `"default"` or `"colorblind"`."""
    global _palette
    one_of("name", name, tuple(_PALETTES))
    _palette = _PALETTES[name]


class TerminalView:
    """Writes a row of a table after each superbatch, and below it the progress of the one that runs."""

    def __init__(self, superbatches: int, stream: TextIO | None = None) -> None:
        self._superbatches = superbatches
        self._stream = sys.stdout if stream is None else stream
        self._live = _takes_escape_codes(self._stream)
        self._has_header = False
        self._said_compiling = False
        self._next_plain_line = float("-inf")

    def __call__(self, report: BatchReport | SuperbatchReport) -> None:
        if isinstance(report, SuperbatchReport):
            self._write_row(report)
        elif self._live:
            self._rewrite_line(report)
        elif time.monotonic() >= self._next_plain_line:
            self._write_line("  ".join(report_text.batch_parts(report, self._superbatches)))
            self._next_plain_line = time.monotonic() + _SECONDS_BETWEEN_PLAIN_LINES

    def compiling(self) -> None:
        if not self._said_compiling:
            self._said_compiling = True
            self._write_line(self._paint(report_text.COMPILING, _palette.aside))

    def close(self, status: str, error: BaseException | None = None) -> None:
        if status != "finished":
            self._write_line(self._paint(report_text.ending(status, error), _palette.trouble))
        elif self._live:
            self._write(_ERASE_LINE)

    def _write_row(self, report: SuperbatchReport) -> None:
        if not self._has_header:
            self._has_header = True
            self._write_line(self._paint(" ".join(_aligned(report_text.COLUMNS)), _palette.aside))
        progress, quality, sparsity, _, aside = _palette
        colors = (progress, aside, "", quality, quality, sparsity, aside, aside, progress)
        cells = _aligned(report_text.superbatch_cells(report, self._superbatches))
        self._write_line(" ".join(map(self._paint, cells, colors)))
        self._next_plain_line = time.monotonic() + _SECONDS_BETWEEN_PLAIN_LINES

    def _rewrite_line(self, report: BatchReport) -> None:
        which, percent, details = report_text.batch_parts(report, self._superbatches)
        # A line that wraps cannot be erased, so the bar gives way first and then the text is cut.
        room = shutil.get_terminal_size().columns - 1
        head, tail = f"{which} {percent:>4} ", f" {details}"
        if room >= _ROOM_FOR_A_BAR:
            filled = round(_BAR_WIDTH * report_text.share_done(report))
            head += f"[{'=' * filled:<{_BAR_WIDTH}}]"
        self._write(_ERASE_LINE + self._paint(head[:room], _palette.progress) + tail[: max(0, room - len(head))])

    def _paint(self, text: str, color: str) -> str:
        return f"\x1b[{color}m{text}\x1b[0m" if self._live and color else text

    def _write_line(self, text: str) -> None:
        self._write(f"{_ERASE_LINE if self._live else ''}{text}\n")

    def _write(self, text: str) -> None:
        print(text, end="", file=self._stream, flush=True)


def _aligned(cells: Iterable[str]) -> list[str]:
    return [cell.rjust(width) for cell, width in zip(cells, _COLUMN_WIDTHS, strict=True)]


def _takes_escape_codes(stream: TextIO | None) -> bool:
    if stream is None or not stream.isatty() or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return _enable_windows_escape_codes()


def _enable_windows_escape_codes() -> bool:
    """A Windows console shows escape codes as text until it is asked not to. True if it agrees, and elsewhere."""
    if sys.platform == "win32":
        import ctypes

        kernel32, mode = ctypes.windll.kernel32, ctypes.c_ulong()
        standard_output, virtual_terminal = ctypes.c_void_p(kernel32.GetStdHandle(-11)), 4
        return bool(
            kernel32.GetConsoleMode(standard_output, ctypes.byref(mode))
            and kernel32.SetConsoleMode(standard_output, mode.value | virtual_terminal)
        )
    return True

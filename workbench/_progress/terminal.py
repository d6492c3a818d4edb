"""Progress as text: a coloured line that rewrites itself in a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Iterable
from typing import NamedTuple, TextIO

from workbench._checks import one_of
from workbench._progress import report_text
from workbench._progress.study_report import StudyReport
from workbench._training.reports import BatchReport, SuperbatchReport


class _Palette(NamedTuple):
    """Styles as rich spells them, by what the text is about."""

    progress: str
    quality: str
    sparsity: str
    error: str
    muted: str = "dim"


_PALETTES = {
    "default": _Palette(progress="cyan", quality="green", sparsity="magenta", error="red"),
    # Blue, orange and weight stay apart in every common kind of colour blindness; red and green do not.
    "colorblind": _Palette(progress="color(32)", quality="color(172)", sparsity="bold", error="bold color(166)"),
}
_palette = _PALETTES["default"]

_Part = str | tuple[str, str]
_COLUMN_WIDTHS = (10, 6, 7, 8, 7, 8, 9, 6, 10)  # With the gaps, a row fits in 80 columns.
_BAR_WIDTH = 20
_MIN_WIDTH_FOR_BAR = 99
_SECONDS_BETWEEN_PLAIN_LINES = 5.0


def set_palette(name: str) -> None:
    """Choose the colours of the progress reports in a terminal.

    The choice does not affect figures and widgets, whose colours are always safe for colour-blind readers. A report
    has no colours if it goes to a pipe or a file, if `NO_COLOR` is set, or if `TERM` is `dumb`. It then has a plain
    line for each finished superbatch, and one for the running superbatch at most every five seconds.

    Args:
        name: `"default"`, or `"colorblind"`, which uses blue, orange and bold and needs a terminal with 256 colours.

    Raises:
        ValueError: If there is no palette of that name.
    """
    global _palette
    _palette = _PALETTES[one_of("name", name, _PALETTES)]


class Screen:
    """Lines that stay and, if it `is_live`, one below them that rewrites itself. A part is text, or (text, style)."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream or sys.stdout
        self.is_live = False
        if self._stream is not None and self._stream.isatty():
            from rich.console import Console  # Not for a log, whose first line it would only delay.

            self._console = Console(file=self._stream, force_jupyter=False, color_system="256")
            self.is_live = self._console.is_interactive and not self._console.no_color

    @property
    def width(self) -> int:
        """The longest line that does not wrap. One that wraps could not be erased."""
        return self._console.width - 1

    def write(self, *parts: _Part) -> None:
        if self.is_live:
            self.rewrite(*parts, stays=True)
        else:
            print(*(text for text, _ in map(self._printable, parts)), sep="", file=self._stream, flush=True)

    def rewrite(self, *parts: _Part, stays: bool = False) -> None:
        from rich.control import Control
        from rich.segment import ControlType
        from rich.text import Text

        line = Text.assemble(*map(self._printable, parts))
        if not stays:
            line.truncate(self.width, overflow="crop")
        erase = Control(ControlType.CARRIAGE_RETURN, (ControlType.ERASE_IN_LINE, 2))
        with self._console:  # In one write, so that the line does not flicker.
            self._console.control(erase)
            self._console.print(line, end="\n" * stays, soft_wrap=True)

    def _printable(self, part: _Part) -> tuple[str, str]:
        """A part in the stream's encoding, so that a label which it cannot encode does not end the work."""
        text, style = (part, "") if isinstance(part, str) else part
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        return text.encode(encoding, "backslashreplace").decode(encoding), style


class TerminalView:
    """Writes a row of a table after each superbatch, and below it the progress of the one that runs."""

    def __init__(self, superbatches: int, stream: TextIO | None = None) -> None:
        self._superbatches = superbatches
        self._screen = Screen(stream)
        self._has_header = False
        self._has_shown_compiling = False
        self._next_plain_line = float("-inf")

    def __call__(self, report: BatchReport | SuperbatchReport) -> None:
        if isinstance(report, SuperbatchReport):
            self._write_row(report)
        elif self._screen.is_live:
            self._rewrite_line(report)
        elif time.monotonic() >= self._next_plain_line:
            self._screen.write("  ".join(report_text.batch_parts(report, self._superbatches)))
            self._next_plain_line = time.monotonic() + _SECONDS_BETWEEN_PLAIN_LINES

    def compiling(self) -> None:
        if not self._has_shown_compiling:
            self._has_shown_compiling = True
            self._screen.write((report_text.COMPILING, _palette.muted))

    def close(self, status: str, error: BaseException | None = None) -> None:
        if status != "finished":
            self._screen.write((report_text.closing_line(status, error), _palette.error))
        elif self._screen.is_live:
            self._screen.rewrite()

    def _write_row(self, report: SuperbatchReport) -> None:
        columns = report_text.columns_of(report)
        at = report_text.METRICS_AT
        metrics = columns[at : at + len(columns) - len(_COLUMN_WIDTHS)]
        widths = (*_COLUMN_WIDTHS[:at], *(max(8, len(name)) for name in metrics), *_COLUMN_WIDTHS[at:])
        if not self._has_header:
            self._has_header = True
            self._screen.write((" ".join(_aligned(columns, widths)), _palette.muted))
        progress, quality, sparsity, _, muted = _palette
        colors = (progress, muted, "", *[quality] * (2 + len(metrics)), sparsity, muted, muted, progress)
        cells = _aligned(report_text.superbatch_cells(report, self._superbatches), widths)
        parts: list[_Part] = [part for cell in zip(cells, colors, strict=True) for part in (" ", cell)]
        self._screen.write(*parts[1:])
        self._next_plain_line = time.monotonic() + _SECONDS_BETWEEN_PLAIN_LINES

    def _rewrite_line(self, report: BatchReport) -> None:
        superbatch, percent, details = report_text.batch_parts(report, self._superbatches)
        head = f"{superbatch} {percent:>4} "
        if self._screen.width >= _MIN_WIDTH_FOR_BAR:
            filled = round(_BAR_WIDTH * report_text.share_done(report))
            head += f"[{'=' * filled:<{_BAR_WIDTH}}]"
        self._screen.rewrite((head, _palette.progress), f" {details}")


def _aligned(cells: Iterable[str], widths: Iterable[int]) -> list[str]:
    return [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]


class StudyText:
    """Shows a study's progress: one line that rewrites itself in a terminal, or a line for each run when piped."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._screen = Screen()
        self._runs_shown = -1
        self._has_shown_compiling = False

    def update(self, report: StudyReport, share_done: float, compiling: bool) -> None:
        if compiling and not self._has_shown_compiling:
            self._has_shown_compiling = True
            self._screen.write(report_text.COMPILING)
        line = report_text.study_line(self._title, report)
        if self._screen.is_live:
            self._screen.rewrite(f"{share_done:4.0%} {line}")
        elif report.runs_done != self._runs_shown:
            self._runs_shown = report.runs_done
            self._screen.write(line)

    def close(self, report: StudyReport, status: str, verdict: str) -> None:
        self._screen.write(f"{report_text.study_line(self._title, report, status)}\n{verdict}".rstrip())

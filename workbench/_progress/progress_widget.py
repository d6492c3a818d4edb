"""Progress as a live widget. A run gets a bar and a table of its latest superbatches, and a study a bar."""

import html
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import IPython.display
import ipywidgets

from workbench._progress import report_text
from workbench._progress.study_report import StudyReport
from workbench._training.reports import BatchReport, SuperbatchReport

_Panel = TypeVar("_Panel", "ProgressPanel", "StudyPanel")
_SECONDS_BETWEEN_FRAMES = 0.1
_BAR_COLOR = "#0072B2"
_TRACK_COLOR = "rgba(128, 128, 128, 0.25)"  # Shows on light and dark pages alike.
_ERROR_COLOR = "var(--jp-error-color1, #D55E00)"


class StopButton(ipywidgets.Button):
    def __init__(self, stop: Callable[[], object], tooltip: str) -> None:
        super().__init__(icon="stop", tooltip=tooltip, layout={"width": "max-content", "min_width": "148px"})
        self.on_click(lambda _: stop())
        self.waiting(False)

    def waiting(self, is_waiting: bool) -> None:
        """Offer Interrupt in place of Stop, because a Jupyter kernel that is busy in `wait()` handles no click."""
        self.description = "Interrupt the kernel to stop" if is_waiting else "Stop"
        self.disabled = is_waiting


class _ProgressBox(ipywidgets.VBox):
    def __init__(self, subject: str, children: list[Any], **options: Any) -> None:
        self._subject = subject
        self._output: IPython.display.DisplayHandle | None = None
        super().__init__(children, **options)

    def __repr__(self) -> str:
        # This is what a saved notebook keeps in place of the widget, so it must not change from run to run.
        return f"{self._subject} progress (live while the notebook runs)"

    def show(self) -> None:
        self._output = IPython.display.display(self, display_id=True)

    def leave_text(self, text: str) -> None:
        """Put plain text in the widget's place. Unlike a widget, it outlasts the kernel and shows in an export."""
        if self._output is not None:
            self._output.update({"text/plain": f"{self._subject} progress:\n{text}"}, raw=True)


class ProgressPanel:
    """Takes a run's reports and shows them in `widget`, keeping the last `rows` superbatches."""

    def __init__(self, superbatches: int = 0, *, rows: int = 1, stop: Callable[[], object] | None = None) -> None:
        self._rows: deque[tuple[str, ...]] = deque(maxlen=rows)
        # One HTML widget, so that a frame is one message to the browser.
        self._page = ipywidgets.HTML(layout=ipywidgets.Layout(width="auto", max_width="46em"))
        self.widget = _ProgressBox("Training", [self._page])
        self.widget.add_class("workbench-progress")
        if stop is not None:
            button = StopButton(stop, "Pause; resume() carries on")
            self.waiting = button.waiting
            self.widget.children = (button, self._page)  # Above the table, whose new rows would push it about.
        self._columns: tuple[str, ...] = report_text.COLUMNS
        self.reset(superbatches)

    def reset(self, total_superbatches: int) -> None:
        """Empty the panel for a new run."""
        self._superbatches = total_superbatches
        self._rows.clear()
        self._share = 0.0
        self._next_frame = float("-inf")
        self._draw("Starting." if total_superbatches else "Ready.")

    def __call__(self, report: BatchReport | SuperbatchReport) -> None:
        if isinstance(report, SuperbatchReport):
            self._rows.append(report_text.superbatch_cells(report, self._superbatches))
            self._share = 1.0
            self._columns = report_text.columns_of(report)
            metric_columns = set(self._columns) - set(report_text.COLUMNS)
            self._page.layout.max_width = f"{46 + 0.7 * sum(map(len, metric_columns)):g}em"
            self._draw(f"superbatch {report.superbatch}/{self._superbatches}  done")
        elif time.monotonic() >= self._next_frame:
            self._next_frame = time.monotonic() + _SECONDS_BETWEEN_FRAMES
            self._share = report_text.share_done(report)
            self._draw("  ".join(report_text.batch_parts(report, self._superbatches)))

    def compiling(self) -> None:
        self._draw(report_text.COMPILING)

    def close(self, status: str, error: BaseException | None = None) -> None:
        closing = report_text.closing_line(status, error)
        self._draw(closing, color="inherit" if error is None else _ERROR_COLOR)
        self.widget.leave_text("\n".join([*_aligned([self._columns, *self._rows] if self._rows else []), closing]))
        *buttons, _ = self.widget.children
        self.widget.children = (self._page,)
        for button in buttons:
            button.close()

    def _draw(self, message: str, color: str = "inherit") -> None:
        # It holds the first row's place, so that what lies below the panel does not jump when a run starts.
        rows = self._rows or [(report_text.UNKNOWN,) * len(self._columns)]
        self._page.value = (
            '<div class="mathjax_ignore" '
            'style="line-height: 1.6; font-variant-numeric: tabular-nums; overflow-x: auto">'
            f'<div role="status" style="white-space: pre-wrap; color: {color}">{html.escape(message)}</div>'
            f'<div role="progressbar" aria-valuenow="{100 * self._share:.0f}" '
            f'style="height: 6px; margin: 2px 0 6px; border-radius: 3px; background: {_TRACK_COLOR}">'
            f'<div style="height: 100%; width: {self._share:.1%}; border-radius: 3px; '
            f'background: {_BAR_COLOR}"></div></div>'
            '<table style="width: 100%; border-collapse: collapse; text-align: right; white-space: nowrap">'
            f'<thead style="border-bottom: 1px solid {_TRACK_COLOR}">{_table_row("th", self._columns)}</thead>'
            f"<tbody>{''.join(_table_row('td', row) for row in rows)}</tbody></table></div>"
        )


def _aligned(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]


def _table_row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f'<{tag} style="padding: 0 0.4em">{html.escape(cell)}</{tag}>' for cell in cells) + "</tr>"


class StudyPanel:
    """Shows a study's progress in `widget`, and its verdict at the end."""

    def __init__(self, title: str, *, stop: Callable[[], None] | None) -> None:
        self._title = title
        self._next_frame = float("-inf")
        self._text = ipywidgets.HTML()
        self._bar = ipywidgets.FloatProgress(
            max=1.0, style={"bar_color": _BAR_COLOR}, layout={"width": "auto", "height": "16px"}
        )
        self.widget = _ProgressBox(title, [self._text, self._bar], layout={"max_width": "60em"})
        if stop is not None:
            button = StopButton(stop, "Finished runs are kept")
            self.waiting = button.waiting
            self.widget.children += (button,)

    def update(self, report: StudyReport, share_done: float, compiling: bool) -> None:
        if compiling or time.monotonic() >= self._next_frame:  # No other frame may come until the compiler is done.
            self._next_frame = time.monotonic() + _SECONDS_BETWEEN_FRAMES
            self._draw(report_text.COMPILING if compiling else report_text.study_line(self._title, report), share_done)

    def close(self, report: StudyReport, status: str, verdict: str) -> None:
        text = f"{report_text.study_line(self._title, report, status)}\n{verdict}".rstrip()
        self._draw(text, report.runs_done / report.runs)
        self.widget.leave_text(text)
        buttons = self.widget.children[2:]
        self.widget.children = (self._text, self._bar)
        for button in buttons:
            button.close()

    def _draw(self, text: str, share_done: float) -> None:
        style = "white-space: pre-wrap; line-height: 1.6; font-variant-numeric: tabular-nums"
        self._text.value = f'<div role="status" class="mathjax_ignore" style="{style}">{html.escape(text)}</div>'
        self._bar.value = share_done


def shown(panel: _Panel) -> _Panel:
    panel.widget.show()
    return panel

"""What `progress=True` shows for a sweep or a search: a bar in a notebook, text anywhere else."""

import html
import time
from collections.abc import Callable

from workbench._studies.progress import StudyReport, View
from workbench._views.palette import SERIES_COLORS
from workbench._views.progress import in_notebook
from workbench._views.report_text import COMPILING, clock_time
from workbench._views.terminal import Screen

_SECONDS_BETWEEN_FRAMES = 0.1


def default_study_view(title: str, *, stop: Callable[[], None] | None) -> View:
    """Show a new view. In a notebook, `stop` gives it a Stop button."""
    if not in_notebook():
        return StudyText(title)

    from IPython.display import display

    panel = StudyPanel(title, stop=stop)
    display(panel.widget)
    return panel


def _standing(title: str, report: StudyReport, status: str = "running") -> str:
    parts = [f"{title}{'' if status == 'running' else f' {status}'}: {report.runs_done}/{report.runs} runs"]
    if report.failed:
        parts.append(f"{report.failed} failed")
    parts.append(f"{clock_time(report.total_seconds)} elapsed")
    if status == "running":
        if report.seconds_left is not None:
            parts.append(f"{clock_time(report.seconds_left)} left")
        if report.label is not None:
            parts.append(f"last: {report.label!r}, seed {report.seed}")
    return ", ".join(parts)


class StudyText:
    """One line that rewrites itself in a terminal; piped, a line a run."""

    def __init__(self, title: str) -> None:
        self._title, self._screen = title, Screen()
        self._runs_shown, self._said_compiling = -1, False

    def update(self, report: StudyReport, share_done: float, compiling: bool) -> None:
        if compiling and not self._said_compiling:
            self._said_compiling = True
            self._screen.write(COMPILING)
        line = _standing(self._title, report)
        if self._screen.is_live:
            self._screen.rewrite(f"{share_done:4.0%} {line}")
        elif report.runs_done != self._runs_shown:
            self._runs_shown = report.runs_done
            self._screen.write(line)

    def close(self, report: StudyReport, status: str, verdict: str) -> None:
        self._screen.write(f"{_standing(self._title, report, status)}\n{verdict}".rstrip())


class StudyPanel:
    def __init__(self, title: str, *, stop: Callable[[], None] | None) -> None:
        import ipywidgets

        from workbench._views.progress_widget import StopButton

        class Box(ipywidgets.VBox):
            def __repr__(self) -> str:
                return f"{title} progress (live while the notebook runs)"

        self._title, self._next_frame = title, float("-inf")
        self._text = ipywidgets.HTML()
        self._bar = ipywidgets.FloatProgress(
            max=1.0, style={"bar_color": SERIES_COLORS[0]}, layout={"width": "auto", "height": "16px"}
        )
        self.widget = Box([self._text, self._bar], layout={"max_width": "60em"})
        if stop is not None:
            button = StopButton(stop, "Finished runs are kept")
            self.waiting = button.waiting
            self.widget.children += (button,)

    def update(self, report: StudyReport, share_done: float, compiling: bool) -> None:
        if time.monotonic() >= self._next_frame:
            self._next_frame = time.monotonic() + _SECONDS_BETWEEN_FRAMES
            self._draw(COMPILING if compiling else _standing(self._title, report), share_done)

    def close(self, report: StudyReport, status: str, verdict: str) -> None:
        self._draw(f"{_standing(self._title, report, status)}\n{verdict}".rstrip(), report.runs_done / report.runs)
        buttons, self.widget.children = self.widget.children[2:], (self._text, self._bar)
        for button in buttons:
            button.close()

    def _draw(self, text: str, share_done: float) -> None:
        style = "white-space: pre-wrap; line-height: 1.6; font-variant-numeric: tabular-nums"
        self._text.value = f'<div role="status" class="mathjax_ignore" style="{style}">{html.escape(text)}</div>'
        self._bar.value = share_done

"""The Tuner in a notebook's cell: the findings that the notebook saves, and what happens when the cell runs again."""

from typing import Any

import ipywidgets

from workbench._extras import running_shell
from workbench._views.saved_output import Output, SavedOutput, html_output
from workbench._views.tuner.model.findings import chart_picture, code_html, heading_of, runs_html
from workbench._views.tuner.model.job_queue import TunerJob
from workbench._views.tuner.model.notes import Note, notes_html
from workbench._views.tuner.model.png_chart import WIDTH
from workbench._views.tuner.model.state import TunerState
from workbench._views.tuner.widgets.output_keeper import OutputKeeper
from workbench._views.widget_tools import close_all, styled, widgets_in

_RELOADED = (
    "The page was reloaded, so the findings that this notebook saves may no longer follow the panel. To renew them, "
    "show this Tuner again in any cell. JupyterLab renews them by itself if anywidget is installed where it runs."
)


class _ReloadNotice(ipywidgets.HTML):
    """Notices a reload of the page, which asks for every widget's state. A working `OutputKeeper` hides its warning."""

    is_armed = False
    has_reloaded = False

    def get_state(self, key: object = None, **options: Any) -> Any:
        if key is None and self.is_armed:
            self.has_reloaded = True
            self.value = notes_html([Note("warning", _RELOADED)])
        return super().get_state(key, **options)


class NotebookOutput:
    """The panel and the findings after it. A notebook saves the findings, and the live panel hides them."""

    def __init__(self, state: TunerState) -> None:
        self._state = state
        self._saved = SavedOutput()
        self.notice = styled(_ReloadNotice(), "wb-reloaded")
        self._panel: Any = None
        self._keeper: OutputKeeper | None = None
        """It exists while any cell shows the panel."""
        self._cells_showing_it: dict[str, int | None] = {}
        """The execution count of each, by its id."""
        self._shown_in_this_cell = False
        self._earlier_job: TunerJob | None = None

    def _findings(self) -> list[Output]:
        runs = runs_html(self._state)
        chart = Output({}, {})
        if picture := chart_picture(self._state):
            runs += heading_of(picture)
            chart = Output({"image/png": picture.encoded}, {"image/png": {"width": WIDTH}})
        return [html_output(runs), chart, html_output(code_html(self._state))]

    def display(self, panel: Any, text: str) -> None:
        with self._state.lock:
            self._saved.display(panel, text, self._findings())
            if panel.comm is None:  # The Tuner is closed.
                return
            self._panel = panel
            self._keeper = self._keeper or OutputKeeper(panel, self._page_loaded)
            self._shown_in_this_cell = True
            self.notice.is_armed = True
            self.notice.value = ""
        if (shell := running_shell()) is not None and self._after_cell not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("pre_run_cell", self._before_cell)
            shell.events.register("post_run_cell", self._after_cell)

    def update(self) -> None:
        with self._state.lock:
            if self._keeper is not None:
                changed = self._saved.update(self._findings())
                if changed and self.notice.has_reloaded:
                    self._keeper.write(changed, {})

    def _page_loaded(self) -> None:
        """Send everything again after a reload, since a page drops the messages that come while it loads."""
        with self._state.lock:
            if self._keeper is not None and self.notice.has_reloaded:
                for widget in widgets_in(self._panel):
                    widget.send_state()
                self._keeper.write(self._saved.outputs, self._cells_showing_it)

    def _before_cell(self, info: Any) -> None:
        self._earlier_job = self._state.queue.current

    def _after_cell(self, result: Any) -> None:
        """Stop the earlier job if its cell has run again without showing this Tuner, and so taken Stop away."""
        cell = getattr(result.info, "cell_id", None) or result.info.raw_cell
        if self._shown_in_this_cell:
            self._cells_showing_it[cell] = result.execution_count
        else:
            self._cells_showing_it.pop(cell, None)
        job = self._earlier_job
        self._earlier_job = None
        self._shown_in_this_cell = False
        if not self._cells_showing_it:
            self.forget()
            if job is not None and job is self._state.queue.current:
                self._state.queue.stop()

    def forget(self) -> None:
        with self._state.lock:
            if self._keeper is not None:
                close_all(self._keeper)
            self._keeper = None
        if (shell := running_shell()) is not None and self._after_cell in shell.events.callbacks["post_run_cell"]:
            shell.events.unregister("pre_run_cell", self._before_cell)
            shell.events.unregister("post_run_cell", self._after_cell)

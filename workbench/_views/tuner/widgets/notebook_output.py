"""The Tuner in a notebook's cell: the findings that the notebook saves, and what happens when the cell runs again."""

import secrets
from typing import Any

import IPython.display
import ipywidgets

from workbench._extras import running_shell
from workbench._views.tuner.model.findings import findings
from workbench._views.tuner.model.job_queue import TunerJob
from workbench._views.tuner.model.notes import Note, notes_html
from workbench._views.tuner.model.state import TunerState

_RELOADED = (
    "The page was reloaded, so the findings that this notebook saves no longer follow the panel. "
    "To renew them, show this Tuner again in any cell."
)
# Where the notebook is trusted, this hides what JupyterLab leaves of a widget that has no kernel.
_NO_PLACEHOLDER = (
    "<style>.jp-OutputArea-child:has(> * > .wb-findings) + * > "
    ":is(.jupyter-widgets, [data-mime-type*=widget-view]):not(:has(.wb-panel)) { display: none }</style>"
)


class _ReloadNotice(ipywidgets.HTML):
    """Warns after a reload of the page, which asks for every widget's state and loses track of other outputs."""

    is_armed = False

    def get_state(self, key: object = None, **options: Any) -> Any:
        if key is None and self.is_armed:
            self.value = notes_html([Note("warning", _RELOADED)])
        return super().get_state(key, **options)


class NotebookOutput:
    """The findings, as an ordinary output before the widget. A notebook saves those, and the live panel hides them."""

    def __init__(self, state: TunerState) -> None:
        self._state = state
        self._id = f"wb-{secrets.token_hex(8)}"
        self.hiding_rule = f".{self._id} {{ display: none }}"
        self.notice = _ReloadNotice()
        self._cells_showing_it: set[str] = set()
        self._is_displayed = False
        self._shown_in_this_cell = False
        self._earlier_job: TunerJob | None = None

    def _bundle(self) -> dict[str, str]:
        classes = f"wb-findings {self._id} mathjax_ignore tex2jax_ignore"
        return {"text/html": f'<div class="{classes}">{findings(self._state)}{_NO_PLACEHOLDER}</div>', "text/plain": ""}

    def display(self, widget: dict[str, Any]) -> None:
        with self._state.lock:
            IPython.display.display(self._bundle(), raw=True, display_id=self._id)
            self._is_displayed = True
            self._shown_in_this_cell = True
            self.notice.is_armed = True
            self.notice.value = ""
        IPython.display.display(widget, raw=True)
        if (shell := running_shell()) is not None and self._after_cell not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("pre_run_cell", self._before_cell)
            shell.events.register("post_run_cell", self._after_cell)

    def update(self) -> None:
        with self._state.lock:
            if self._is_displayed:
                IPython.display.update_display(self._bundle(), raw=True, display_id=self._id)

    def _before_cell(self, info: Any) -> None:
        self._earlier_job = self._state.queue.current

    def _after_cell(self, result: Any) -> None:
        """Stop the earlier job if its cell has run again without showing this Tuner, and so taken Stop away."""
        cell = getattr(result.info, "cell_id", None) or result.info.raw_cell
        if self._shown_in_this_cell:
            self._cells_showing_it.add(cell)
        else:
            self._cells_showing_it.discard(cell)
        job = self._earlier_job
        self._earlier_job = None
        self._shown_in_this_cell = False
        if not self._cells_showing_it:
            self.forget()
            if job is not None and job is self._state.queue.current:
                self._state.queue.stop()

    def forget(self) -> None:
        self._is_displayed = False
        if (shell := running_shell()) is not None and self._after_cell in shell.events.callbacks["post_run_cell"]:
            shell.events.unregister("pre_run_cell", self._before_cell)
            shell.events.unregister("post_run_cell", self._after_cell)

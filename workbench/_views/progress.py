"""What `progress=True` shows: a widget in a notebook, text anywhere else."""

import sys
from collections.abc import Callable
from typing import Protocol

from workbench._extras import running_shell
from workbench._training.reports import Report
from workbench._views.terminal import TerminalView


class ProgressView(Protocol):
    def __call__(self, report: Report) -> None: ...

    def compiling(self) -> None: ...

    def close(self, status: str, error: BaseException | None = None) -> None: ...


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel whose front end can be expected to draw widgets."""
    return hasattr(running_shell(), "kernel") and "spyder_kernels" not in sys.modules


def default_view(superbatches: int, *, stop: Callable[[], object] | None = None) -> ProgressView:
    """Show a new view of a run's progress. In a notebook, `stop` gives it a Stop button."""
    if not in_notebook():
        return TerminalView(superbatches)

    from IPython.display import display

    from workbench._views.progress_widget import ProgressPanel

    panel = ProgressPanel(superbatches, rows=10, stop=stop)
    display(panel.widget)
    return panel

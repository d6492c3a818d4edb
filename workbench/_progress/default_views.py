"""What `progress=True` shows: a widget in a notebook, text anywhere else. `stop` gives a widget a Stop button."""

import sys
from collections.abc import Callable

from workbench._extras import running_shell
from workbench._progress.study_report import StudyView
from workbench._progress.terminal import StudyText, TerminalView
from workbench._training.reports import Report


def in_notebook() -> bool:
    """Whether this process is a Jupyter kernel whose front end can be expected to draw widgets."""
    return hasattr(running_shell(), "kernel") and "spyder_kernels" not in sys.modules


def default_view(superbatches: int, *, stop: Callable[[], object] | None = None) -> Callable[[Report], None]:
    if not in_notebook():
        return TerminalView(superbatches)
    from workbench._progress.progress_widget import ProgressPanel, shown

    return shown(ProgressPanel(superbatches, rows=10, stop=stop))


def default_study_view(title: str, *, stop: Callable[[], None] | None) -> StudyView:
    if not in_notebook():
        return StudyText(title)
    from workbench._progress.progress_widget import StudyPanel, shown

    return shown(StudyPanel(title, stop=stop))

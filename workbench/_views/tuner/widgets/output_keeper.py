"""Keeps a Tuner's saved findings up to date after the page was reloaded.

A page updates an output only if it ran that cell itself. After a reload no message of Jupyter's protocol can reach the
output, but widgets still work. So a widget that is never shown writes the findings into the notebook's cells.
"""

from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import anywidget
import traitlets

from workbench._views.saved_output import Output


class OutputKeeper(anywidget.AnyWidget):
    """The kernel's end of `output_keeper.js`. It calls `on_loaded` whenever a page has loaded it and the panel."""

    _esm = resources.files("workbench._views.tuner.widgets").joinpath("output_keeper.js").read_text(encoding="utf-8")
    panel_id = traitlets.Unicode().tag(sync=True)

    def __init__(self, panel: Any, on_loaded: Callable[[], None]) -> None:
        super().__init__(panel_id=panel.model_id)
        self.on_msg(lambda *_: on_loaded())

    def write(self, outputs: Sequence[Output], counts: Mapping[str, int | None]) -> None:
        """Replace the outputs of the same names in the notebook.

        `counts` has the execution count of some cells, by their ids. If one of them was saved before that execution,
        these outputs replace all of its own.
        """
        self.send({"outputs": [list(output) for output in outputs], "counts": dict(counts)})

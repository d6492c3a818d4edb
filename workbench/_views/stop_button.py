"""The Stop button of a progress panel."""

from collections.abc import Callable

import ipywidgets


class StopButton(ipywidgets.Button):
    def __init__(self, stop: Callable[[], object], tooltip: str) -> None:
        super().__init__(icon="stop", tooltip=tooltip, layout={"width": "max-content", "min_width": "148px"})
        self.on_click(lambda _: stop())
        self.waiting(False)

    def waiting(self, is_waiting: bool) -> None:
        """A kernel that is busy in `wait()` hears no click, so say what does work."""
        self.description, self.disabled = "Interrupt the kernel to stop" if is_waiting else "Stop", is_waiting

"""The three points that can be dragged on the sparsity chart."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from workbench._views.tuner.settings import SPARSITY_STOPS, Settings, nearest_stop
from workbench._views.widget_tools import INK, Chart, Scatter, update


class Handles:
    """Calls `on_move(released=..., name=value)`. Each handle moves along one axis, and so changes one setting."""

    def __init__(self, chart: Chart, total_steps: int, on_move: Callable[..., None]) -> None:
        self._total_steps = total_steps
        self._on_move = on_move
        self._held: str | None = None
        self.by_name: dict[str, Any] = {}
        for name in ("final_sparsity", "start_step", "end_step"):
            vertical = name == "final_sparsity"
            handle = self.by_name[name] = chart.add(
                Scatter,
                marker="square" if vertical else "circle",
                colors=[INK],
                default_size=130,
                drag_size=1.6,
                enable_move=True,
                restrict_x=not vertical,
                restrict_y=vertical,
                apply_clip=False,
            )
            handle.on_drag(partial(self._dragged, name, False))
            handle.on_drag_end(partial(self._dragged, name, True))

    def draw(self, settings: Settings) -> None:
        initial = settings.initial_sparsity if "initial_sparsity" in settings.applicable else 0.0
        places = {
            "start_step": (settings.start_step, min(initial, settings.final_sparsity)),
            "end_step": (settings.end_step, settings.final_sparsity),
            "final_sparsity": (self._total_steps, settings.final_sparsity),
        }
        for name, (step, sparsity) in places.items():
            if name != self._held:
                x, y = np.array([[min(step, self._total_steps)], [sparsity]], dtype=float)
                update(self.by_name[name], x=x, y=y, visible=name in settings.applicable)

    def _dragged(self, name: str, released: bool, _: Any, event: dict[str, Any]) -> None:
        self._held = None if released else name
        value: float
        if name == "final_sparsity":
            value = SPARSITY_STOPS[nearest_stop(event["point"]["y"])]
        else:
            first = 0 if name == "start_step" else 1
            value = min(max(round(event["point"]["x"]), first), first + self._total_steps - 1)
        self._on_move(released=released, held=not released, **{name: value})

"""The menus and sliders: a view of Settings."""

import threading
from collections.abc import Callable
from typing import Any

import ipywidgets

from workbench._pruning.patterns import NM, Block
from workbench._views.tuner.settings import AS_GIVEN, KINDS, SPARSITY_STOPS, Settings, nearest_stop
from workbench._views.tuner.wording import option_name
from workbench._views.widget_tools import box, show, styled

_MENUS: dict[str, list[Any]] = {
    "schedule": list(KINDS),
    "criterion": ["magnitude", "lamp", "taylor", "wanda", "random"],
    "allocation": ["global", "uniform", "erk"],
    "pattern": ["unstructured", "channel", Block(1, 4), Block(4, 4), Block(8, 8), NM(2, 4), NM(1, 4), NM(1, 16)],
}


class Controls:
    """Calls `on_move(name=value)` for each change that `draw` did not make."""

    def __init__(self, total_steps: int, on_move: Callable[..., None], *, continuous: bool) -> None:
        def slider(description: str, low: float, high: float, **options: Any) -> Any:
            cls = ipywidgets.FloatSlider if "step" in options else ipywidgets.IntSlider
            return cls(low, min=low, max=high, description=description, continuous_update=continuous, **options)

        def menu(name: str) -> Any:
            return ipywidgets.Dropdown(options=[(option_name(o), o) for o in _MENUS[name]], description=name)

        self._on_move = on_move
        self._drawing_thread: int | None = None
        self.by_name: dict[str, Any] = {
            "schedule": menu("schedule"),
            "final_sparsity": ipywidgets.BoundedFloatText(min=0, max=1, step=0.001),
            "start_step": slider("start step", 0, total_steps - 1),
            "end_step": slider("end step", 1, total_steps),
            "frequency": slider("frequency", 1, max(10, total_steps // 8)),
            "rounds": slider("rounds", 2, 20),
            "power": slider("power", 0.5, 6, step=0.1, readout_format=".1f"),
            "initial_sparsity": slider("initial sparsity", 0, 0.95, step=0.01),
            **{name: menu(name) for name in ("criterion", "allocation", "pattern")},
        }
        # The number box holds the value; the slider beside it moves along the uneven SPARSITY_STOPS.
        self._stops = styled(slider("final sparsity", 0, len(SPARSITY_STOPS) - 1, readout=False), "wb-control")
        self._stops.observe(self._stop_moved, "value")
        self._rows = {name: styled(control, f"wb-control wb-{name}-control") for name, control in self.by_name.items()}
        self._rows["final_sparsity"] = box("wb-sparsity", [self._stops, self.by_name["final_sparsity"]])
        for name, control in self.by_name.items():
            control.observe(lambda change, name=name: self._moved(name, change["new"]), "value")
        self.widget = box("wb-column", list(self._rows.values()))

    def draw(self, settings: Settings) -> None:
        self._drawing_thread = threading.get_ident()
        try:
            if settings.given_schedule is not None:
                _offer(self.by_name["schedule"], AS_GIVEN)
            for name, control in self.by_name.items():
                value = getattr(settings, name)
                if name in _MENUS:
                    _offer(control, value)
                else:
                    control.min, control.max = min(control.min, value), max(control.max, value)
                control.value = value
                show(control, name in settings.applicable)
                show(self._rows[name], name in settings.applicable)
            self._stops.value = nearest_stop(settings.final_sparsity)
            self.by_name["start_step"].description = "step" if settings.schedule == "one-shot" else "start step"
        finally:
            self._drawing_thread = None

    def _stop_moved(self, change: Any) -> None:
        self._moved("final_sparsity", SPARSITY_STOPS[change["new"]])

    def _moved(self, name: str, value: Any) -> None:
        if self._drawing_thread != threading.get_ident():
            # A slider in steps of 0.1 arrives at 2.3000000000000003.
            self._on_move(**{name: round(value, 10) if isinstance(value, float) else value})


def _offer(menu: Any, value: Any) -> None:
    """Add an option of the user's own to a menu, for good."""
    if all(option != value for _, option in menu.options):
        name = option_name(value)
        same = sum(label.startswith(name) for label, _ in menu.options)
        menu.options = [*menu.options, (f"{name} ({same + 1})" if same else name, value)]

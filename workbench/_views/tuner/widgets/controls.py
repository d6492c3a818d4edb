"""The views of Settings that change it: the menus, the sliders, and the three handles on the sparsity chart."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets
import numpy as np
import traitlets

from workbench._pruning.pruning import NM, Block
from workbench._pruning.regrowth import REGROW_METHODS
from workbench._views.tuner.model.settings import (
    AS_GIVEN,
    FIRST_CONTROLS,
    FOLDED_CONTROLS,
    KINDS,
    NO_REGROWTH,
    SPARSITY_STOPS,
    Settings,
    nearest_stop,
    option_name,
)
from workbench._views.widget_tools import TEXT_COLOR, Chart, Fold, Scatter, box, show, styled, update

_MENUS: dict[str, list[Any]] = {
    "schedule": list(KINDS),
    "criterion": ["magnitude", "lamp", "taylor", "wanda", "random"],
    "allocation": ["global", "uniform", "erk"],
    "pattern": ["unstructured", "channel", Block(1, 4), Block(4, 4), Block(8, 8), NM(2, 4), NM(1, 4), NM(1, 16)],
    "regrow": [NO_REGROWTH, *REGROW_METHODS],
}


def _in_percent(base: Any) -> Any:
    """A control that the browser knows in percent, so that what is typed into it means that too."""
    scaled = {
        "to_json": lambda fraction, _: round(100 * fraction, 10),
        "from_json": lambda percent, _: round(percent / 100, 12),
    }
    defaults = {"value": 0.0, "min": 0.0, "max": 1.0, "step": 0.01}
    traits = {name: traitlets.CFloat(default).tag(sync=True, **scaled) for name, default in defaults.items()}
    return type(f"Percent{base.__name__}", (base,), traits)


_PercentBox = _in_percent(ipywidgets.BoundedFloatText)
_PercentSlider = _in_percent(ipywidgets.FloatSlider)


class Controls:
    """The menus and sliders. They call `on_move(name=value)` for each change that `draw` did not make."""

    def __init__(self, total_steps: int, on_move: Callable[..., None], *, continuous: bool) -> None:
        def slider(description: str, low: float, high: float, **options: Any) -> Any:
            cls = ipywidgets.FloatSlider if "step" in options else ipywidgets.IntSlider
            return cls(low, min=low, max=high, description=description, continuous_update=continuous, **options)

        def share(description: str, low: float, high: float) -> Any:
            options = {"description": description, "continuous_update": continuous, "readout_format": ".0f"}
            return styled(_PercentSlider(low, min=low, max=high, **options), "wb-percent")

        def menu(name: str) -> Any:
            return ipywidgets.Dropdown(
                options=[(option_name(option), option) for option in _MENUS[name]], description=name
            )

        self._on_move = on_move
        self._drawing_thread: int | None = None
        self._has_unusual = False
        self.by_name: dict[str, Any] = {
            "schedule": menu("schedule"),
            "final_sparsity": styled(_PercentBox(step=0.001), "wb-percent"),
            "start_step": slider("start step", 0, total_steps - 1),
            "end_step": slider("end step", 1, total_steps),
            "frequency": slider("frequency", 1, max(10, total_steps // 8)),
            "rounds": slider("rounds", 2, 20),
            "power": slider("power", 0.5, 6, step=0.1, readout_format=".1f"),
            "initial_sparsity": share("initial sparsity", 0, 0.95),
            **{name: menu(name) for name in ("criterion", "allocation", "pattern", "regrow")},
            "regrow_every": slider("regrow every", 1, max(10, total_steps // 4)),
            "regrow_share": share("regrow share", 0.01, 1),
        }
        # The number box holds the value; the slider beside it moves along the uneven SPARSITY_STOPS.
        self._stops = styled(slider("final sparsity", 0, len(SPARSITY_STOPS) - 1, readout=False), "wb-control")
        self._stops.observe(self._stop_moved, "value")
        self._rows = {name: styled(control, f"wb-control wb-{name}-control") for name, control in self.by_name.items()}
        self._rows["final_sparsity"] = box("wb-sparsity", [self._stops, self.by_name["final_sparsity"]])
        for name, control in self.by_name.items():
            control.observe(lambda change, name=name: self._moved(name, change["new"]), "value")
        self.fold = Fold("More settings", [self._rows[name] for name in FOLDED_CONTROLS])
        styled(self.fold.content, "wb-more")
        self.widget = box("wb-column", [self._rows[name] for name in FIRST_CONTROLS])

    def draw(self, settings: Settings) -> None:
        self._drawing_thread = threading.get_ident()
        try:
            if settings.given_schedule is not None:
                _add_option(self.by_name["schedule"], AS_GIVEN)
            for name, control in self.by_name.items():
                value = getattr(settings, name)
                if name in _MENUS:
                    _add_option(control, value)
                else:
                    control.min = min(control.min, value)
                    control.max = max(control.max, value)
                control.value = value
                show(control, name in settings.applicable)
                show(self._rows[name], name in settings.applicable)
            if self._has_unusual != (has_unusual := settings.has_unusual_options):
                self._has_unusual = has_unusual
                self.fold.toggle.value = has_unusual or self.fold.toggle.value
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


def _add_option(menu: Any, value: Any) -> None:
    """Add an option of the user's own to a menu, for good."""
    if all(option != value for _, option in menu.options):
        name = option_name(value)
        same = sum(label.startswith(name) for label, _ in menu.options)
        menu.options = [*menu.options, (f"{name} ({same + 1})" if same else name, value)]


class Menu:
    """A menu whose entries change. It calls `on_pick(value)` only for a change that `draw` did not make."""

    def __init__(self, css_class: str, on_pick: Callable[[Any], None], description: str = "") -> None:
        self._is_drawing = False
        self.widget = styled(ipywidgets.Dropdown(description=description), css_class)
        self.widget.observe(lambda change: None if self._is_drawing else on_pick(change["new"]), "value")

    def draw(self, options: dict[str, Any], value: Any) -> None:
        self._is_drawing = True
        try:
            if list(self.widget.options) != list(options.items()):
                self.widget.options = list(options.items())  # This selects the first.
            self.widget.value = value
        finally:
            self._is_drawing = False


class Handles:
    """The handles on the sparsity chart. Each changes one setting, by calling `on_move(released=..., name=value)`."""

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
                colors=[TEXT_COLOR],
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
        positions = {
            "start_step": (settings.start_step, min(initial, settings.final_sparsity)),
            "end_step": (settings.end_step, settings.final_sparsity),
            "final_sparsity": (self._total_steps, settings.final_sparsity),
        }
        for name, (step, sparsity) in positions.items():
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

"""The device in the panel: its core, clock rate and bits, and a bar for each cost against the limit typed beside it."""

import html
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import ipywidgets

from workbench._device.budget import UNITS, amount_text
from workbench._device.target import CORES
from workbench._views.tuner.model.formatting import COST_TITLES, MISSING, count_text
from workbench._views.tuner.model.notes import Note, notes_html
from workbench._views.tuner.model.objective import Objective
from workbench._views.tuner.model.state import TunerState
from workbench._views.widget_tools import box, show, styled

_CLOCK = "mhz"
# The unit in which each box is typed, and what one of it is in the unit of a Budget or a Target.
_TYPED_UNITS = {"flash_bytes": ("kB", 1000), "ram_bytes": ("kB", 1000), "milliseconds": ("ms", 1), _CLOCK: ("MHz", 1)}
_NUMBER = r"(\d+|[1-9]\d{0,2}(,\d{3})+|(?=\.\d))(\.\d*)?(e[-+]?\d{1,2})?"
_LIMIT_POSITION = 0.8
"""Where a limit lies on its track, which leaves room to show a cost that is over it."""


def _unit(name: str) -> tuple[str, int]:
    return _TYPED_UNITS.get(name, ("", 1))


def _typed_text(name: str, value: float | None) -> str:
    return "" if value is None else f"{value / _unit(name)[1]:,.15g}"


def _typed_value(name: str, text: str) -> float | None:
    """What the text in a box means, which is None if it is blank. It may end with the box's own unit."""
    unit, scale = _unit(name)
    if not text.strip():
        return None
    number = text.strip().lower().removesuffix(unit.lower()).rstrip()
    exact = Decimal(number.replace(",", "")) * scale if re.fullmatch(_NUMBER, number) else 0
    value = float(exact) if name in (_CLOCK, "milliseconds") else int(exact)
    if not value > 0:
        subject = "The clock rate" if name == _CLOCK else f"The limit on {COST_TITLES[name]}"
        raise ValueError(f"{subject} ({text!r:.30}) must be a number{f' of {unit}' * bool(unit)} above 0, or blank.")
    return value


def _shown_costs(objective: Objective) -> list[str]:
    """The costs that have a bar: the memory, the best measure of time, and whatever else is limited."""
    time = next((name for name in ("milliseconds", "cycles", "multiplies") if name in objective.costs), None)
    shown = {"flash_bytes", "ram_bytes", time, *objective.limits}
    return [name for name in UNITS if name in shown and name in objective.costs]


class Device:
    """The controls of the device and the budget, and the bars. `fit` is the button that lies beside their heading."""

    def __init__(self, state: TunerState, fit: Any) -> None:
        self._state = state
        objective = state.objective
        self.core = ipywidgets.Dropdown(options=[(title, core) for core, title in CORES.items()])
        self.core.value = objective.target.core
        self.bits = ipywidgets.Dropdown(options=[("auto bits", "auto"), ("8 bits", 8), ("4 bits", 4)])
        self.clock = self._box(_CLOCK, objective.target.mhz, "clock rate")
        self.limits = {name: self._box(name, objective.limits.get(name), "no limit") for name in UNITS}
        self._controls = [self.core, self.clock, self.bits, *self.limits.values()]
        for control in self._controls:
            control.observe(self._edited, "value")
        self.heading = styled(ipywidgets.HTML(), "wb-verdict")
        self.bars = styled(ipywidgets.HTML(), "wb-gauges")
        self.error = styled(ipywidgets.HTML(), "wb-device-error")
        chip = box("wb-column wb-chip", [styled(self.core, "wb-core"), self.clock, styled(self.bits, "wb-bits")])
        limits = box("wb-column wb-limits", list(self.limits.values()))
        self.widget = box("wb-device", [self.heading, styled(fit, "wb-fit"), chip, self.bars, limits, self.error])
        show(self.widget, bool(objective.costs))
        show(chip, objective.has_footprint)

    @staticmethod
    def _box(name: str, value: float | None, placeholder: str) -> Any:
        options = {"description": _unit(name)[0] or " ", "placeholder": placeholder, "continuous_update": False}
        return styled(ipywidgets.Text(_typed_text(name, value), **options), f"wb-typed wb-{name}-box")

    def _edited(self, _: Any) -> None:
        try:
            mhz = _typed_value(_CLOCK, self.clock.value)
            # The limit on the time waits in its hidden box until there is a clock rate again.
            boxes = {name: control for name, control in self.limits.items() if mhz or name != "milliseconds"}
            limits = {name: limit for name, it in boxes.items() if (limit := _typed_value(name, it.value))}
            self._state.set_device(self.core.value, mhz, None if self.bits.value == "auto" else self.bits.value, limits)
        except ValueError as error:
            self.error.value = notes_html([Note("error", f"{str(error).rstrip('.')}. Nothing was changed.")])
        else:
            self.error.value = ""

    def draw_controls(self, *, is_locked: bool) -> None:
        shown = _shown_costs(self._state.objective)
        for name, control in self.limits.items():
            show(control, name in shown)
        for control in self._controls:
            control.disabled = is_locked

    def draw(self, planned: Mapping[str, float]) -> None:
        """Draw the costs of the measured run, or else the `planned` ones."""
        state = self._state
        objective = state.objective
        costs = planned if state.measured is None else state.measured.metrics
        dense = state.runs.dense.metrics if state.runs.dense else {}
        rows = (
            _gauge(name, costs.get(name), objective.limits.get(name), dense.get(name), is_forecast=bool(planned))
            for name in _shown_costs(objective)
        )
        self.bars.value = f'<div class="wb-gauge-rows{" wb-forecast" * bool(planned)}">{"".join(rows)}</div>'
        self.heading.value = _heading(state, planned)


def _heading(state: TunerState, planned: Mapping[str, float]) -> str:
    objective = state.objective
    entry = state.measured
    fits = objective.fits(entry.metrics if entry else planned)
    if entry is not None:
        subject = entry.label if objective.limits else f"{entry.label} on the device"
        verdict = "is within the budget" if fits else "is over the budget"
    else:
        subject = "Forecast for the sliders:" if planned else "On the device"
        verdict = ("should fit" if fits else "likely over the budget") if planned else ""
    remark = f'<b class="{"wb-fits" if fits else "wb-over"}">{verdict}</b>' if objective.limits else ""
    return f'<div class="wb-title mathjax_ignore"><bdi>{html.escape(subject)}</bdi> {remark}</div>'


def _gauge(name: str, cost: float | None, limit: float | None, dense: float | None, *, is_forecast: bool) -> str:
    """A cost as a bar against its limit or, if it has none, against the dense baseline's cost."""
    whole = limit or dense
    share = cost / whole if cost is not None and whole else 0.0
    kind = "wb-unlimited" if limit is None else "wb-over" if share > 1 else "wb-fits"
    figure = MISSING if cost is None else "\N{ALMOST EQUAL TO} " * is_forecast + count_text(name, cost)
    tip = "" if cost is None else f"{'About ' * is_forecast}{amount_text(name, cost)} {UNITS[name]}"
    if share:
        tip += f", {math.ceil(100 * share):,}% of the {'limit' if limit else 'dense baseline'}"
    width = min(share * (_LIMIT_POSITION if limit else 1), 1)
    mark = f'<i style="left: {_LIMIT_POSITION:.0%}"></i>' * (limit is not None)
    if limit is None and share:  # Without these words, a long bar would seem to be close to some limit.
        mark = f"<small>{math.ceil(100 * share):,}% of dense</small>"
    return (
        f'<div class="wb-gauge {kind}" title="{tip}"><span>{COST_TITLES[name]}</span><span class="wb-track">'
        f'<span style="width: {width:.1%}"></span>{mark}</span><b>{figure}</b></div>'
    )

"""The table of runs: a row each, with its label, its figures and its buttons."""

import html
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets

from workbench._studies.statistics import badness
from workbench._training.experiment import record_of, setup_of
from workbench._training.metrics import title_of
from workbench._views.report_text import metric_text
from workbench._views.tuner.run_list import Entry, Result
from workbench._views.tuner.settings import describe
from workbench._views.tuner.state import TunerState
from workbench._views.widget_tools import box, close_all, styled

_ORDERS: dict[str, Callable[[Result], float]] = {
    "newest": lambda result: 0,
    "accuracy": lambda result: -result.val_accuracy,
    "loss": lambda result: result.val_loss,
    "sparsity": lambda result: -result.sparsity,
    "multiplies": lambda result: math.inf if result.multiplies is None else result.multiplies,
}
_NOTHING = "\N{EN DASH}"


def _badness(metric: str, result: Result) -> float:
    value = result.metrics[metric]
    return math.inf if math.isnan(value) else badness(f"val_{metric}", value)


class RunTable:
    def __init__(self, state: TunerState) -> None:
        self._state = state
        classifies = state.experiment.data.classes is not None
        self._orders = {order: key for order, key in _ORDERS.items() if classifies or order != "accuracy"}
        self._orders |= {name: partial(_badness, name) for name in setup_of(state.experiment).metrics}
        self.order = styled(ipywidgets.Dropdown(options=list(self._orders), description="sort by"), "wb-order")
        self.order.observe(lambda _: state.notify(), "value")
        headings = ["settings", "sparsity", "val loss", "accuracy", "vs dense", "multiplies", "file bytes"]
        self._head = box("wb-run wb-head", [ipywidgets.HTML("label"), ipywidgets.HTML(_cells(headings))])
        self._list = box("wb-runs", [self._head])
        self._title = ipywidgets.HTML()
        self.rows: dict[Entry, _Row] = {}
        self.widget = box("wb-column", [box("wb-row", [self._title, self.order]), self._list])

    def draw(self) -> None:
        runs = self._state.runs
        gone = [self.rows.pop(entry) for entry in list(self.rows) if entry not in runs.entries]
        dense = runs.find(None)
        for entry in runs.entries:
            if entry not in self.rows:
                self.rows[entry] = _Row(entry, self._state)
            self.rows[entry].draw(dense, chosen=entry is runs.chosen)
        self._list.children = [self._head, *(self.rows[e].widget for e in sorted(runs.entries, key=self._rank))]
        close_all([row.widget for row in gone])
        hint = "click a dot to choose a run" if runs.entries else "none yet"
        self._title.value = f'<div class="wb-title">Runs <span>{hint}</span></div>'

    def _rank(self, entry: Entry) -> tuple[bool, float, int]:
        result = _final(entry)
        unranked = 0 if self.order.value == "newest" else math.inf
        return entry.number > 0, self._orders[self.order.value](result) if result else unranked, -entry.number


class _Row:
    def __init__(self, entry: Entry, state: TunerState) -> None:
        def button(css_class: str, icon: str, tooltip: str, action: Callable[[Entry], None]) -> Any:
            widget = ipywidgets.Button(icon=icon, tooltip=tooltip)
            widget.on_click(lambda _: action(entry))
            return styled(widget, css_class)

        def rename(change: Any) -> None:
            state.rename(entry, change["new"])
            self.label.value = entry.label  # A blank or a taken label is not granted.

        self._entry = entry
        self.choose = button("wb-swatch", "", "Choose this run", state.choose)
        self.choose.style.button_color = entry.color
        self.label = ipywidgets.Text(entry.label, continuous_update=False)
        self.label.observe(rename, "value")
        self.cells = ipywidgets.HTML()
        self.pin = button("wb-pin", "thumb-tack", "Pin or unpin: a pinned run is never dropped", state.toggle_pin)
        self.restore = button("wb-restore", "sliders", "Put these settings in the controls", state.restore)
        self.remove = button("wb-remove", "times", "Remove this run", state.remove)
        self.widget = box("wb-run", [self.choose, self.label, self.cells, self.pin, self.restore, self.remove])

    def draw(self, dense: Entry | None, *, chosen: bool) -> None:
        entry = self._entry
        self.label.value = entry.label
        self.cells.value = _cells(_figures(entry, dense))
        for name, on in (("wb-chosen", chosen), ("wb-pinned", entry.pinned), ("wb-dense", not entry.number)):
            (self.widget.add_class if on else self.widget.remove_class)(name)


def _final(entry: Entry | None) -> Result | None:
    return entry.result if entry is not None and entry.run.status == "finished" else None


def _figures(entry: Entry, dense: Entry | None) -> list[str]:
    settings, result, baseline = html.escape(describe(entry.pruning)), _final(entry), _final(dense)
    if record_of(entry.run).other_rule is not None:
        settings += f" <b>(another release's {record_of(entry.run).chosen_by_rule} rule)</b>"
    if result is None:
        state = "training" if entry.result is None else f"{entry.run.status} at step {entry.run.step}"
        return [f"{settings} <b>({state})</b>", *[_NOTHING] * 6]
    if result.metrics:
        scores = (
            f"{html.escape(title_of(name))} <b>{metric_text(name, it)}</b>" for name, it in result.metrics.items()
        )
        settings += f'<div class="mathjax_ignore">{", ".join(scores)}</div>'
    classifies = not math.isnan(result.val_accuracy)
    loss, accuracy, change = f"{result.val_loss:#.4g}", f"{result.val_accuracy:.2%}", _NOTHING
    if baseline is not None and entry.number:
        points = 100 * (result.val_accuracy - baseline.val_accuracy)
        change = f"{points:+.2f} pt" if classifies else f"{result.val_loss - baseline.val_loss:+.3g}"
    if repeats := entry.repeats:
        settings += f"<small>small figures: mean of {repeats.seeds} seeds, with its 95% interval</small>"
        mean, _, high = repeats.val_loss
        decimals = max(0, 2 - math.floor(math.log10(mean or 1)))
        loss += f"<small>{mean:.{decimals}f} ±{high - mean:.{decimals}f}</small>"
        if repeats.val_accuracy:
            mean, _, high = repeats.val_accuracy
            accuracy += f"<small>{100 * mean:.1f} ±{100 * (high - mean):.1f}</small>"
    costs = (_NOTHING if count is None else f"{count:,}" for count in (result.multiplies, result.file_bytes))
    return [settings, f"{result.sparsity:.1%}", loss, accuracy if classifies else _NOTHING, change, *costs]


def _cells(cells: list[str]) -> str:
    return '<div class="wb-cells">' + "".join(f"<span>{cell}</span>" for cell in cells) + "</div>"

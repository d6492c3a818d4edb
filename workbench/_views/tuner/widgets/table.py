"""The table of runs: a row each, with its label, its scores and its buttons."""

import html
import re
from collections.abc import Callable
from typing import Any

import ipywidgets

from workbench._views.tuner.model import columns
from workbench._views.tuner.model.captions import text_width
from workbench._views.tuner.model.columns import Cell
from workbench._views.tuner.model.objective import Objective
from workbench._views.tuner.model.run_list import Entry
from workbench._views.tuner.model.state import TunerState
from workbench._views.tuner.widgets.controls import Menu
from workbench._views.widget_tools import box, close_all, show, unlinked

_LABEL_ROOM = 90
"""The pixels for a label's text in its column. A longer label gets a line of its own."""
_FONT_SIZE = 12
_STEPS = re.compile(r"(?<=, )steps? [\d\N{EN DASH}]+,?")


class RunTable:
    """The headings and the baseline stay in place. The other rows scroll, and the chosen one sticks to their edge."""

    def __init__(self, state: TunerState) -> None:
        self._state = state
        self._order = Menu("wb-order", lambda order: state.change(order=order), "sort by")
        self.order = self._order.widget
        self.titles = ipywidgets.HTML()
        self._head = box("wb-run wb-head", [ipywidgets.HTML("label"), self.titles])
        self._fixed = box("wb-fixed-rows", [self._head])
        self._scrolling = box("wb-scrolling-rows", [])
        self.rows: dict[Entry, _Row] = {}
        self.widget = box("wb-runs", [self._fixed, self._scrolling])

    def draw(self) -> None:
        runs = self._state.runs
        objective = self._state.objective
        self._order.draw({title: title for title in ("newest", *objective.sort_columns)}, self._state.order)
        self.titles.value = _cells(objective, "settings", [Cell(title) for title in columns.headings(objective)])
        listed = columns.sorted_entries(self._state, [*runs.entries, *runs.removed])
        gone = [self.rows.pop(entry) for entry in list(self.rows) if entry not in listed]
        for entry in listed:
            if entry not in self.rows:
                self.rows[entry] = _Row(entry, self._state)
            self.rows[entry].draw()
        self._fixed.children = [self._head, *(self.rows[entry].widget for entry in listed if not entry.number)]
        self._scrolling.children = [self.rows[entry].widget for entry in listed if entry.number]
        close_all([row.widget for row in gone])
        show(self.order, len(listed) > 2)


class _Row:
    def __init__(self, entry: Entry, state: TunerState) -> None:
        def rename(change: Any) -> None:
            state.rename(entry, change["new"])
            self.label.value = entry.label  # A blank or a taken label is not granted.

        self._entry = entry
        self._state = state
        swatch = ipywidgets.ButtonStyle(button_color=entry.color)
        self.choose = self._button("wb-swatch", "Choose this run", state.choose, style=swatch)
        self.label = unlinked(ipywidgets.Text, entry.label, continuous_update=False)
        self.label.observe(rename, "value")
        self.cells = unlinked(ipywidgets.HTML, self._html())
        self.pin = self._button("wb-pin", "Pin or unpin: a pinned run is kept", state.toggle_pin, icon="thumb-tack")
        self.restore = self._button("wb-restore", "Put these settings in the controls", state.restore, icon="sliders")
        self.remove = self._button("wb-remove", "Remove this run", state.remove, icon="times")
        self.undo: Any = None
        parts = [self.choose, self.label, self.cells, self.pin, self.restore, self.remove]
        self.widget = unlinked(ipywidgets.Box, parts, _dom_classes=self._classes())

    def _button(self, css_class: str, tooltip: str, action: Callable[[Entry], None], **options: Any) -> Any:
        button = unlinked(ipywidgets.Button, tooltip=tooltip, _dom_classes=(css_class,), **options)
        button.on_click(lambda _: action(self._entry))
        return button

    def _html(self) -> str:
        state = self._state
        entry = self._entry
        summary = _STEPS.sub(r'<span class="wb-unbroken">\g<0></span>', columns.summary_html(state, entry))
        cells = _cells(state.objective, summary, columns.cells(state, entry))
        return f'{cells}<div class="mathjax_ignore">{columns.footnotes_html(state, entry)}</div>'

    def _classes(self) -> tuple[str, ...]:
        entry = self._entry
        runs = self._state.runs
        flags = {"run": True, "chosen": entry is runs.chosen, "pinned": entry.pinned, "dense": not entry.number}
        flags |= {"fitted": entry.is_fitted, "removed": entry in runs.removed}
        flags["long-label"] = text_width(entry.label, _FONT_SIZE) > _LABEL_ROOM
        return tuple(f"wb-{name}" for name, is_on in flags.items() if is_on)

    def draw(self) -> None:
        if self._entry not in self._state.runs.removed:
            self.label.value = self._entry.label
            self.cells.value = self._html()
        elif self.undo is None:
            self.undo = self._button("wb-undo", "Bring this run back", self._state.undo_removal, description="Undo")
            self.widget.children += (self.undo,)
        self.widget._dom_classes = self._classes()  # noqa: SLF001 (add_class sends a message for each)


def _cells(objective: Objective, settings: str, cells: list[Cell]) -> str:
    spans = (
        f'<span class="{"wb-over" * cell.is_over}" title="{cell.exact}">{html.escape(cell.text)}'
        f"{f'<small>{cell.small}</small>' * bool(cell.small)}</span>"
        for cell in cells
    )
    widths = columns.widths(objective)
    fixed = " ".join(f"{width}px" for width in widths)
    shared = " ".join(f"minmax(0, {width}fr)" for width in widths)
    opening = f'<div class="wb-cells mathjax_ignore" style="--wb-fixed: {fixed}; --wb-shared: {shared}">'
    return f"{opening}<span>{settings}</span>{''.join(spans)}</div>"

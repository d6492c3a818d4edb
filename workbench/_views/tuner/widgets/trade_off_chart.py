"""The live main chart, with its menu for the x axis and its zoom."""

from collections.abc import Sequence
from typing import Any

import ipywidgets
import numpy as np

from workbench._graph.store import Doubles
from workbench._views.palette import FITS_COLOR, NEUTRAL_COLOR, OVER_COLOR
from workbench._views.tuner.model.captions import CAPTION_GAP, Caption, place_captions
from workbench._views.tuner.model.columns import tooltip_text
from workbench._views.tuner.model.formatting import COST_TITLES, is_percentage
from workbench._views.tuner.model.run_list import Entry
from workbench._views.tuner.model.state import TunerState
from workbench._views.tuner.model.trade_off import Axis, Dot, Scene
from workbench._views.tuner.widgets.charts import RunChart
from workbench._views.tuner.widgets.controls import Menu
from workbench._views.widget_tools import (
    TEXT_COLOR,
    Label,
    Lines,
    Scatter,
    Tooltip,
    box,
    button,
    set_lines,
    styled,
    update,
)

_MAX_ZOOM = 12
_HEIGHT = 216
_MARGIN = {"top": 14, "bottom": 38, "left": 64, "right": 22}
_LEAST_PLOT_WIDTH = 340
"""The kernel cannot know how wide the chart is, so captions are placed for the narrowest that the layout allows."""
_CAPTION_SIZE = 11
_PERCENT = ".4~p"


class TradeOffChart(RunChart):
    def __init__(self, state: TunerState) -> None:
        super().__init__("wb-frontier", "", "", "")
        self._state = state
        self.set_size(_HEIGHT, _MARGIN)
        self._plain_format = self.y_axis.tick_format
        self._tooltip_texts: dict[Entry, str] = {}
        self._dots: dict[Any, list[Dot]] = {}
        update(self.guide, colors=[NEUTRAL_COLOR], line_style="dashed")
        self.limit = self.add(Lines, colors=[OVER_COLOR], stroke_width=1.5)
        self.planned = self.add(Lines, colors=[TEXT_COLOR], stroke_width=1, line_style="dotted")
        self.gaps = self.add(Lines, stroke_width=1)
        self.bars = self.add(Lines, stroke_width=2)
        self.rings = self.add(Scatter, default_size=190, fill=False, colors=[FITS_COLOR], apply_clip=False)
        self.halo = self.add(Scatter, default_size=350, fill=False, colors=[TEXT_COLOR], apply_clip=False)
        self._tooltip = Tooltip(fields=["name"], show_labels=False)
        self.above = self._add_dots("triangle-up")
        self.below = self._add_dots("triangle-down")
        self.finals = self._add_dots("circle")
        self.captions = {side: self._add_captions(side) for side in (1, -1)}
        self.focus.stroke_width = 1.25

        self._x_menu = Menu("wb-x-axis", lambda name: state.change(x_axis=name))
        self.x_menu = self._x_menu.widget
        self.zoom_in = button("", "Zoom in on the best runs", lambda: self._zoom(1), icon="search-plus")
        self.zoom_out = button("", "Zoom out", lambda: self._zoom(-1), icon="search-minus")
        self.hint = styled(ipywidgets.HTML(), "wb-faint")
        zoom = [styled(self.zoom_in, "wb-zoom-in"), styled(self.zoom_out, "wb-zoom-out")]
        self.widget.children = [box("wb-tools", [self.title, self.x_menu, self.hint, *zoom]), self.figure]
        self.set_title("Score against")

    def _add_dots(self, marker: str) -> Any:
        mark = self.add(Scatter, marker=marker, default_size=70, apply_clip=False)
        update(mark, tooltip=styled(self._tooltip, "wb-dot-tip"), tooltip_style={"opacity": 1})
        update(mark, display_names=False, names_unique=False)  # The names are the tooltips.
        mark.on_element_click(lambda _, event: self._state.choose(self._dots[mark][event["data"]["index"]].entry))
        return mark

    def _add_captions(self, side: int) -> Any:
        mark = self.add(Label, colors=[TEXT_COLOR], default_size=_CAPTION_SIZE, font_weight="normal", apply_clip=False)
        update(mark, align="start" if side > 0 else "end", x_offset=side * CAPTION_GAP)
        return mark

    def _zoom(self, times: int) -> None:
        self._state.change(zoom=min(max(self._state.zoom + times, -_MAX_ZOOM), _MAX_ZOOM))

    def update_tooltips(self) -> None:
        """Word the tooltips for the next `draw`. A move of a slider redraws the chart, but need not repeat this."""
        self._tooltip_texts = {entry: tooltip_text(self._state, entry) for entry in self._state.runs.entries}

    def draw(self, scene: Scene) -> None:
        state = self._state
        costs = {title: name for name, title in COST_TITLES.items() if name in state.objective.costs}
        self._x_menu.draw({"sparsity": "sparsity"} | costs, state.x_axis)
        is_unrounded = any(state.bits_for(dot.entry) == 4 for dot in scene.dots)
        self.hint.value = "scores are in floats, not 4 bits" * is_unrounded
        self.draw_axes(scene)
        self.draw_others(scene.paths)
        self.draw_bands(scene.bands)
        set_lines(self.bars, [bar for _, bar in scene.bars], colors=[entry.color for entry, _ in scene.bars])
        x_range = [scene.x.low, scene.x.high]
        y_range = [scene.y.low, scene.y.high]
        set_lines(self.guide, [] if scene.dense is None else [np.array([x_range, [scene.dense] * 2])])
        set_lines(self.gaps, scene.gaps, colors=[NEUTRAL_COLOR] * len(scene.gaps))
        for mark, x in ((self.limit, scene.limit), (self.planned, scene.planned)):
            set_lines(mark, [] if x is None else [np.array([[x, x], y_range])])
        for mark, beyond in ((self.finals, 0), (self.above, 1), (self.below, -1)):
            self._dots[mark] = dots = [dot for dot in scene.dots if dot.beyond == beyond]
            colors = [dot.entry.color for dot in dots] or [NEUTRAL_COLOR]
            tooltips = np.array([self._tooltip_texts[dot.entry] for dot in dots], str)
            update(mark, **_coordinates(dots), colors=colors, names=tooltips)
        update(self.halo, **_coordinates([scene.chosen] if scene.chosen else []))
        update(self.rings, **_coordinates([dot for dot in scene.dots if dot.fits]))
        captions = place_captions(scene, _LEAST_PLOT_WIDTH, _HEIGHT - _MARGIN["top"] - _MARGIN["bottom"], _CAPTION_SIZE)
        for side, mark in self.captions.items():
            placed = [caption for caption in captions if caption.side == side]
            update(mark, **_coordinates(placed), text=np.array([caption.text for caption in placed], str))

    def draw_axes(self, scene: Scene) -> None:
        update(self.x_axis, tick_labels={str(round(at)): text for at, text in scene.x.ticks.items()})
        if (is_share := is_percentage(self._state.objective.chart_metric)) != (self.y_axis.tick_format == _PERCENT):
            self.y_axis.tick_format = _PERCENT if is_share else self._plain_format
        for axis, wanted in ((self.x_axis, scene.x), (self.y_axis, scene.y)):
            self._draw_axis(axis, wanted)

    def _draw_axis(self, axis: Any, wanted: Axis) -> None:
        update(axis, label=wanted.title)
        self.set_range(axis, np.array(list(wanted.ticks)), wanted.high)


def _coordinates(dots: Sequence[Dot | Caption]) -> dict[str, Doubles]:
    return {"x": np.array([dot.x for dot in dots], float), "y": np.array([dot.y for dot in dots], float)}

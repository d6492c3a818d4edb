"""The live main chart, with its menu for the x axis and its zoom."""

from typing import Any

import ipywidgets
import numpy as np

from workbench._graph.store import Doubles
from workbench._views.palette import FITS_COLOR, NEUTRAL_COLOR, OVER_COLOR
from workbench._views.tuner.model.formatting import COST_TITLES, is_percentage
from workbench._views.tuner.model.state import TunerState
from workbench._views.tuner.model.trade_off import Axis, Dot, Scene
from workbench._views.tuner.widgets.charts import RunChart
from workbench._views.widget_tools import TEXT_COLOR, Label, Lines, Scatter, box, button, set_lines, styled, update

_MAX_ZOOM = 12


class TradeOffChart(RunChart):
    def __init__(self, state: TunerState) -> None:
        super().__init__("wb-frontier", "", "", "")
        self._state = state
        self._dots: dict[Any, list[Dot]] = {}
        update(self.guide, colors=[NEUTRAL_COLOR], line_style="dashed")
        self.limit = self.add(Lines, colors=[OVER_COLOR], stroke_width=1.5)
        self.planned = self.add(Lines, colors=[TEXT_COLOR], stroke_width=1, line_style="dotted")
        self.gaps = self.add(Lines, stroke_width=1)
        self.bars = self.add(Lines, stroke_width=2)
        self.rings = self.add(Scatter, default_size=190, fill=False, colors=[FITS_COLOR], apply_clip=False)
        self.above = self._add_dots("triangle-up")
        self.below = self._add_dots("triangle-down")
        self.finals = self._add_dots("circle")
        self.captions = self.add(Label, colors=[TEXT_COLOR], default_size=11, font_weight="normal", apply_clip=False)
        update(self.captions, align="start", x_offset=11)
        self.focus.stroke_width = 1.25
        if is_percentage(state.objective.chart_metric):
            self.y_axis.tick_format = ".4~p"

        costs = [(title, name) for name, title in COST_TITLES.items() if name in state.objective.costs]
        menu = ipywidgets.Dropdown(options=[("sparsity", "sparsity"), *costs], value=state.x_axis)
        self.x_menu = styled(menu, "wb-x-axis")
        self.x_menu.observe(lambda change: state.change(x_axis=change["new"]), "value")
        self.zoom_in = button("", "Zoom in on the best runs", lambda: self._zoom(1), icon="search-plus")
        self.zoom_out = button("", "Zoom out", lambda: self._zoom(-1), icon="search-minus")
        tools = [self.title, self.x_menu, styled(self.zoom_in, "wb-zoom-in"), styled(self.zoom_out, "wb-zoom-out")]
        self.widget.children = [box("wb-tools", tools), self.figure]
        self.set_title("Score against")

    def _add_dots(self, marker: str) -> Any:
        mark = self.add(Scatter, marker=marker, default_size=70, apply_clip=False)
        mark.on_element_click(lambda _, event: self._state.choose(self._dots[mark][event["data"]["index"]].entry))
        return mark

    def _zoom(self, times: int) -> None:
        self._state.change(zoom=min(max(self._state.zoom + times, -_MAX_ZOOM), _MAX_ZOOM))

    def draw(self, scene: Scene) -> None:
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
            update(mark, **_coordinates(dots), colors=[dot.entry.color for dot in dots] or [NEUTRAL_COLOR])
        update(self.rings, **_coordinates([dot for dot in scene.dots if dot.fits]))
        captions = [(dot.x, dot.y, dot.entry.label[:24]) for dot in scene.dots if dot.entry.is_fitted]
        if scene.limit is not None:
            captions.append((scene.limit, scene.y.low + 0.07 * (scene.y.high - scene.y.low), "budget"))
        xs, ys = np.reshape([caption[:2] for caption in captions], (-1, 2)).T
        update(self.captions, x=xs, y=ys, text=np.array([caption[2] for caption in captions], str))

    def draw_axes(self, scene: Scene) -> None:
        update(self.x_axis, tick_labels={str(round(at)): text for at, text in scene.x.ticks.items()})
        for axis, wanted in ((self.x_axis, scene.x), (self.y_axis, scene.y)):
            self._draw_axis(axis, wanted)

    def _draw_axis(self, axis: Any, wanted: Axis) -> None:
        update(axis, label=wanted.title)
        self.set_range(axis, np.array(list(wanted.ticks)), wanted.high)


def _coordinates(dots: list[Dot]) -> dict[str, Doubles]:
    return {"x": np.array([dot.x for dot in dots], float), "y": np.array([dot.y for dot in dots], float)}

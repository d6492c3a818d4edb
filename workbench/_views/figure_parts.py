"""Parts of matplotlib figures that keep their text readable. They act as the figure is drawn, at its final size."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rcParams
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import Locator, ScalarFormatter

from workbench._graph.store import Doubles
from workbench._views.chart_layout import place_labels

_CHARACTER_WIDTH = 0.64  # That of a digit, as a share of the font's size.


def text_width(axes: Axes, characters: float) -> float:
    """About how many pixels a tick label of so many characters takes."""
    points = FontProperties(size=rcParams["xtick.labelsize"]).get_size_in_points()
    return float(characters * _CHARACTER_WIDTH * points * axes.figure.dpi / 72)


class PlainNumbers(ScalarFormatter):
    """Tick labels such as 12,700. By default matplotlib would put 1e4 or +1.27e4 in a corner."""

    def __init__(self) -> None:
        super().__init__(useOffset=False, useMathText=False)
        self.set_powerlimits((-7, 12))

    def __call__(self, x: float, pos: int | None = None) -> str:
        return re.sub(r"(?<![.\d])\d{4,}", lambda digits: f"{int(digits[0]):,}", super().__call__(x, pos))


class SpacedTicks(Locator):
    """The ticks of another locator on an x axis, without those whose labels would touch the label before."""

    def __init__(self, axes: Axes, ticks: Locator) -> None:
        self._axes = axes
        self._ticks = ticks
        ticks.set_axis(axes.xaxis)

    def __call__(self) -> list[float]:
        axis = self._axes.xaxis
        low, high = sorted(axis.get_view_interval())
        slack = 1e-9 * (high - low)
        ticks = [float(tick) for tick in self._ticks() if low - slack <= tick <= high + slack]
        if not ticks:
            return []
        room = text_width(self._axes, 1 + max(map(len, axis.get_major_formatter().format_ticks(ticks))))
        pixels = self._axes.get_xaxis_transform().transform([(tick, 0) for tick in ticks])[:, 0]
        kept = [0]
        for index, pixel in enumerate(pixels):
            if abs(pixel - pixels[kept[-1]]) >= room:
                kept.append(index)
        return [ticks[index] for index in kept]

    def nonsingular(self, v0: float, v1: float) -> tuple[float, float]:
        return self._ticks.nonsingular(v0, v1)


class PointLabels(Artist):
    """Names beside points. None covers a point or another name, and one that finds no room is left out."""

    def __init__(self, axes: Axes, points: Doubles, names: Sequence[str]) -> None:
        """`names` are those of the first `points`. The other points are only kept clear."""
        super().__init__()
        self._panel = axes
        self._points = points
        style: dict[str, Any] = {"textcoords": "offset pixels", "fontsize": "small", "ha": "center", "va": "center"}
        self._labels = [
            axes.annotate(name, tuple(point), (0, 0), in_layout=False, annotation_clip=False, **style)
            for name, point in zip(names, points, strict=False)
        ]
        self.set_in_layout(False)
        axes.add_artist(self)

    def draw(self, renderer: RendererBase) -> None:
        """Move the labels. They have a higher z-order, so they are drawn after this."""
        for label in self._labels:
            label.set_visible(True)
        sizes = [label.get_window_extent(renderer).size for label in self._labels]
        pixels = self._panel.transData.transform(self._points)
        left, bottom, right, top = self._panel.bbox.extents
        places = place_labels(pixels, sizes, (left, bottom, right, top), gap=4 * self._panel.figure.dpi / 72)
        for label, pixel, place in zip(self._labels, pixels, places, strict=False):
            label.set_visible(place is not None)
            if place is not None:
                label.set_position(tuple(np.subtract(place, pixel)))

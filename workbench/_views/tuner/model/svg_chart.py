"""The main chart as an SVG picture. It is redrawn after every run, for which matplotlib would be far too slow."""

import html

import numpy as np

from workbench._graph.store import Doubles
from workbench._views.palette import FITS_COLOR, NEUTRAL_COLOR, OVER_COLOR
from workbench._views.tuner.model.run_list import Entry
from workbench._views.tuner.model.trade_off import Dot, Scene

WIDTH = 640
_HEIGHT = 320
_LEFT = 76
_RIGHT = WIDTH - 40
_TOP = 26
_BOTTOM = _HEIGHT - 46
_MAX_CAPTIONS = 8


class _Canvas:
    """Draws a scene's coordinates as SVG elements."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene

    def x(self, value: float) -> float:
        axis = self._scene.x
        return round(_LEFT + (value - axis.low) / (axis.high - axis.low) * (_RIGHT - _LEFT), 1)

    def y(self, value: float) -> float:
        axis = self._scene.y
        return round(_BOTTOM - (value - axis.low) / (axis.high - axis.low) * (_BOTTOM - _TOP), 1)

    def line(self, curve: Doubles | list[list[float]], color: str, style: str = 'fill="none"') -> str:
        points = " ".join(f"{self.x(x)},{self.y(y)}" for x, y in np.transpose(curve) if np.isfinite([x, y]).all())
        return f'<polyline points="{points}" stroke="{color}" clip-path="url(#plot)" {style}/>'

    def dot(self, dot: Dot, caption: str) -> str:
        x = self.x(dot.x)
        y = self.y(dot.y)
        color = dot.entry.color
        mark = f'<circle cx="{x}" cy="{y}" r="5" fill="{color}"/>'
        if dot.beyond:
            mark = f'<path d="M{x},{y - 7 * dot.beyond}l6,{11 * dot.beyond}h-12z" fill="{color}"/>'
        ring = f'<circle cx="{x}" cy="{y}" r="8" fill="none" stroke="{FITS_COLOR}" stroke-width="1.5"/>' * dot.fits
        side = 1 if x < _RIGHT - 7 * len(caption) else -1
        return (
            mark
            + ring
            + _text(x + 11 * side, y + (4 if dot.beyond > 0 else -4), caption, "start" if side > 0 else "end")
        )


def _text(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    legible = "".join(character for character in text if character.isprintable())  # XML forbids the others.
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" {style}>{html.escape(legible)}</text>' if text else ""


def svg_chart(scene: Scene, chosen: tuple[Entry, Doubles] | None) -> str:
    canvas = _Canvas(scene)
    parts = []
    x_range = [scene.x.low, scene.x.high]
    y_range = [scene.y.low, scene.y.high]
    for at, label in scene.x.ticks.items():
        parts += [canvas.line([[at, at], y_range], "#e4e4e4"), _text(canvas.x(at), _BOTTOM + 18, label)]
    for at, label in scene.y.ticks.items():
        parts += [canvas.line([x_range, [at, at]], "#e4e4e4"), _text(_LEFT - 10, canvas.y(at) + 4, label, "end")]
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 8, scene.x.title))
    parts.append(_text(-(_TOP + _BOTTOM) / 2, 15, scene.y.title, style='transform="rotate(-90)"'))
    for entry, (x, low, high) in scene.bands:
        outline = [[*x, *x[::-1]], [*low, *high[::-1]]]
        parts.append(canvas.line(outline, "none", f'fill="{entry.color}" fill-opacity="0.2"'))
    if scene.dense is not None:
        parts.append(canvas.line([x_range, [scene.dense] * 2], NEUTRAL_COLOR, 'stroke-dasharray="6 4"'))
    parts += [canvas.line(gap, NEUTRAL_COLOR) for gap in scene.gaps]
    if scene.limit is not None:
        parts.append(canvas.line([[scene.limit] * 2, y_range], OVER_COLOR, 'stroke-width="1.5"'))
        parts.append(_text(canvas.x(scene.limit) + 4, _BOTTOM - 6, "budget", "start", f'fill="{OVER_COLOR}"'))
    parts += [canvas.line(curve, entry.color) for entry, curve in [*scene.paths, *scene.bars, *filter(None, [chosen])]]
    for dot in scene.dots:
        is_named = len(scene.dots) <= _MAX_CAPTIONS or dot.entry.is_kept or (chosen and dot.entry is chosen[0])
        parts.append(canvas.dot(dot, dot.entry.label[:24] if is_named else ""))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{_HEIGHT}" font-family="sans-serif" '
        f'font-size="12" fill="#333"><rect width="100%" height="100%" fill="white"/><clipPath id="plot">'
        f'<rect x="{_LEFT - 1}" y="{_TOP - 1}" width="{_RIGHT - _LEFT + 2}" height="{_BOTTOM - _TOP + 2}"/></clipPath>'
        f"{''.join(parts)}</svg>"
    )

"""The main chart as a PNG picture, which is the only kind that an export's sanitizer keeps.

It is redrawn after every run, for which matplotlib would be far too slow. Its background is clear and its text is
grey, so that it suits a light and a dark page.
"""

import functools
import importlib.util
import io
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageColor, ImageDraw, ImageFont

from workbench._graph.store import Doubles
from workbench._views.palette import FITS_COLOR, NEUTRAL_COLOR, OVER_COLOR
from workbench._views.tuner.model.captions import CAPTION_GAP, place_captions
from workbench._views.tuner.model.run_list import Entry
from workbench._views.tuner.model.trade_off import Dot, Scene

WIDTH = 640
_HEIGHT = 300
_SCALE = 2
"""The picture's pixels for one on the page. The browser smooths the edges as it scales the picture down."""
_LEFT = 84
_RIGHT = WIDTH - 28
_TOP = 16
_BOTTOM = _HEIGHT - 46
_FONT_SIZE = 12
_TEXT_COLOR = "#808080"
_GRID_COLOR = "#80808040"


@functools.cache
def _font() -> ImageFont.FreeTypeFont:
    """Matplotlib's font, which has far more alphabets than Pillow's. Importing matplotlib would take a while."""
    package = importlib.util.find_spec("matplotlib")
    assert package is not None
    path = Path(str(package.origin)).parent / "mpl-data" / "fonts" / "ttf" / "DejaVuSans.ttf"
    return ImageFont.truetype(str(path), _FONT_SIZE * _SCALE)


class _Canvas:
    """A picture with a palette, which compresses several times faster than one in full colour."""

    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self._palette = {(0, 0, 0, 0): 0}
        self._image = Image.new("P", (WIDTH * _SCALE, _HEIGHT * _SCALE))
        self._draw = ImageDraw.Draw(self._image)

    def _ink(self, color: str) -> int:
        red, green, blue, *alpha = ImageColor.getrgb(color)
        return self._palette.setdefault((red, green, blue, alpha[0] if alpha else 255), len(self._palette))

    def at(self, x: float, y: float) -> tuple[float, float]:
        """Where a point of the scene lies on the page."""
        across = (x - self._scene.x.low) / (self._scene.x.high - self._scene.x.low)
        up = (y - self._scene.y.low) / (self._scene.y.high - self._scene.y.low)
        return _LEFT + across * (_RIGHT - _LEFT), _BOTTOM - up * (_BOTTOM - _TOP)

    def _pixels(self, curve: ArrayLike) -> list[float]:
        points = np.reshape([self.at(x, y) for x, y in np.transpose(curve) if np.isfinite([x, y]).all()], -1)
        return list(
            np.clip(points * _SCALE, -1e5, 1e5)
        )  # Pillow visits each pixel of a line, also outside the picture.

    def line(self, curve: ArrayLike, color: str, width: float = 1) -> None:
        self._draw.line(self._pixels(curve), self._ink(color), round(width * _SCALE))

    def area(self, outline: ArrayLike, color: str) -> None:
        if len(pixels := self._pixels(outline)) >= 6:
            self._draw.polygon(pixels, self._ink(color))

    def clear_margins(self) -> None:
        plot = tuple(edge * _SCALE for edge in (_LEFT - 1, _TOP - 1, _RIGHT + 1, _BOTTOM + 1))
        kept = self._image.crop((plot[0], plot[1], plot[2], plot[3]))
        self._image.paste(0, (0, 0, *self._image.size))
        self._image.paste(kept, (plot[0], plot[1]))

    def dot(self, dot: Dot) -> None:
        x, y = (place * _SCALE for place in self.at(dot.x, dot.y))
        ink = self._ink(dot.entry.color)

        def around(radius: float) -> list[float]:
            return [x - radius * _SCALE, y - radius * _SCALE, x + radius * _SCALE, y + radius * _SCALE]

        if dot.beyond:
            self._draw.regular_polygon((x, y, 7 * _SCALE), 3, 180 * (dot.beyond < 0), ink)
        else:
            self._draw.ellipse(around(5), ink)
        if dot.fits:
            self._draw.ellipse(around(8.5), outline=self._ink(FITS_COLOR), width=3)
        if dot is self._scene.chosen:
            self._draw.rectangle(around(10.5), outline=self._ink(_TEXT_COLOR), width=_SCALE)

    def text(self, x: float, y: float, text: str, anchor: str) -> None:
        legible = "".join(character for character in text if character.isprintable())
        self._draw.text((x * _SCALE, y * _SCALE), legible, self._ink(_TEXT_COLOR), _font(), anchor)

    def upright_text(self, text: str) -> None:
        """Write along the left edge."""
        strip = Image.new("1", ((_TOP + _BOTTOM) * _SCALE, 2 * _FONT_SIZE * _SCALE))
        ImageDraw.Draw(strip).text((strip.width / 2, strip.height / 2), text.replace("\n", " "), 1, _font(), "mm")
        self._image.paste(self._ink(_TEXT_COLOR), (0, 0), strip.transpose(Image.Transpose.ROTATE_90))

    def png(self) -> bytes:
        self._image.putpalette([part for color in self._palette for part in color], "RGBA")
        content = io.BytesIO()
        self._image.save(content, "PNG", compress_level=3)
        return content.getvalue()


def png_chart(scene: Scene, chosen: tuple[Entry, Doubles] | None) -> bytes:
    """The scene with the chosen run's path, to be shown `WIDTH` pixels wide."""
    canvas = _Canvas(scene)
    _draw_lines(canvas, scene, chosen)
    canvas.clear_margins()
    for x, label in scene.x.ticks.items():
        canvas.text(canvas.at(x, 0)[0], _BOTTOM + 18, label, "mm")
    for y, label in scene.y.ticks.items():
        canvas.text(_LEFT - 14, canvas.at(0, y)[1], label, "rm")
    canvas.text((_LEFT + _RIGHT) / 2, _HEIGHT - 10, scene.x.title, "mm")
    canvas.upright_text(scene.y.title)
    for dot in scene.dots:
        canvas.dot(dot)
    for caption in place_captions(scene, _RIGHT - _LEFT, _BOTTOM - _TOP, _FONT_SIZE):
        x, y = canvas.at(caption.x, caption.y)
        canvas.text(x + CAPTION_GAP * caption.side, y, caption.text, "lm" if caption.side > 0 else "rm")
    return canvas.png()


def _draw_lines(canvas: _Canvas, scene: Scene, chosen: tuple[Entry, Doubles] | None) -> None:
    x_range = [scene.x.low, scene.x.high]
    y_range = [scene.y.low, scene.y.high]
    for at in scene.x.ticks:
        canvas.line([[at, at], y_range], _GRID_COLOR)
    for at in scene.y.ticks:
        canvas.line([x_range, [at, at]], _GRID_COLOR)
    for entry, (x, low, high) in scene.bands:
        canvas.area([[*x, *x[::-1]], [*low, *high[::-1]]], f"{entry.color}33")
    if scene.dense is not None:
        for dash in np.linspace(scene.x.low, scene.x.high, 100).reshape(-1, 2):
            canvas.line([dash, np.full(2, scene.dense)], NEUTRAL_COLOR)
    for gap in scene.gaps:
        canvas.line(gap, NEUTRAL_COLOR)
    if scene.limit is not None:
        canvas.line([[scene.limit] * 2, y_range], OVER_COLOR, 1.5)
    for entry, curve in [*scene.paths, *scene.bars, *filter(None, [chosen])]:
        canvas.line(curve, entry.color)

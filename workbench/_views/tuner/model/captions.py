"""Places the words on the main chart so that none lies on another, on a dot or outside the plot."""

import itertools
import unicodedata
from typing import NamedTuple

from workbench._views.tuner.model.trade_off import Scene

CAPTION_GAP = 14
"""The pixels between a caption and the point that it names."""
_DOT_RADIUS = 8
_SHIFTS = (0.6, -0.6, 1.1, -1.1, 1.7, -1.7)
_MOST_CHARACTERS = 24
_MOST_PLAIN_RUNS = 8
"""With more dots than this, a run has a caption only if it is chosen or the user has shown interest in it."""
# Upper bounds on the characters' widths in common sans-serif fonts, as shares of the font size.
_WIDTHS = dict.fromkeys(" !'(),-./:;Ifijlrt", 0.42) | dict.fromkeys("%@MWmw", 1.0)


class Caption(NamedTuple):
    """A text whose middle is at the height `y`. It lies to the right of `x` if `side` is 1, and to the left if -1."""

    x: float
    y: float
    text: str
    side: int


class _Box(NamedTuple):
    left: float
    right: float
    bottom: float
    top: float

    def overlaps(self, other: "_Box") -> bool:
        return (
            self.left < other.right and other.left < self.right and self.bottom < other.top and other.bottom < self.top
        )


def text_width(text: str, font_size: float) -> float:
    """A generous estimate of a text's width in pixels, since only the browser knows the font."""
    return font_size * sum(map(_character_width, text))


def _character_width(character: str) -> float:
    if unicodedata.east_asian_width(character) in "WF":
        return 1.25
    return _WIDTHS.get(character, 0.79 if character.isupper() or not character.isascii() else 0.64)


def place_captions(scene: Scene, width: float, height: float, font_size: float) -> list[Caption]:
    """The captions that have room on a plot of so many pixels. They also have room on any wider plot.

    The most important are placed first. A caption without a free place beside its point is left out.
    """
    x_scale = width / (scene.x.high - scene.x.low)
    y_scale = height / (scene.y.high - scene.y.low)
    line = 1.25 * font_size
    centres = [((dot.x - scene.x.low) * x_scale, (dot.y - scene.y.low) * y_scale) for dot in scene.dots]
    # Each box starts at its own point, and dots have no width, so that a wider plot cannot bring two together.
    taken = [_Box(x, x, y - _DOT_RADIUS, y + _DOT_RADIUS) for x, y in centres]
    upright = ((x - scene.x.low) * x_scale for x in (scene.limit, scene.planned) if x is not None)
    limits = [_Box(x, x, 0, height) for x in upright]
    captions = []
    for x, y, text, shifts in _wanted(scene):
        # A fitted model lies close to the budget's line, and crossing that is better than having no caption.
        for avoided, shift, side in itertools.product((limits, []), shifts, (1, -1)):
            start = (x - scene.x.low) * x_scale
            left, right = sorted((start, start + side * (CAPTION_GAP + text_width(text, font_size) + _DOT_RADIUS)))
            middle = (y - scene.y.low) * y_scale + shift * line
            box = _Box(left, right, middle - line / 2, middle + line / 2)
            is_inside = left >= 0 and right <= width and box.bottom >= 0 and middle <= height
            if is_inside and not any(map(box.overlaps, [*taken, *avoided])):
                taken.append(box)
                captions.append(Caption(x, scene.y.low + middle / y_scale, text, side))
                break
    return captions


def _wanted(scene: Scene) -> list[tuple[float, float, str, tuple[float, ...]]]:
    """Each caption's point and text, and the heights to try for it, in lines above the point."""
    lines = ((scene.limit, "budget"), (scene.planned, "forecast"))
    wanted: list[tuple[float, float, str, tuple[float, ...]]]
    wanted = [(x, scene.y.low, text, (0.7, 1.8, 2.9, 4.0)) for x, text in lines if x is not None]
    is_crowded = len(scene.dots) > _MOST_PLAIN_RUNS
    named = [dot for dot in scene.dots if dot is scene.chosen or dot.entry.is_kept or not is_crowded]
    for dot in sorted(named, key=lambda dot: (dot is not scene.chosen, not dot.entry.is_kept, -dot.entry.number)):
        label = dot.entry.label
        text = label if len(label) <= _MOST_CHARACTERS else f"{label[: _MOST_CHARACTERS - 1]}\N{HORIZONTAL ELLIPSIS}"
        is_on_a_line = not dot.entry.number or dot.entry.is_fitted
        wanted.append((dot.x, dot.y, text, _SHIFTS if is_on_a_line else (0, *_SHIFTS)))
    return wanted

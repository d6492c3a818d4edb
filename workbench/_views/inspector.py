"""The Inspector: one layer of a run at a time, with its mask, its weights, its sparsity over time and its cost."""

import base64
import html
import io
import math
from typing import Any

import ipywidgets
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from workbench._graph.store import Buffer, Doubles
from workbench._runs.experiment import Run, record_of
from workbench._views.palette import NEUTRAL_COLOR, SERIES_COLORS
from workbench._views.saved_output import SavedOutput, html_output
from workbench._views.ticks import round_ticks
from workbench._views.widget_tools import (
    Chart,
    Lines,
    bar_list,
    box,
    mime_bundle,
    panel,
    set_lines,
    styled,
)

_COLOR = SERIES_COLORS[0]
_MAX_PIXELS = (176, 280)  # The least room that the mask has on the page.
_BINS = 60


class Inspector:
    """A notebook widget that shows what a run did to each layer.

    To show it, make it the last line of a cell, and pick a layer in its menu. It shows:

    - The layer's mask, with a row for each output and a column for each input. For a convolution, there is a column
      for each kernel position and input channel. With regrowth, it also says how often the mask has moved.
    - The histogram of the layer's surviving weights.
    - The layer's sparsity after each superbatch.
    - The layer's share of the network's multiplies, or of its live weights where the multiplies are not known.

    A saved notebook keeps a table of the layers, which takes the widget's place where there is no kernel.

    Args:
        run: The run, which is shown as it is when the Inspector is made. It may have been loaded without its data.

    Raises:
        TypeError: If `run` is not a `Run`.
    """

    def __init__(self, run: Run) -> None:
        if not isinstance(run, Run):
            raise TypeError(f"run ({run!r:.60}) must be a Run, such as experiment.run() or one of tuner.runs")
        record = record_of(run)
        self._history = run.layer_history
        self._params = record.latest.state.params
        self._alive = record.setup.alive(self._params)
        costs = record.setup.backend.costs(self._params)
        self._multiplies = dict.fromkeys(self._alive, 0) | costs.multiplies if costs else None
        names = list(self._alive)
        pruner = record.setup.pruner
        self._regrowth = {}
        if pruner is not None and pruner.regrowth is not None:
            self._regrowth = dict.fromkeys(pruner.layers, pruner.regrowth.describe(record.latest.log.step))

        self._layer = styled(ipywidgets.Dropdown(options=names, description="layer"), "wb-layer-menu")
        self._facts = ipywidgets.HTML()
        self._shares = ipywidgets.HTML()
        self._mask = styled(ipywidgets.HTML(), "wb-mask")
        self._weights = Chart("wb-weights", "Surviving weights", "weight", "count")
        self._histogram = self._weights.add(
            Lines, colors=[_COLOR], fill="inside", fill_colors=[_COLOR], fill_opacities=[0.6], stroke_width=1
        )
        timeline = Chart("wb-timeline", "Sparsity over time", "superbatch", "sparsity")
        timeline.set_title("Sparsity over time", "other layers in grey")
        superbatches = run.experiment.steps.superbatches
        timeline.set_range(timeline.x_axis, round_ticks(0, superbatches, whole=True), superbatches)
        timeline.set_range(timeline.y_axis, np.linspace(0, 1, 5))
        timeline.y_axis.tick_format = ".0%"
        others = timeline.add(Lines, colors=[NEUTRAL_COLOR], stroke_width=1)
        set_lines(others, [self._sparsity_curve(name) for name in names])
        self._sparsity = timeline.add(Lines, colors=[_COLOR], marker="circle", marker_size=24, apply_clip=False)

        parts = box("wb-inspector", [self._mask, self._weights.widget, timeline.widget, self._shares])
        self._widget = panel([box("wb-row", [self._layer, self._facts]), parts])
        self._layer.observe(lambda change: self._draw(change["new"]), "value")
        self._draw(names[0])

    def _sparsity_curve(self, name: str) -> Doubles:
        rows = self._history[self._history["layer"] == name]
        return np.array([rows["superbatch"], rows["sparsity"]], dtype=float)

    def _draw(self, name: str) -> None:
        store = self._params[name]
        alive = self._alive[name]
        counts = self._multiplies or self._alive
        mask = store[Buffer.MASK]
        total = max(1, sum(counts.values()))
        shares = {layer: count / total for layer, count in counts.items()}
        facts = f"{alive:,} of {mask.size:,} weights alive ({1 - alive / mask.size:.1%} sparse)"
        if self._multiplies:
            facts += f", {self._multiplies[name]:,} multiplies a sample ({shares[name]:.1%} of the network's)"
        if name in self._regrowth and alive < mask.size:
            facts += f"<br>{self._regrowth[name]}"
        self._facts.value = facts
        self._mask.value = _mask_html(name, mask.reshape(len(mask), -1))
        title = f"Share of the {'multiplies' if self._multiplies else 'live weights'}"
        self._shares.value = bar_list(title, shares, _COLOR, faint_except=name)
        set_lines(self._sparsity, [self._sparsity_curve(name)])
        self._draw_histogram(store[Buffer.WEIGHTS][mask].astype(float))

    def _draw_histogram(self, weights: Doubles) -> None:
        largest = np.abs(weights).max(initial=0) or 1.0
        ticks = round_ticks(-largest, largest, most=6)
        counts, edges = np.histogram(weights, _BINS, (-largest, largest))
        self._weights.set_range(self._weights.x_axis, ticks)
        self._weights.set_range(self._weights.y_axis, round_ticks(0, counts.max(), whole=True))
        set_lines(self._histogram, [np.array([np.repeat(edges, 2), [0, *np.repeat(counts, 2), 0]])])

    def __repr__(self) -> str:
        return "Inspector (interactive while the notebook runs)"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return mime_bundle(self._widget, repr(self))

    def _ipython_display_(self) -> None:
        SavedOutput().display(self._widget, repr(self), [html_output(self._table_html())])

    def _table_html(self) -> str:
        rows = [[f"<b>{title}</b>" for title in ("layer", "weights", "alive", "sparsity", "multiplies")]]
        for name, alive in self._alive.items():
            size = self._params[name][Buffer.MASK].size
            multiplies = f"{self._multiplies[name]:,}" if self._multiplies else "not known"
            rows.append([html.escape(name), f"{size:,}", f"{alive:,}", f"{1 - alive / size:.1%}", multiplies])
        lines = ("".join(f"<td>{cell}</td>" for cell in row) for row in rows)
        return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _mask_html(name: str, mask: NDArray[np.bool_]) -> str:
    """The mask as an image. A pixel is one weight, or in a large layer a block, shaded by how many are alive."""
    rows, columns = (math.ceil(size / most) for size, most in zip(mask.shape, _MAX_PIXELS, strict=True))
    density = np.asarray(Image.fromarray(mask.astype(np.float32)).reduce((columns, rows)))
    picture = Image.new("RGBA", density.shape[::-1], _COLOR)
    # The square root keeps a lone survivor in a large block visible.
    picture.putalpha(Image.fromarray(np.round(255 * np.sqrt(density)).astype(np.uint8)))
    png = io.BytesIO()
    picture.save(png, "PNG")
    encoded = base64.b64encode(png.getvalue()).decode()
    hint = "blue is alive" + ("" if rows == columns == 1 else f"; a pixel is {rows}x{columns} weights")
    return (
        f'<div class="wb-title">Mask <span>{hint}</span></div><figure><span>{len(mask):,} outputs</span>'
        f'<img alt="Mask of {html.escape(name)}" src="data:image/png;base64,{encoded}">'
        f"<span>{mask.shape[1]:,} inputs</span></figure>"
    )

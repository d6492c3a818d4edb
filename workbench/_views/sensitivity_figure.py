"""The figure of which layers can take pruning."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from workbench._graph.store import Doubles
from workbench._views.figures import one_panel, plain, shortened

_WHITE_TEXT_ABOVE = 0.55


def plot_sensitivity(
    title: str, cells: pd.DataFrame, harms: Doubles, unpruned: float, sizes: Mapping[str, int], ax: Axes | None
) -> Figure:
    """Draw a grid with the texts in `cells`, each shaded by its harm."""
    texts = cells.to_numpy(str)
    rows, columns = texts.shape
    layers = [f"{shortened(layer)} ({sizes[layer]:,})" for layer in cells.index]
    cell_width = max(0.8, 0.085 * max(map(len, texts.flat)))
    width = 0.8 + 0.09 * max(map(len, layers)) + max(cell_width * columns, 0.085 * len(title))
    figure, axes = one_panel(ax, size=(width, 1.3 + 0.34 * rows))
    harms = np.nan_to_num(harms).clip(min=0)
    shades = PowerNorm(0.5, 0, max(harms.max(), 0.02 * abs(np.nan_to_num(unpruned)), 1e-12))
    axes.imshow(harms, cmap="OrRd", norm=shades, aspect="auto")
    for (row, position), text in np.ndenumerate(texts):
        color = "white" if shades(harms[row, position]) > _WHITE_TEXT_ABOVE else "black"
        axes.text(position, row, text, color=color, ha="center", va="center", fontsize="small")
    axes.set_xticks(range(columns), cells.columns)
    axes.set_yticks(range(rows), layers)
    axes.set(xlabel="sparsity of that layer alone", ylabel="layer (weights)")
    axes.grid(False)
    axes.set_title(plain(title), loc="left", fontsize="medium")
    return figure

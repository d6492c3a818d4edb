"""The figure of which layers can take pruning."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from workbench._network.metrics import is_share, title_of
from workbench._studies.statistics import as_loss
from workbench._views.figures import one_panel, shortened

_WHITE_TEXT_ABOVE = 0.55


def plot_sensitivity(
    changes: pd.DataFrame, column: str, unpruned: float, sizes: Mapping[str, int], ax: Axes | None
) -> Figure:
    name = column.removeprefix("val_")
    values = changes.to_numpy(float)
    figure, axes = one_panel(ax, size=(3.5 + 0.8 * values.shape[1], 1.3 + 0.34 * len(values)))
    harms = np.nan_to_num(as_loss(column, values)).clip(min=0)
    shades = PowerNorm(0.5, 0, max(harms.max(), 0.02 * abs(np.nan_to_num(unpruned)), 1e-12))
    axes.imshow(harms, cmap="OrRd", norm=shades, aspect="auto")
    for (row, position), value in np.ndenumerate(values):
        text = f"{100 * value:+.1f}" if is_share(name) else f"{value:+.2g}"
        color = "white" if shades(harms[row, position]) > _WHITE_TEXT_ABOVE else "black"
        axes.text(position, row, text, color=color, ha="center", va="center", fontsize="small")
    axes.set_xticks(range(values.shape[1]), [f"{100 * sparsity:g}%" for sparsity in changes.columns.to_numpy(float)])
    axes.set_yticks(range(len(values)), [f"{shortened(layer)} ({sizes[layer]:,})" for layer in changes.index])
    axes.set(xlabel="sparsity of that layer alone", ylabel="layer (weights)")
    axes.grid(False)
    start = f"in points, from {unpruned:.1%}" if is_share(name) else f"from {unpruned:.3g}"
    axes.set_title(f"Change in {shortened(title_of(name))}, {start}", loc="left", fontsize="medium")
    return figure

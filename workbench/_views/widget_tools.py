"""What the Tuner and the Inspector share: display, disposal, the style sheet, and a chart with round ticks."""

import html
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import Any

import ipywidgets
import numpy as np
from numpy.typing import NDArray

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # bqplot declares its traits in an old style.
    import bqplot

Label = bqplot.Label
Lines = bqplot.Lines
Scatter = bqplot.Scatter
Tooltip = bqplot.Tooltip
# The theme's text colour. ipywidgets 7 refuses CSS variables, and gets a grey that shows on light and dark pages.
TEXT_COLOR = "#666666" if ipywidgets.__version__.startswith("7.") else "var(--jp-ui-font-color1)"
_NUMBER_FORMATS = (",.6~g", ".4~s")  # Large numbers would lie on their axis's name.
_LINKS = ("layout", "style")


def in_colab() -> bool:
    return "google.colab" in sys.modules


def panel(children: Sequence[Any]) -> Any:
    """The outermost box of a widget, with the style sheet inside."""
    if in_colab():
        from google.colab import output

        output.enable_custom_widget_manager()  # Without it Colab draws no bqplot chart.
    folder = resources.files("workbench._views")
    sheet = "".join(folder.joinpath(name).read_text(encoding="utf-8") for name in ("widgets.css", "saved_output.css"))
    return box("wb-panel", [styled(ipywidgets.HTML(f"<style>{sheet}</style>"), "wb-sheet"), *children])


def box(css_class: str, children: Sequence[Any]) -> Any:
    return styled(ipywidgets.Box(list(children)), css_class)


def styled(widget: Any, css_classes: str) -> Any:
    for css_class in css_classes.split():
        widget.add_class(css_class)
    return widget


def show(widget: Any, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def button(description: str, tooltip: str, action: Callable[[], None], **options: Any) -> Any:
    widget = ipywidgets.Button(description=description, tooltip=tooltip, **options)
    widget.on_click(lambda _: action())
    return widget


class Fold:
    """A collapsible section, whose `content` shows only while `toggle` is down."""

    def __init__(self, title: str, children: Sequence[Any]) -> None:
        self.toggle = styled(ipywidgets.ToggleButton(description=title), "wb-fold")
        self.content = box("wb-column", children)
        self.toggle.observe(lambda change: self._draw(change["new"]), "value")
        self._draw(False)

    def _draw(self, is_open: bool) -> None:
        self.toggle.icon = "caret-down" if is_open else "caret-right"
        show(self.content, is_open)


def mime_bundle(widget: Any, text: str) -> dict[str, Any]:
    """How a notebook shows `widget`. `text` is what a saved notebook keeps, so it should not vary."""
    if widget.comm is None:
        return {"text/plain": text}
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return {"text/plain": text, "application/vnd.jupyter.widget-view+json": view}


def unlinked(widget_class: Any, *arguments: Any, **options: Any) -> Any:
    """A widget that has no layout or style widget, unless one is given. Use it for any that a background job makes.

    A page that is being reloaded does not know the earlier widgets yet. It waits two seconds for each new widget that
    refers to one, and meanwhile handles no other message, so it never gets the rest of the panel.
    """
    keys = [key for key in widget_class.class_trait_names(sync=True) if key in options or key not in _LINKS]
    return widget_class(*arguments, keys=keys, **options)


def widgets_in(value: Any, *, but: Sequence[Any] = ()) -> list[Any]:
    """An open widget and all that it holds, each once."""
    found: dict[Any, None] = {}
    waiting = [value]
    while waiting:
        part = waiting.pop()
        if isinstance(part, list | tuple | dict):
            waiting += part.values() if isinstance(part, dict) else part
        elif isinstance(part, ipywidgets.Widget) and part.comm is not None and part not in found and part not in but:
            found[part] = None
            waiting += [getattr(part, key) for key in part.keys]
    return list(found)


def close_all(value: Any, *, but: Sequence[Any] = ()) -> None:
    """Close a widget and all that it holds: ipywidgets keeps each one alive until then."""
    for widget in widgets_in(value, but=but):
        widget.close()


def bar_list(title: str, shares: Mapping[str, float], color: str, *, faint_except: str | None = None) -> str:
    """HTML with a bar for each name. Unlike a chart's axis, it copes with many long names."""
    opacities = {name: 1 if faint_except in (None, name) else 0.35 for name in shares}
    rows = "".join(
        f'<span title="{html.escape(name)}"><bdi>{html.escape(name)}</bdi></span><span class="wb-track">'
        f'<span style="width: {share:.1%}; background: {color}; opacity: {opacities[name]}">'
        f"</span></span><span>{share:.1%}</span>"
        for name, share in shares.items()
    )
    return f'<div class="wb-title mathjax_ignore">{html.escape(title)}</div><div class="wb-bars">{rows}</div>'


class Chart:
    """A titled bqplot figure whose ranges the caller sets, so that a frame redraws only the mark that changed."""

    def __init__(self, css_class: str, title: str, x_label: str, y_label: str, *, log_y: bool = False) -> None:
        self._scales = {
            "x": bqplot.LinearScale(min=0, max=1, allow_padding=False),
            "y": (bqplot.LogScale if log_y else bqplot.LinearScale)(min=0.1, max=1, allow_padding=False),
        }
        self.x_axis = bqplot.Axis(
            scale=self._scales["x"], label=x_label, label_offset="33px", tick_format=_NUMBER_FORMATS[0]
        )
        self.y_axis = bqplot.Axis(
            scale=self._scales["y"], label=y_label, label_offset="48px", tick_format=_NUMBER_FORMATS[0], side="left"
        )
        self.y_axis.orientation = "vertical"  # bqplot 0.12 needs it, and 0.13 warns of it as an argument.
        self.figure = bqplot.Figure(
            axes=[self.x_axis, self.y_axis],
            fig_margin={"top": 12, "bottom": 40, "left": 64, "right": 22},
            padding_y=0,
            layout=ipywidgets.Layout(width="auto", height="210px", min_width="0"),
        )
        self.title = ipywidgets.HTML()
        self.set_title(title)
        self.widget = box(f"wb-chart {css_class}", [self.title, self.figure])

    def set_title(self, title: str, hint: str = "") -> None:
        self.title.value = f'<div class="wb-title">{html.escape(title)} <span>{html.escape(hint)}</span></div>'

    def add(self, mark_class: Any, **options: Any) -> Any:
        mark = mark_class(scales=self._scales, **options)
        self.figure.marks = [*self.figure.marks, mark]
        return mark

    @staticmethod
    def set_range(axis: Any, ticks: NDArray[Any], high: float | None = None) -> None:
        """Make an axis span the ticks, or end at `high` and leave out the ticks beyond it."""
        high = float(ticks[-1] if high is None else high)
        with axis.scale.hold_sync():
            axis.scale.min = float(ticks[0])
            axis.scale.max = high
        is_plain = axis.tick_format in _NUMBER_FORMATS
        tick_format = _NUMBER_FORMATS[high >= 1e4] if is_plain else axis.tick_format
        update(axis, tick_values=ticks[ticks <= high].astype(float), tick_format=tick_format)


def update(widget: Any, **values: Any) -> None:
    """Send in one message those of the values that differ. Left to itself, traitlets resends equal arrays."""
    with widget.hold_sync():
        for name, value in values.items():
            if not np.array_equal(getattr(widget, name), value):
                setattr(widget, name, value)


def set_lines(mark: Any, curves: Sequence[NDArray[np.float64]], **styles: Sequence[Any]) -> None:
    """Make one Lines mark draw these (2, n) curves, each with its entry of every style list."""
    finite = [curve[:, np.isfinite(curve).all(axis=0)] for curve in curves]
    drawn = [index for index, curve in enumerate(finite) if curve.size]
    if not drawn:
        update(mark, x=np.empty(0), y=np.empty(0))
        return
    # bqplot wants rows of one length, and mistakes a single point for a scalar.
    length = max(2, *(finite[index].shape[1] for index in drawn))
    padded = [np.pad(finite[index], [(0, 0), (0, length - finite[index].shape[1])], mode="edge") for index in drawn]
    x, y = np.stack(padded, axis=1).squeeze()
    update(mark, x=x, y=y, **{name: [values[index] for index in drawn] for name, values in styles.items()})

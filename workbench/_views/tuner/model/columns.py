"""What the table of runs says: as a DataFrame, and as the cells that the panel and the findings show."""

from __future__ import annotations

import html
import math
from typing import Any, NamedTuple

from workbench._device.budget import TIMES, cost_types
from workbench._extras import pd
from workbench._quant.bits import precision_in_words
from workbench._runs.experiment import record_of
from workbench._studies.shrink.verdict import widths_of
from workbench._studies.statistics import as_loss
from workbench._views.tuner.model.formatting import (
    COST_TITLES,
    MISSING,
    change_text,
    count_text,
    is_percentage,
    plus_minus_text,
    score_text,
    score_title,
)
from workbench._views.tuner.model.objective import Objective
from workbench._views.tuner.model.run_list import Entry
from workbench._views.tuner.model.settings import CONTROLS, Settings, describe, option_name
from workbench._views.tuner.model.state import TunerState


class Cell(NamedTuple):
    text: str
    small: str = ""
    """A second line, in small print."""
    exact: str = ""
    """The unrounded number, for a tooltip."""
    is_over: bool = False
    """Whether it exceeds the budget."""


def _sort_key(name: str, metrics: dict[str, float]) -> float:
    return math.inf if math.isnan(value := metrics.get(name, math.nan)) else as_loss(name, value)


def sorted_entries(state: TunerState, entries: list[Entry]) -> list[Entry]:
    """The baseline, and then the other runs with the best or the newest first."""
    name = state.objective.sort_columns.get(state.order, "")
    return sorted(entries, key=lambda entry: (entry.number > 0, _sort_key(name, entry.metrics), -entry.number))


def _score_columns(objective: Objective) -> list[str]:
    """The scores that have a column of their own. The others go under a run's settings, since there may be many."""
    return [name for name in objective.scores if name in ("val_loss", "val_accuracy", objective.metric)]


def _cost_columns(objective: Objective) -> list[str]:
    """The costs that have a column. A narrow panel has room for the best measure of time, and any that is limited."""
    hidden = set([name for name in (*TIMES, "multiplies") if name in objective.costs][1:]) - objective.limits.keys()
    return [name for name in COST_TITLES if name in objective.costs and name not in hidden]


def headings(objective: Objective) -> list[str]:
    costs = [COST_TITLES[name] for name in _cost_columns(objective)]
    return ["sparsity", *map(score_title, _score_columns(objective)), "vs dense", *costs]


def widths(objective: Objective) -> list[int]:
    """The columns' widths in pixels. A score's column has room for an interval."""
    scores = [68 if is_percentage(name) else 78 for name in _score_columns(objective)]
    costs = [{"milliseconds": 68, "multiplies": 76, "instructions": 88}.get(it, 58) for it in _cost_columns(objective)]
    return [56, *scores, 68, *costs]


def _versus_dense(state: TunerState, entry: Entry) -> float:
    name = state.objective.comparison_metric
    dense = state.runs.dense
    if entry.fit is not None:
        return entry.metrics.get(name, math.nan) - entry.fit.original.get(name, math.nan)
    if dense is None or entry is dense:
        return math.nan
    return entry.metrics.get(name, math.nan) - dense.metrics.get(name, math.nan)


def cells(state: TunerState, entry: Entry) -> list[Cell]:
    objective = state.objective
    metrics = entry.metrics
    if not metrics:
        return [Cell(MISSING)] * len(headings(objective))
    scores = []
    for name in _score_columns(objective):
        band = entry.repeats.band(name) if entry.repeats else None
        scores.append(
            Cell(score_text(name, metrics[name]), "" if band is None else plus_minus_text(name, *band[1:, -1]))
        )
    costs = [
        Cell(
            count_text(name, count),
            exact=_exact_text(name, count),
            is_over=count > objective.limits.get(name, math.inf),
        )
        if (count := metrics.get(name)) is not None
        else Cell(MISSING)
        for name in _cost_columns(objective)
    ]
    change = Cell(change_text(objective.comparison_metric, _versus_dense(state, entry)))
    return [Cell(f"{metrics['sparsity']:.1%}"), *scores, change, *costs]


def tooltip_text(state: TunerState, entry: Entry) -> str:
    """A run's row as lines of plain text, for its dot on the main chart."""
    figures = zip(headings(state.objective), cells(state, entry), strict=True)
    lines = [
        f"{title}: {cell.text}{' (over the budget)' * cell.is_over}" for title, cell in figures if cell.text != MISSING
    ]
    return "\n".join([entry.label, settings_text(entry), *lines])


def _exact_text(name: str, count: float) -> str:
    return f"{count:,.6g} ms" if name == "milliseconds" else f"{count:,.0f}"


def settings_text(entry: Entry) -> str:
    if not entry.is_fitted:
        return describe(entry.pruning)
    graph = record_of(entry.run).setup.backend.channel_graph
    sizes = widths_of(graph) if graph else ""
    shape = f"from widths {sizes}" if sizes else "with widths of its own"
    if entry.pruning is None:
        return f"{shape}, no pruning"
    # The schedule's own sparsity is that of the pruned layers alone, and would contradict the row's.
    return f"{shape}, pruned by {'channel' if entry.pruning.pattern == 'channel' else 'weight'}"


def settings_html(state: TunerState, entry: Entry) -> str:
    """All the words of a run's row."""
    return summary_html(state, entry) + footnotes_html(state, entry)


def summary_html(state: TunerState, entry: Entry) -> str:
    """A run's settings, and whether it has finished and fits."""
    record = record_of(entry.run)
    text = html.escape(settings_text(entry))
    if record.provenance.other_choice is not None:
        text += f" <b>(another release's {record.provenance.other_choice} rule)</b>"
    if not entry.metrics:
        status = "training" if entry.result is None else f"{entry.run.status} at step {entry.run.step}"
        return f"{text} <b>({status})</b>"
    return f'<b class="wb-fits">\N{CHECK MARK} fits:</b> {text}' if state.objective.fits(entry.metrics) else text


def footnotes_html(state: TunerState, entry: Entry) -> str:
    """A run's scores that have no column, and how its figures were measured if that is not the usual way."""
    objective = state.objective
    if not entry.metrics:
        return ""
    lines = []
    if others := [name for name in objective.scores if name not in _score_columns(objective)]:
        scores = (f"{html.escape(score_title(name))} <b>{score_text(name, entry.metrics[name])}</b>" for name in others)
        lines.append(", ".join(scores))
    if entry.fit is not None and entry.fit.scores:
        setup = record_of(entry.run).setup
        graph = setup.backend.channel_graph
        basis = f"in {precision_in_words(graph, setup.four_bit) if graph else 'integers'}, on {entry.fit.samples}"
        if (original := entry.fit.original.get(objective.comparison_metric)) is not None:
            basis += f", where dense has {score_text(objective.comparison_metric, original)}"
        lines.append(html.escape(basis))
    if entry.repeats:
        lines.append(f"small figures: mean of {entry.repeats.seeds} seeds, with its 95% interval")
    # Jupyter's sanitizer for exports would show a <small> tag as text.
    return "".join(f'<div class="wb-footnote" style="font-size: smaller">{line}</div>' for line in lines)


def frame(state: TunerState) -> pd.DataFrame:
    """The table as `Tuner.table` gives it."""
    objective = state.objective
    costs = [
        name for name in ("multiplies", "file_bytes", *COST_TITLES) if name in objective.costs or name == "file_bytes"
    ]
    types: dict[str, Any] = {"sparsity": float, **dict.fromkeys(objective.scores, float), "vs_dense": float}
    types |= {name: cost_types(objective.target).get(name, "Int64") for name in costs if objective.costs}
    types |= {"fits": bool} if objective.budget else {}
    rows = [
        {"label": entry.label, "status": entry.run.status, "settings": settings_text(entry)}
        | entry.metrics
        | {"vs_dense": _versus_dense(state, entry), "fits": objective.fits(entry.metrics), "pinned": entry.pinned}
        | _file_size(entry)
        | _controls(entry)
        for entry in sorted_entries(state, state.runs.entries)
    ]
    integer_types = dict.fromkeys(("start_step", "end_step", "frequency", "rounds", "regrow_every"), "Int64")
    table = pd.DataFrame(rows, columns=["label", "status", "settings", *types, "pinned", *CONTROLS])
    return table.astype(types | integer_types | {"pinned": bool})


def _file_size(entry: Entry) -> dict[str, int]:
    costs = record_of(entry.run).costs if entry.metrics else None
    return {} if costs is None else {"file_bytes": costs.file_bytes}


def _controls(entry: Entry) -> dict[str, Any]:
    """The values of the controls that had an effect on a run."""
    if entry.pruning is None:
        return {}
    settings = Settings.suggested(entry.run.experiment.total_steps).matching(entry.pruning)
    values = {name: getattr(settings, name) for name in settings.applicable}
    values["final_sparsity"] = entry.pruning.schedule.final_sparsity
    return {name: value if isinstance(value, int | float) else option_name(value) for name, value in values.items()}

"""What `shrink` found, in a few plain sentences."""

from __future__ import annotations

from collections.abc import Mapping

from workbench._extras import pd
from workbench._graph.graph import Graph
from workbench._notices import counted
from workbench._studies.shrink.trials import Trial
from workbench._studies.statistics import badness, by_seed, interval
from workbench._training.budget import in_words, live_counts
from workbench._training.metrics import is_share, title_of
from workbench._training.predicting import graph_of

_MOST_WIDTHS = 8


def widths_of(graph: Graph) -> str:
    """Of all its layers with weights but the last, or nothing if they are too many to read."""
    hidden = graph.weighted[:-1]
    return "-".join(str(node.output_shape[-1]) for node in hidden) if len(hidden) <= _MOST_WIDTHS else ""


def _described(trial: Trial) -> str:
    assert trial.network is not None
    widths, weights = widths_of(graph_of(trial.network)), counted(live_counts(trial.network)["alive"], "weight")
    return f"widths {widths}, {weights}" if widths else weights


class Wording:
    def __init__(self, metric: str) -> None:
        self.metric, self._is_share = metric, is_share(metric.removeprefix("val_"))
        self.title = title_of(metric.removeprefix("val_"))

    def score(self, value: float) -> str:
        return f"{value:.1%}" if self._is_share else f"{value:.4g}"

    def gap(self, value: float, sign: str = "") -> str:
        return f"{100 * value:{sign}.1f}" if self._is_share else f"{value:{sign}.3g}"

    def lead(self, table: pd.DataFrame, label: str, rival: str) -> str:
        ours, theirs = (by_seed(table, it, self.metric) for it in (label, rival))
        gaps = [value - theirs[seed] for seed, value in ours.items() if seed in theirs]
        lead, low, high = interval([-badness(self.metric, gap) for gap in gaps])
        judgement = "is more than luck" if low > 0 else "cannot be told from luck"
        unit = " points" * self._is_share
        bounds = f"{self.gap(low, '+')} to {self.gap(high, '+')}"
        return f"The lead of {self.gap(lead)}{unit} {judgement} (95% interval {bounds})."


def what_fits(best: Trial, limits: Mapping[str, int], *, is_original: bool) -> str:
    takes = f"It takes {in_words(best.shipped, limits)}."
    if is_original:
        return f"The original fits already, so nothing was searched. {takes}"
    kind = "plain dense"
    if best.candidate.pruning is not None:
        kind = "pruned by channel" if best.candidate.pruning.pattern == "channel" else "sparse"
    return f"The best model that fits is {kind}: {_described(best)}. {takes}"


def how_good(best: Trial, narrow: Trial | None, table: pd.DataFrame | None, *, is_original: bool) -> list[str]:
    """`table` is the confirmation's, once that is complete."""
    words = Wording(best.metric)
    runs = {} if table is None else {it: by_seed(table, it, best.metric) for it in ("original", "narrow", "best")}
    if table is None or len(runs["best"]) < 2:
        return [
            f"In int8 its {words.title} is {words.score(best.mean(best.metric))}. "
            "That is not confirmed on fresh seeds, and is flattered by having been picked."
        ]
    means = {label: words.score(interval(list(values.values())).mean) for label, values in runs.items()}
    lines = [f"In int8, on {len(runs['best'])} fresh seeds, its {words.title} is {means['best']}"]
    lines[0] += f", against {means['original']} for the original." if runs["original"] and not is_original else "."
    if narrow is None:
        lines.append("No dense model was found that fits.")
    elif best is not narrow:
        lines.append(f"The best dense model that fits ({_described(narrow)}) has {means['narrow']}.")
        lines[-1] += f" {words.lead(table, 'best', 'narrow')}" if len(runs["narrow"]) > 1 else ""
    elif not is_original:
        lines.append("No pruned model did better, so pruning is not worth it here.")
    return lines

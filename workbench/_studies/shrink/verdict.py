"""What `shrink` found: a small table, a sentence on the winner, and a sentence on whether pruning paid."""

import math
from collections.abc import Collection, Mapping
from statistics import fmean

from workbench._device.budget import UNITS, amount_text, in_words, limit_text, live_counts
from workbench._device.target import target_in_words
from workbench._graph.graph import Graph
from workbench._network.metrics import is_share, title_of
from workbench._network.network import Network
from workbench._network.predicting import graph_of
from workbench._notices import counted
from workbench._quant.bits import precision_in_words
from workbench._studies.holdout import on_test
from workbench._studies.shrink.confirmation import Confirmation
from workbench._studies.shrink.findings import ShrinkResults
from workbench._studies.shrink.trials import Trial
from workbench._studies.statistics import interval, score_name
from workbench._studies.verdicts import close_gap
from workbench._studies.wording import gap_text, interval_text, number_text

_MAX_WIDTHS_SHOWN = 8
_KINDS = {"dense": "dense", "unstructured": "sparse", "channel": "channel-pruned"}
_TITLES = {"flash_bytes": "flash bytes", "ram_bytes": "RAM bytes"}
_LUCKY_SAMPLES = 2
"""A lead of so few test samples may hold on every seed, and still be the luck of the split."""


def widths_of(graph: Graph) -> str:
    """The widths of the hidden layers, such as "64-32"; empty if they are too many to read."""
    hidden = graph.weighted[:-1]
    return "-".join(str(node.output_shape[-1]) for node in hidden) if len(hidden) <= _MAX_WIDTHS_SHOWN else ""


def size_in_words(network: Network) -> str:
    """A network's size, such as "640 weights in widths 20-10"."""
    weights = counted(live_counts(network)["alive"], "weight")
    widths = widths_of(graph_of(network))
    return f"{weights} in width{'s' * ('-' in widths)} {widths}" if widths else weights


def _model_text(kind: str, graph: Graph, four_bit: Collection[str], alive: int) -> str:
    """A model in a few words, such as "sparse 20-10, int4, 640 weights"."""
    shape = f"{kind} {widths_of(graph)}".rstrip()
    return f"{shape}, {precision_in_words(graph, four_bit)}, {counted(alive, 'weight')}"


def _winner_text(trial: Trial) -> str:
    assert trial.best is not None
    network = trial.best.floats
    kind = _KINDS[trial.candidate.pattern]
    return _model_text(kind, graph_of(network), trial.candidate.build.four_bit, live_counts(network)["alive"])


def _score_text(column: str, value: float) -> str:
    if math.isnan(value):
        return "-"
    return f"{value:.1%}" if is_share(score_name(column)) else number_text(value, digits=4)


def _metrics(trial: Trial) -> dict[str, float]:
    assert trial.best is not None
    return trial.best.outcome.metrics


def _column(best: Trial) -> str:
    """The score to report. The loss stands in for a metric that has no value, as when the samples lack a class."""
    column = on_test(best.metric)
    return "test_loss" if math.isnan(_metrics(best)[column]) else column


def _original_score(results: ShrinkResults, column: str) -> float:
    mean = None if results.confirmation is None else results.confirmation.mean("original", column)
    return math.nan if mean is None else mean


def verdict_with_table(results: ShrinkResults) -> str:
    if (best := results.winner("best")) is None:
        return "No trial has given a model that fits."
    return "\n".join([_table(results, best), _winner_sentence(results, best), _pruning_sentence(results, best)])


def verdict_in_prose(results: ShrinkResults) -> str:
    """The verdict for the Tuner, which has a table of its own."""
    if (best := results.winner("best")) is None:
        return verdict_with_table(results)
    takes = in_words(_metrics(best), results.limits, best.candidate.build.target)
    column = _column(best)
    scores = _winner_sentence(results, best)
    if not results.original_fits and not math.isnan(original := _original_score(results, column)):
        scores += f" The original has {_score_text(column, original)} there."
    size = f"The best model that fits is {_winner_text(best)}. It takes {takes}."
    return "\n".join([size, scores, _pruning_sentence(results, best)])


def _table(results: ShrinkResults, best: Trial) -> str:
    """The scores and the costs, and under them the models. As a column, those would wrap in an 80-column terminal."""
    column = _column(best)
    shown = {"flash_bytes", "ram_bytes", "cycles" if results.target.mhz is None else "milliseconds", *results.limits}
    costs = [name for name in UNITS if name in shown]

    def row(label: str, score: float, usage: Mapping[str, float], model: str) -> list[str]:
        return [label, _score_text(column, score), *(amount_text(name, usage[name]) for name in costs), model]

    graph = results.graph
    rows = [["", title_of(score_name(column)), *(_TITLES.get(name, name) for name in costs), ""]]
    if not results.original_fits:
        is_whole = results.original_weights == sum(node.weight_count for node in graph.weighted)
        kind = "dense" if is_whole else "sparse"
        model = _model_text(kind, graph, results.original_build.four_bit, results.original_weights)
        rows.append(row("original", _original_score(results, column), results.original_usage, model))
    if (narrow := results.winner("narrow")) is not None and narrow is not best:
        rows.append(row("dense rival", _metrics(narrow)[column], _metrics(narrow), _winner_text(narrow)))
    elif (pruned := results.leader(is_pruned=True)) is not None and pruned is not best:
        rows.append(row("pruned rival", _metrics(pruned)[column], _metrics(pruned), _winner_text(pruned)))
    rows.append(row("best", _metrics(best)[column], _metrics(best), _winner_text(best)))
    rows.append(["budget", "", *(limit_text(results.limits[it]) if it in results.limits else "" for it in costs), ""])
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = ([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])] for label, *cells, _ in rows)
    models = [f"The {label} is {model}." for label, *_, model in rows if model]
    return "\n".join([*("  ".join(line).rstrip() for line in lines), *models])


def _winner_sentence(results: ShrinkResults, best: Trial) -> str:
    column = _column(best)
    return (
        f"The best model fits {target_in_words(best.candidate.build.target)}, and its {title_of(score_name(column))} "
        f"is {_score_text(column, _metrics(best)[column])} on {results.test_samples} that had no part in any choice."
    )


def _pruning_sentence(results: ShrinkResults, best: Trial) -> str:
    if results.original_fits:
        return "The original fits already, so nothing was searched."
    confirmation = results.completed_confirmation
    if confirmation is None:
        return "Its lead over the other trials is not confirmed on fresh seeds."
    if results.has_lost_the_task:
        return "It does little better than guessing, so this search says nothing about pruning: raise the budget."
    if "pruned" not in confirmation.rivals:
        if results.dense_original_fits:
            return "With 4-bit weights the original fits at its full width, so it needs no pruning."
        return "The search found no pruned model that fits, so it cannot say whether pruning would pay."
    if "dense" not in confirmation.rivals:
        return "The search found no dense model that fits, so pruning has no rival here."
    return _comparison(confirmation, _column(best), results.test_count)


def _comparison(confirmation: Confirmation, column: str, test_count: int) -> str:
    """The pruned winner against the dense one, on the test samples."""
    leads = confirmation.leads(column)
    seeds = len(confirmation.outcomes["pruned"])
    if len(leads) < max(seeds, 2):
        ours, theirs = (seeds - len(confirmation.finished(kind, column)) for kind in ("pruned", "dense"))
        return (
            f"Of {counted(seeds, 'fresh seed')}, the pruned model failed on {ours} and the dense one on {theirs}, so "
            "this search cannot say whether pruning would pay."
        )
    lead, low, high = interval(leads)
    in_points = is_share(score_name(column))
    title = title_of(score_name(column))
    if not any(leads):
        facts = f"on all {seeds} fresh seeds the pruned model has the same {title} as the dense one"
        return f"Pruning shows no clear gain: {facts}."
    gap = gap_text(column, abs(lead), "") + ("" if in_points else f" in {title}")
    standing = "level with" if gap == gap_text(column, 0) else f"{gap} {'behind' if lead < 0 else 'ahead of'}"
    facts = f"on {counted(seeds, 'fresh seed')} the pruned model is {standing} the dense one"
    facts += f" ({interval_text(column, low, high)})"
    luck = _LUCKY_SAMPLES / test_count if in_points else 0
    if low > 0 and lead > luck:
        if confirmation.leader == "pruned":
            return f"Pruning pays: {facts}."
        return f"Pruning may pay: {facts}, but it was not ahead on the validation samples."
    # A pruned model can be as good as any dense one, so one that is far worse shows only that the search missed it.
    if high < 0 and -lead > max(luck, close_gap(column, fmean(confirmation.finished("dense", column)))):
        return f"The search found no good pruned model, so it cannot say whether pruning would pay: {facts}."
    if low > 0:
        return f"Pruning shows no clear gain: {facts}, but that is at most {_LUCKY_SAMPLES} of the samples."
    return f"Pruning shows no clear gain: {facts}."

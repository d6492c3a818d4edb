"""A candidate's runs, scored as they would ship."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from workbench._data.dataset import samples_of
from workbench._studies.plan import Variant
from workbench._studies.shrink.space import Candidate
from workbench._studies.statistics import badness
from workbench._studies.worker import Outcome
from workbench._training.answers import Answers, head_of
from workbench._training.budget import load, usage_of
from workbench._training.experiment import Experiment, setup_of
from workbench._training.metrics import measured
from workbench._training.network import Network
from workbench._training.predicting import graph_of
from workbench._training.quantized import QuantizedNetwork
from workbench._training.scoring import pieces

_SAMPLES_A_PIECE = 4096


def as_shipped(outcome: Outcome) -> tuple[Outcome, Network | None]:
    """With the scores and costs of its compacted network in int8; and that network."""
    if outcome.run is None or outcome.status != "finished":
        return outcome, None
    network = outcome.run.network.compact()
    try:
        quantized = network.quantize(outcome.run.experiment.data)
    except ValueError as error:
        return replace(outcome, status="failed", metrics={}, failure=str(error)), None
    metrics = outcome.metrics | int8_scores(quantized, outcome.run.experiment) | usage_of(network)
    return replace(outcome, metrics=metrics), network


def int8_scores(quantized: QuantizedNetwork, experiment: Experiment) -> dict[str, float]:
    """By the columns of a run's history, and on their scales."""
    setup = setup_of(experiment)
    samples = samples_of(setup.data)[1]
    outputs = np.concatenate([quantized.predict(it.source[it.rows]) for it in pieces(samples, _SAMPLES_A_PIECE)])
    answers = Answers(setup.goal, outputs, head_of(graph_of(quantized), setup.goal))
    weights = setup.validation_rule(setup.ending()).weights
    scores = {"loss": answers.loss(samples.targets, weights), "accuracy": answers.accuracy(samples.targets)}
    scores |= measured(setup.metrics, setup.data.validation[1], samples.targets, answers)[0]
    return {f"val_{name}": value for name, value in scores.items()}


@dataclass(eq=False)
class Trial:
    number: int
    candidate: Candidate
    variant: Variant
    metric: str
    limits: Mapping[str, float]
    results: dict[int, dict[str, float]] = field(default_factory=dict)
    """By seed; empty for a run that failed."""
    network: Network | None = None
    """The best that fits among its runs, on fresh seeds too."""
    shipped: dict[str, float] = field(default_factory=dict)
    """That network's figures."""
    shipped_seed: int = 0

    def offer(self, figures: dict[str, float], network: Network | None, seed: int) -> None:
        if network is None or load(figures, self.limits) > 1 or math.isnan(figures[self.metric]):
            return
        if not self.shipped or badness(self.metric, figures[self.metric] - self.shipped[self.metric]) < 0:
            self.shipped, self.network, self.shipped_seed = figures, network, seed

    def mean(self, name: str) -> float:
        results = [it for _, it in sorted(self.results.items())]
        return fmean(it.get(name, math.nan) for it in results) if results else math.nan

    def most(self, name: str) -> float | None:
        return max((it[name] for it in list(self.results.values()) if name in it), default=None)

    @property
    def has_finished(self) -> bool:
        return bool(self.results) and all(list(self.results.values()))

    @property
    def fits(self) -> bool:
        """On every seed that it has been tried on."""
        return self.has_finished and all(load(it, self.limits) <= 1 for it in list(self.results.values()))

    @property
    def promise(self) -> float:
        """Lower is better, whether or not it fits: the aim can mend a near miss."""
        return badness(self.metric, self.mean(self.metric))

    @property
    def loss(self) -> float:
        """NaN if it cannot be the answer."""
        return self.promise if self.fits and self.network is not None else math.nan

    @property
    def is_pruned(self) -> bool:
        return self.candidate.pruning is not None

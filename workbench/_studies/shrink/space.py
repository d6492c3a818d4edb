"""The candidates that `shrink` tries. Optuna makes the free choices, and the aim does the rest."""

from typing import Any, NamedTuple

from workbench._pruning.pruning import Pruning
from workbench._pruning.schedules import Cubic, OneShot, Schedule
from workbench._studies.search_space import Sampler
from workbench._studies.shrink.fit_to_budget import BudgetFitter, Design

_CUTS_IN_A_RUN = 100
_TRIES = 6
_MOST_LEANING = 2.5
_SPARSE_LOADS = (0.945, 0.97)
"""A sparse trial that took less than the first share of the budget, or did not fit, is aimed anew at the second."""
_USUAL: dict[str, Any] = {"thrift": 0.5, "teacher": False, "rate": 1.0}
_USUAL_PRUNED = _USUAL | {"pattern": "unstructured", "times": 3.0, "tilt": 0.5, "start": 0.1, "end": 0.75}
_FIRST_GUESSES: dict[bool, list[dict[str, Any]]] = {
    False: [{}, {"thrift": 0.3, "rate": 2.0, "teacher": True}, {"thrift": 0.75, "rate": 2.0}, {"thrift": 0.0}],
    True: [
        {},
        {"criterion": "wanda", "rate": 2.0},
        {"times": 6.0, "criterion": "wanda", "rate": 2.0, "teacher": True},
        {"pattern": "channel"},
        {"times": 1.8, "thrift": 0.25, "rate": 2.0},
        {"times": 4.0, "thrift": 0.75, "tilt": 0.8, "rate": 2.0, "teacher": True},
    ],
}
"""By whether they are pruned. With few trials, a good start counts for more than the sampler."""


class Candidate(NamedTuple):
    widths: tuple[int, ...]
    pruning: Pruning | None
    has_teacher: bool
    lr_factor: float = 1.0
    """Times the experiment's learning rate."""


class CandidateSpace:
    """Of the dense candidates or of the pruned ones. Each kind has a sampler of its own, so that neither is starved."""

    def __init__(
        self,
        fitter: BudgetFitter,
        families: int,
        total_steps: int,
        seed: int,
        criterion: Any,
        *,
        is_pruned: bool,
        has_teacher: bool,
    ) -> None:
        """A `criterion` other than magnitude is the user's own choice, and the only one tried."""
        self._fitter = fitter
        self._total_steps = total_steps
        self._is_pruned = is_pruned
        self._criterion = criterion
        self._points = dict[int, dict[str, Any]]()
        criteria = ["magnitude", "wanda"] if criterion == "magnitude" else ["own"]
        self._leanings = [f"width {family}" for family in range(families)]
        patterns = ["unstructured"] * fitter.gains_from_sparsity + ["channel"] * bool(families)

        def box(kinds: Any) -> dict[str, Any]:
            floats = kinds.FloatDistribution
            choices = kinds.CategoricalDistribution
            free = {"thrift": floats(0.0, 1.0), "teacher": choices([False, True][: 1 + has_teacher])}
            free |= {name: floats(1 / _MOST_LEANING, _MOST_LEANING, log=True) for name in self._leanings}
            free["rate"] = floats(0.5, 4.0, log=True)
            if is_pruned:
                free["criterion"] = choices(criteria)
                free |= {"pattern": choices(patterns), "times": floats(1.3, 15.0, log=True), "tilt": floats(0.0, 1.0)}
                free |= {"start": floats(0.0, 0.3), "end": floats(0.4, 0.85)}
            return free

        usual: dict[str, Any] = (_USUAL_PRUNED if is_pruned else _USUAL) | dict.fromkeys(self._leanings, 1.0)
        self._guesses = [usual | guess for guess in _FIRST_GUESSES[is_pruned]]
        for guess in self._guesses:
            guess["teacher"] &= has_teacher
            for name, offered in {"pattern": patterns, "criterion": criteria}.items() if is_pruned else ():
                guess[name] = guess[name] if guess.get(name) in offered else offered[0]
        self._sampler = Sampler(box, seed, len(self._guesses))

    def propose(self, number: int, known: dict[Candidate, float]) -> Candidate | None:
        """One that is not `known`, which has the losses so far. None if it finds none."""
        for _ in range(_TRIES):
            point = self._sampler.ask(number, self._guesses.pop(0) if self._guesses else None)
            candidate = self._candidate(point, self._design(point))
            self._points[number] = point
            if candidate is not None and candidate not in known:
                return candidate
            self.tell(number, known.get(candidate, float("nan")) if candidate else float("nan"))
        return None

    def refit(self, number: int, missed: Candidate, load: float) -> Candidate | None:
        """How many channels die in training, and so what a sparse model takes, only its trial can tell."""
        least, wanted = _SPARSE_LOADS
        if missed.pruning is None or missed.pruning.pattern != "unstructured" or least <= load <= 1:
            return None
        if (point := self._points.pop(number, None)) is None:
            return None
        return self._candidate(point, self._fitter.thinned(missed.widths, point["tilt"], wanted / load))

    def tell(self, number: int, loss: float) -> None:
        self._sampler.tell(number, loss)

    def _design(self, point: dict[str, Any]) -> Design | None:
        shape = point["thrift"], [point[name] for name in self._leanings]
        if not self._is_pruned:
            return self._fitter.dense(*shape)
        if point["pattern"] == "channel":
            return self._fitter.by_channel(*shape, point["times"])
        return self._fitter.sparse(*shape, point["times"], point["tilt"])

    def _candidate(self, point: dict[str, Any], design: Design | None) -> Candidate | None:
        if design is None or (self._is_pruned and design.pruning is None):
            return None
        pruning = design.pruning
        if pruning is not None:
            criterion = self._criterion if point["criterion"] == "own" else point["criterion"]
            schedule = self._schedule(point, pruning.schedule.final_sparsity)
            pruning = pruning.replace(schedule=schedule, criterion=criterion)
        return Candidate(design.widths, pruning, point["teacher"], round(point["rate"], 1))

    def _schedule(self, point: dict[str, Any], sparsity: float) -> Schedule:
        start, end = (int(point[name] * self._total_steps) for name in ("start", "end"))
        frequency = min(end - start, max(1, self._total_steps // _CUTS_IN_A_RUN))
        return Cubic(start, end, sparsity, frequency=frequency) if end > start else OneShot(start, sparsity)

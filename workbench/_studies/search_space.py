"""The schedules that a search tries, and Optuna's part in choosing them."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from workbench._extras import require
from workbench._pruning.schedules import Polynomial, Schedule

_LATEST_START = 0.7
_SHORTEST_WINDOW = 0.05
_POWERS = (1.0, 6.0)
_MIN_CUTS_PER_RUN = 20
_RANDOM_TRIALS = 8
_MAX_LR_FACTOR = 10


def searched_settings(schedule: Schedule) -> dict[str, float | None]:
    """The searched settings of any schedule; power and frequency are None for kinds that have none."""
    return {name: getattr(schedule, name, None) for name in ("start_step", "end_step", "power", "frequency")}


class Sampler:
    """Optuna's TPE sampler, seeded and silent. `make_distributions` is given Optuna's module of distributions."""

    def __init__(self, make_distributions: Callable[[Any], dict[str, Any]], seed: int, random_trials: int) -> None:
        self._optuna = require("optuna", "search")
        self.distributions = make_distributions(self._optuna.distributions)
        with self._quiet():
            # The liar keeps the trials of one round, which are proposed together, from crowding on one spot.
            sampler = self._optuna.samplers.TPESampler(
                seed=seed % 2**32, n_startup_trials=random_trials, multivariate=True, constant_liar=True
            )
            self._study = self._optuna.create_study(direction="minimize", sampler=sampler)
        self.pending: dict[int, Any] = {}

    def ask(self, number: int, point: dict[str, Any] | None = None) -> dict[str, Any]:
        """The parameters of a new trial: `point` if it is given, and otherwise a sample."""
        if point is not None:
            self._study.enqueue_trial(point)
        self.pending[number] = self._study.ask(self.distributions)
        return dict(self.pending[number].params)

    def tell(self, number: int, loss: float) -> None:
        """Report a trial's loss. A failed trial (NaN) counts as the worst possible, so that the search avoids it."""
        if number in self.pending:
            with self._quiet():
                self._study.tell(self.pending.pop(number), math.inf if math.isnan(loss) else loss)

    @contextmanager
    def _quiet(self) -> Iterator[None]:
        logging = self._optuna.logging
        before = logging.get_verbosity()
        logging.set_verbosity(logging.WARNING)
        try:
            yield
        finally:
            logging.set_verbosity(before)


class Proposer:
    """Proposes polynomial schedules that end, inside the run, at the original's final sparsity.

    Optuna sees the start as a share of the run and the window as a share of what is left after it, so that every
    point of its space is a valid schedule. With a `rate` it also proposes learning rates around that.
    """

    def __init__(self, original: Schedule, total_steps: int, seed: int, rate: float | None = None) -> None:
        self._original = original
        self._last_step = total_steps - 1
        self._rate = rate

        def make_distributions(optuna_types: Any) -> dict[str, Any]:
            floats = optuna_types.FloatDistribution
            return {
                "start": floats(0.0, _LATEST_START),
                "window": floats(_SHORTEST_WINDOW, 1.0),
                "power": floats(*_POWERS),
                "frequency": optuna_types.IntDistribution(1, max(1, total_steps // _MIN_CUTS_PER_RUN), log=True),
            } | ({} if rate is None else {"lr": floats(rate / _MAX_LR_FACTOR, rate * _MAX_LR_FACTOR, log=True)})

        self._sampler = Sampler(make_distributions, seed, _RANDOM_TRIALS)

    def propose(self, number: int) -> Schedule:
        """A trial's schedule. Trial 0 is the original, from which Optuna learns too if it lies in the space."""
        if number == 0:
            if (own := self._point_of_original()) is not None:
                self._sampler.ask(number, own)
            return self._original
        point = self._sampler.ask(number)
        start = min(round(point["start"] * self._last_step), self._last_step - 1)
        window = max(1, round(point["window"] * (self._last_step - start)))
        return Polynomial(
            start,
            start + window,
            self._original.final_sparsity,
            initial_sparsity=getattr(self._original, "initial_sparsity", 0.0),
            frequency=min(point["frequency"], window),
            power=round(point["power"], 1),
        )

    def rate_of(self, number: int) -> float | None:
        """The learning rate of a trial that has just been proposed; None means the original's own."""
        if number == 0 or self._rate is None:
            return None
        return float(f"{self._sampler.pending[number].params['lr']:.2g}")

    def tell(self, number: int, loss: float) -> None:
        self._sampler.tell(number, loss)

    def _point_of_original(self) -> dict[str, float] | None:
        start = self._original.start_step
        end = self._original.end_step
        shape = searched_settings(self._original)
        if shape["power"] is None or shape["frequency"] is None or start >= self._last_step:
            return None
        point = {
            "start": start / self._last_step,
            "window": min(1.0, (end - start) / (self._last_step - start)),
            "power": shape["power"],
            "frequency": shape["frequency"],
        } | ({} if self._rate is None else {"lr": self._rate})
        ranges = self._sampler.distributions
        return point if all(bounds.low <= point[name] <= bounds.high for name, bounds in ranges.items()) else None

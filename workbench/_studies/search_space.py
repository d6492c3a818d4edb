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
_FEWEST_CUTS_IN_A_RUN = 20
_RANDOM_TRIALS = 8
_RATE_REACH = 10


def searched_settings(schedule: Schedule) -> dict[str, float | None]:
    """The searched settings of any schedule; power and frequency are None for kinds that have none."""
    return {name: getattr(schedule, name, None) for name in ("start_step", "end_step", "power", "frequency")}


class Sampler:
    """Optuna's TPE, seeded and silent. `box` gives its distributions, from the module that has them."""

    def __init__(self, box: Callable[[Any], dict[str, Any]], seed: int, random_trials: int) -> None:
        self._optuna = require("optuna", "search")
        self.box = box(self._optuna.distributions)
        with self._quiet():
            # The liar keeps the trials of one round, which are proposed together, from crowding on one spot.
            sampler = self._optuna.samplers.TPESampler(
                seed=seed % 2**32, n_startup_trials=random_trials, multivariate=True, constant_liar=True
            )
            self._study = self._optuna.create_study(direction="minimize", sampler=sampler)
        self.open: dict[int, Any] = {}

    def ask(self, number: int, point: dict[str, Any] | None = None) -> dict[str, Any]:
        """The given point, or else one of its own."""
        if point is not None:
            self._study.enqueue_trial(point)
        self.open[number] = self._study.ask(self.box)
        return dict(self.open[number].params)

    def tell(self, number: int, loss: float) -> None:
        """A failed trial (NaN) counts as the worst possible, so that the search moves away from it."""
        if number in self.open:
            with self._quiet():
                self._study.tell(self.open.pop(number), math.inf if math.isnan(loss) else loss)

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
    point of its box is a valid schedule. With a `rate` it also proposes learning rates around that.
    """

    def __init__(self, original: Schedule, total_steps: int, seed: int, rate: float | None = None) -> None:
        self._original = original
        self._last_step = total_steps - 1
        self._rate = rate

        def box(kinds: Any) -> dict[str, Any]:
            floats = kinds.FloatDistribution
            return {
                "start": floats(0.0, _LATEST_START),
                "window": floats(_SHORTEST_WINDOW, 1.0),
                "power": floats(*_POWERS),
                "frequency": kinds.IntDistribution(1, max(1, total_steps // _FEWEST_CUTS_IN_A_RUN), log=True),
            } | ({} if rate is None else {"lr": floats(rate / _RATE_REACH, rate * _RATE_REACH, log=True)})

        self._sampler = Sampler(box, seed, _RANDOM_TRIALS)

    def propose(self, number: int) -> Schedule:
        """Trial 0 is the original itself. Optuna learns from it too, if it lies in the box."""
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
        """Of a trial that has just been proposed; None for the original's own."""
        return float(f"{self._sampler.open[number].params['lr']:.2g}") if number and self._rate is not None else None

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
        return point if all(box.low <= point[name] <= box.high for name, box in self._sampler.box.items()) else None

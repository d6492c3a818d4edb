"""The public Tuner."""

from __future__ import annotations

import os
from typing import Any

from workbench._device.budget import Budget
from workbench._extras import pd
from workbench._runs.experiment import Experiment, Run, setup_of
from workbench._views.tuner.jobs import single_run
from workbench._views.tuner.model import columns
from workbench._views.tuner.model.findings import chosen_script, write_report
from workbench._views.tuner.model.objective import Objective
from workbench._views.tuner.model.state import TunerState
from workbench._views.tuner.widgets.panel import Panel
from workbench._views.widget_tools import in_colab, mime_bundle


class Tuner:
    """A notebook widget for tuning an experiment's pruning by hand, on real training runs.

    An experiment without pruning starts from a cubic schedule to 90%. With `directory`, every run is saved there, and
    a later Tuner on the same experiment starts with them. With `budget`, it shows what fits a device, and can search
    for the best model that does; every cost, and the exported C, is then for the budget's target. `metric` is the
    score that the chart, "vs dense" and the studies go by: the loss, the accuracy, or one of the experiment's metrics.
    """

    def __init__(
        self,
        experiment: Experiment,
        *,
        directory: str | os.PathLike[str] | None = None,
        budget: Budget | None = None,
        metric: str | None = None,
    ) -> None:
        if not isinstance(experiment, Experiment):
            hint = "; pass run.experiment" if isinstance(experiment, Run) else ""
            raise TypeError(f"experiment ({experiment!r:.60}) must be an Experiment{hint}")
        setup_of(experiment).backend.check_trainable()
        setup_of(experiment).backend.prepare_costs()
        # Colab is reported to hold back widget updates that come from threads.
        self._state = TunerState(experiment, directory, Objective.of(experiment, budget, metric), foreground=in_colab())
        self._panel = Panel(self._state)
        self._closed = False

    @property
    def experiment(self) -> Experiment:
        """The experiment as the controls now stand; if they stand at a refused combination, as they last did not."""
        return self._state.experiment

    @property
    def runs(self) -> dict[str, Run]:
        """The runs in the table, by label: the baseline, "dense", and then the others from oldest to newest."""
        with self._state.lock:  # A new run starts a moment before it is in the list.
            return {entry.label: entry.run for entry in self._state.runs.entries}

    @property
    def chosen(self) -> Run | None:
        """The run that is chosen in the table, or None while there is none."""
        with self._state.lock:
            return None if (entry := self._state.runs.chosen) is None else entry.run

    @property
    def table(self) -> pd.DataFrame:
        """One row for each run, in the table's order: its label, scores and costs, and then its settings."""
        with self._state.lock:
            return columns.frame(self._state)

    @property
    def controls(self) -> dict[str, Any]:
        """The ipywidgets, by name. Setting one's `value` is the same as moving it; shares are fractions there."""
        return {**self._panel.controls.by_name, "train_on_change": self._panel.train_on_change}

    def train(self) -> None:
        """Start training the controls' settings in the background, as the Train button does."""
        if self._closed:
            raise ValueError("this Tuner is closed; make a new one with Tuner(tuner.experiment)")
        if self._state.settings_error is not None:
            raise ValueError(self._state.settings_error)
        single_run.train(self._state)

    def wait(self) -> None:
        """Block until the Tuner has nothing left to do. Ctrl-C stops the training, and is then raised."""
        try:
            self._state.queue.wait()
        finally:
            self._panel.output.update()  # A program that runs notebooks hears only what the running cell sends.

    def code(self) -> str:
        """Python that reproduces the chosen run or, before there is one, trains the controls' settings."""
        with self._state.lock:
            return chosen_script(self._state)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write the table, the main chart, the verdicts and the chosen run's code as one HTML file."""
        write_report(self._state, path)

    def close(self) -> None:
        """Stop training and remove the widget, which leaves its findings in the cell. All but `train` still works."""
        self._closed = True
        self._state.train_on_change = False
        self._state.queue.stop()
        self._state.queue.wait()
        with self._state.lock:
            self._state.listener = lambda: None
            self._panel.close()

    def __repr__(self) -> str:
        return "Tuner (interactive while the notebook runs)"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return mime_bundle(self._panel.widget, repr(self))

    def _ipython_display_(self) -> None:
        self._panel.output.display(self._panel.widget, repr(self))

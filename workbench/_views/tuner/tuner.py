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

    To show it, make it the last line of a cell. Only the pruning varies: the model, data, steps, optimizer, loss and
    seed are those of the experiment. Nothing trains until you move a control, press Train or call `train`.

    A new run branches from the earlier run that shares the most steps with it, and gives exactly the same result as
    a run from scratch. Settings that are in the table already are not trained again. The dense baseline trains after
    the first run. Stop keeps a run, and Train on the same settings continues it. If you run the Tuner's cell again and
    no cell shows the old panel any more, its work is stopped.

    On the sparsity chart, the thin staircase is what `Experiment.preview` plans. On the score chart, the sparsities
    from 90% to 99% get as much room as those from 0 to 90%. The loss curve is a trailing mean over five rows of
    `Run.trace`.

    Repeat draws the 95% intervals of the means over its seeds. Find the best trains each of its 20 schedules on two
    seeds, and confirms the winner on fresh seeds. If you have moved the controls meanwhile, it only offers the winner.
    Each export goes into a new folder that is named after the run. A network from Save network remembers the panel's
    target and bits.

    The table keeps the latest 30 runs, and every run that you have pinned, renamed, studied or exported. The cross in a
    row removes the run and its file, and Undo brings both back until the next run has ended. Another button puts a
    run's settings back in the controls, except for a model from Fit the budget, which also has widths of its own.

    A saved notebook keeps the table, the score chart, the verdicts and the chosen run's code. The runs themselves
    outlast the kernel only in a `directory`:

    - Each run is saved when it ends. A later change to its label, pin or verdicts goes in a small JSON file beside it.
    - A later Tuner takes the runs of its own experiment, whatever their pruning, so experiments can share a directory.
      It says how many runs belong to other experiments. Footprints are counted again for its own target.
    - A run that is dropped from the table, because it is not among the latest 30, keeps its file.
    - A run that used your own criterion is shown but never reused, because the function may have changed. The same
      holds for a run that another release pruned by a different rule.

    Args:
        experiment: What to train. Its pruning is where the controls start; without one, they start from a cubic
            schedule to 90%. Your own criterion, allocation, block size or `Piecewise` schedule becomes an entry of its
            menu, and `exclude`, `min_density` and a regrowth's `until_step` apply to every run.
        directory: A folder that keeps the runs, which is made if need be. With None, no run is saved.
        budget: The device and the limits that the panel starts with. Every cost, the code and the exports are for
            the device that the panel shows. With None, it starts without limits.
        metric: The score that the chart, "vs dense" and the studies use: "loss", "accuracy" or one of the
            experiment's metrics. With None, the chart and the search use the loss, and "vs dense" uses the accuracy
            where there is one. With a budget, None means the default of `shrink`.

    Raises:
        TypeError: If `experiment`, `directory` or `budget` has another type.
        ValueError: If the experiment was loaded without its data or its module, if `metric` is not one of its scores,
            if `directory` is a file, or if the budget limits a cost that cannot be counted for this model.
        OSError: If the directory cannot be made.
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
        """The experiment with the controls' pruning. While the panel refuses that, it has the last valid one."""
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
        """A DataFrame with one row for each run, in the order of the panel's table.

        Its columns are:

        - `label`, `status`, `settings` (in words) and `sparsity`.
        - The validation scores, such as `val_loss` and `val_accuracy`.
        - `vs_dense`, which is the run's score minus the baseline's. For a fitted model, both are measured in integers
          on held-out data.
        - `multiplies`, `file_bytes` and the columns of `Network.footprint`, where they are known for the model.
        - `fits`, if there is a budget, and `pinned`.
        - One for each of the pruning's `controls`, which is empty where that had no effect on the run.
        """
        with self._state.lock:
            return columns.frame(self._state)

    @property
    def controls(self) -> dict[str, Any]:
        """The ipywidgets, by name. Setting one's `value` is the same as moving it.

        Shares are fractions here, although the panel shows percent.

        - `schedule` is "cubic", "linear", "polynomial", "one-shot" or "iterative", or "as given" for your `Piecewise`.
        - `final_sparsity` is the sparsity at the end.
        - `start_step` and `end_step` are the first and the last cut. One of them pushes the other along.
        - `power` is the exponent of a polynomial schedule.
        - `rounds` is the number of cuts of an iterative schedule, with at most one in each step.
        - `frequency` is the number of steps between cuts, and `initial_sparsity` is the sparsity of the first cut. They
          apply to cubic, linear and polynomial schedules.
        - `criterion`, `pattern` and `allocation` are as in `Pruning`. An N:M pattern has no allocation.
        - `regrow` is "off", "gradient" or "random", and `regrow_every` and `regrow_share` are the numbers of its
          `Regrow`. They apply only to unstructured pruning.
        - `train_on_change` makes each move start a run, and cancel the run that it outdates. It starts as True if the
          model's multiplies and steps suggest a run of at most four seconds, and as False for a `TorchModel`.
        """
        return {**self._panel.controls.by_name, "train_on_change": self._panel.train_on_change}

    def train(self) -> None:
        """Start training the controls' settings in the background, as the Train button does.

        It returns at once, except on Google Colab, where it blocks. An error in the run appears in the panel.

        Raises:
            ValueError: If the Tuner is closed, or if the controls stand at a combination that is not valid.
        """
        if self._closed:
            raise ValueError("this Tuner is closed; make a new one with Tuner(tuner.experiment)")
        if self._state.settings_error is not None:
            raise ValueError(self._state.settings_error)
        single_run.train(self._state)

    def wait(self) -> None:
        """Block until the Tuner has nothing left to do. The controls cannot answer meanwhile.

        Raises:
            KeyboardInterrupt: After Ctrl-C or the notebook's Interrupt, which also stops the training.
        """
        try:
            self._state.queue.wait()
        finally:
            self._panel.output.update()  # A program that runs notebooks hears only what the running cell sends.

    def code(self) -> str:
        """Write Python that reproduces the chosen run or, before there is one, trains the controls' settings.

        The code loads a bundled data set or your file by itself. A comment names anything that it needs from you: other
        data, a starting network, a module, a teacher or functions. For a fitted model that was cut from the trained
        original, the code repeats the call of `shrink`. If you stopped that search, it needs the model's starting
        network from this Tuner instead.

        Returns:
            The code, which defines `experiment` and `run`. For a finished run with a footprint, it also defines
            `target`, `bits`, `footprint` and any `budget`. For a `TorchModel`, `pruned` is the pruned module.
        """
        with self._state.lock:
            return chosen_script(self._state)

    def report(self, path: str | os.PathLike[str]) -> None:
        """Write the table, the main chart, the verdicts and the chosen run's code as one HTML file.

        Args:
            path: The file, which needs no other. It replaces an earlier report of that name.

        Raises:
            FileExistsError: If `path` is any other file.
            OSError: If its folder is missing or cannot be written to.
        """
        write_report(self._state, path)

    def close(self) -> None:
        """Stop training and remove the widget, which leaves its findings in the cell.

        Every method except `train` still works.
        """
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

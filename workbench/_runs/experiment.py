"""`Experiment` and `Run`, the public faces of a `Setup` and a `RunRecord`. Each of the two leads to the other."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, cast

from workbench._data.dataset import Dataset
from workbench._device.target import Target
from workbench._disk import PathLike
from workbench._extras import pd
from workbench._network.metrics import MetricsLike
from workbench._network.network import Network
from workbench._notices import warn
from workbench._ops.containers import Sequential
from workbench._pruning.preview import Preview
from workbench._pruning.pruning import Pruning
from workbench._runs import control
from workbench._runs.reattach import with_data_and_criterion, with_metric_functions, with_model
from workbench._runs.run_file import read_run, write_run
from workbench._training import log
from workbench._training.checks import checked_setup
from workbench._training.evaluation import score_inputs
from workbench._training.loop import Progress
from workbench._training.loss import Loss, is_default
from workbench._training.optimizers import AdamW, Optimizer
from workbench._training.record import DivergedError, RunRecord, Status
from workbench._training.setup import Setup
from workbench._training.steps import Steps
from workbench._training.torch_model import TorchModel

if TYPE_CHECKING:
    import torch
    from matplotlib.figure import Figure, FigureBase


@dataclass(frozen=True, eq=False, repr=False)
class Experiment:
    """A model, its data, and how to train and prune it.

    An experiment is checked when it is built, and cannot be changed. On one machine, the same experiment gives the same
    result to the bit.

    The built-in metrics are scikit-learn's, averaged over the classes, the labels or a regression's targets.
    "roc_auc" and "average_precision" take each class against the rest. For multi-label data, "balanced_accuracy" is
    the mean of each label's own. "worst_recall" is the lowest recall among the classes or labels that some sample has.
    Lower is better only for "mae" and "rmse". A metric that is undefined, as ROC AUC is when no sample has some class,
    is NaN, with one warning.

    Of two classes, only the positive one has its average precision taken. That is the second, such as 1 or True. But
    the order of words says nothing, so a first class with a text label is the positive one if under a third of the
    training samples have it. The network remembers that class, whichever samples it is later scored or trained on.

    Args:
        model: An `nn.Sequential`, which starts with the weights of `model.build(data.input_shape, seed=seed)`. Or a
            `Network` to start from, which is copied, and whose masks hold even with `pruning=None`. Or an
            `interop.TorchModel`, which PyTorch trains. In a regression with scaled targets, a starting model that
            already predicts them goes on from its predictions, and a new one starts near their mean. Its outputs on 256
            training samples tell which it is.
        data: The `Dataset`. Its task decides the kind of loss. A `Network` reads it with the encoding that the network
            was trained on.
        steps: The length of the run and the batch size, as a `Steps`.
        optimizer: An optimizer from `workbench.optim`, which also holds the learning rate.
        pruning: A `Pruning`, or None to prune nothing.
        seed: The seed of the initial weights, the order of the batches, dropout and random pruning scores.
        loss: A `Loss`, which adds class weights, label smoothing or a teacher.
        metrics: A list of scores to report beside the accuracy, each as `val_NAME`. For classes and labels, the names
            are "balanced_accuracy", "f1_macro", "roc_auc", "average_precision" and "worst_recall". For a regression
            they are "mae", "rmse" and "r2". An entry may also be a dict from a name to your own function
            `f(y, outputs)`, whose higher values are better. It gets an array of your own labels, and the outputs as
            `Network.predict` gives them, which have a last axis even for a single output.
        frozen: The names of layers that are neither trained nor pruned. A frozen batch norm uses its running
            statistics, and keeps them as they are. Layers that were frozen in an imported module are added to these.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If the arguments do not suit each other. For example, the model does not fit the data's inputs or
            classes, the batch is larger than the training data, a name is not that of a layer, or a metric is for
            another task. A model that would not fit in memory is refused too.

    Example:
        >>> from workbench import datasets, nn
        >>> experiment = Experiment(nn.Sequential([nn.Dense(2)]), datasets.breast_cancer(), steps=Steps(10))
        >>> experiment.total_steps, experiment.replace(steps=Steps(20)).total_steps
        (30, 60)
    """

    model: Sequential | Network | TorchModel
    data: Dataset
    _: KW_ONLY
    steps: Steps
    optimizer: Optimizer = AdamW()  # noqa: RUF009 (frozen)
    pruning: Pruning | None = None
    seed: int = 0
    loss: Loss = Loss()  # noqa: RUF009 (frozen)
    metrics: MetricsLike = ()
    frozen: Sequence[str] = ()
    _target: Target | None = None
    _four_bit: frozenset[str] = frozenset()

    def __post_init__(self) -> None:
        setup = checked_setup(Setup(**_arguments(self)))
        vars(self).update(_arguments(setup), _setup=setup)

    def __repr__(self) -> str:
        unused = {"loss": is_default(self.loss), "metrics": not self.metrics, "frozen": not self.frozen}
        unused |= {"_target": True, "_four_bit": True}
        shown = {name: value for name, value in _arguments(self).items() if not unused.get(name)}
        return f"Experiment({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @property
    def total_steps(self) -> int:
        """The number of batches in the whole run."""
        return setup_of(self).total_steps

    def replace(self, **changes: Any) -> Experiment:
        """Make a new experiment with some arguments changed.

        Args:
            **changes: New values for any arguments of `Experiment`.

        Returns:
            The new experiment. This one stays as it is.

        Raises:
            TypeError: If a name is not an argument of `Experiment`, or a value has the wrong type.
            ValueError: If the new arguments do not suit each other.
        """
        names = [field.name for field in dataclasses.fields(self) if not field.name.startswith("_")]
        if unknown := [name for name in changes if name not in names]:
            raise TypeError(f"an Experiment has no argument {unknown[0]!r}; it has {', '.join(names)}")
        return dataclasses.replace(self, **changes)

    def run(
        self,
        *,
        progress: Progress = True,
        until_step: int | None = None,
        checkpoint: PathLike | None = None,
        background: bool = False,
    ) -> Run:
        """Train the model from the first step.

        The cut of step t is made just before batch t trains, and so after any validation or pause at that step. The
        exception is a cut at `total_steps`, which comes before the last validation.

        A finished classifier warns if, on the validation data, it never predicts some class or does no better than a
        constant answer. Samples count by their class weights there. If your criterion, metric or progress function
        raises an exception, or a checkpoint cannot be written, the run fails at that step and loses nothing. The
        exception has the run as its attribute `run`, and `Run.resume` goes on once the cause is gone.

        A checkpoint never destroys other work. What happens to an existing file depends on what it holds, and two runs
        are the same if they have the same settings and the same losses as far as both have come:

        - An earlier state of the same run is replaced.
        - A later state of the same run, as when a script is started again, stays until the new run has caught up. Only
          a pause at `until_step` takes its place, and the later state is then kept under another name.
        - Another run, or one that cannot be read, is renamed with a warning. `run.safetensors` becomes
          `run.kept-1.safetensors`, or gets the next free number.
        - What another run or program has written there since this call began is left alone. This run is then saved
          under the next free name of that form, with a warning.

        Args:
            progress: True shows text in a terminal. In a notebook it shows a bar and the last ten superbatches, and
                for a background run also a Stop button. False shows nothing. A function is called in the training
                thread with each `BatchReport` and `SuperbatchReport`.
            until_step: The run pauses when this many batches have trained. None trains to the end.
            checkpoint: The path of a run file that is rewritten after each superbatch and at a stop, or None. This call
                never goes on from the file; for that, use `load_run(path, data).resume(checkpoint=path)`.
            background: Whether to return at once and train in another thread. `Run.wait` then raises the errors of
                training. A background run is stopped when its process exits. In a forked child it is stopped as of its
                last superbatch, and can be resumed there.

        Returns:
            The `Run`.

        Raises:
            DivergedError: If the loss becomes NaN or infinite.
            FileExistsError: If `checkpoint` is any other kind of file, such as a network. This is checked before
                training.
            FileNotFoundError: If the folder of `checkpoint` does not exist.
            KeyboardInterrupt: After Ctrl-C has stopped the run. `interrupted()` then gives the run.
            TypeError: If an option has the wrong type.
            ValueError: If `until_step` is outside the run, `checkpoint` names a folder or ends in the suffix of
                another format, or the experiment is that of a run that was loaded without its data.
        """
        run = Run(self)
        control.start(record_of(run), run, progress, until_step, checkpoint, background, is_new=True)
        return run

    def preview(self) -> Preview:
        """Work out what the pruning will do, without training.

        Returns:
            A `Preview`, whose `cuts`, `final_sparsity` and `warnings` describe the run that `run` would train.
        """
        return setup_of(self).preview()


class Run:
    """The training of one experiment, with its results so far.

    You get a run from `Experiment.run`, `Run.branch` or `load_run`, and can read it from any thread while it trains. A
    stop, a save or a branch never changes the result, which equals that of an uninterrupted run to the bit.

    Args:
        experiment: The experiment to train. A run that is made directly stands at step 0 until `resume` is called.
    """

    def __init__(self, experiment: Experiment, _start: RunRecord | None = None) -> None:
        if not isinstance(experiment, Experiment):
            raise TypeError(f"experiment ({experiment!r:.60}) must be an Experiment")
        self._experiment = experiment
        self._record = _start or RunRecord.new(setup_of(experiment))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_record": self._record.copy_arguments()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _record=RunRecord(setup_of(state["_experiment"]), **state["_record"]))

    def __repr__(self) -> str:
        return f"<Run {self.status} at step {self.step} of {self.experiment.total_steps}>"

    @property
    def experiment(self) -> Experiment:
        """The experiment that this run trains."""
        return self._experiment

    @property
    def status(self) -> Status:
        """The state of the run: "running", "finished", "stopped" or "failed"."""
        return "running" if self._record.task.running else self._record.outcome

    @property
    def step(self) -> int:
        """The number of batches that have trained so far."""
        return self._record.log.step

    @property
    def reused_steps(self) -> int:
        """The number of steps that a branch took from its parent instead of training them, or 0 for any other run."""
        return self._record.reused_steps

    @property
    def network(self) -> Network:
        """The `Network` as of the last pause or the end of the last superbatch.

        Each read makes a new copy, which further training does not change, so keep it in a variable. With scaled
        targets it ends in a fixed layer, `target_scale`, which restores their units. For a `TorchModel` it is
        `from_torch(run.module)`, so it raises `ValueError` if the module cannot be imported.
        """
        return self._record.setup.backend.network(self._record.latest.state.params)

    @property
    def module(self) -> torch.nn.Module:
        """The trained model as a new PyTorch module, on the CPU and in eval mode, with zeros for pruned weights.

        For a `TorchModel` it is a copy of your own module, and for any other model it is `to_torch(run.network)`. With
        scaled targets, the scale goes into the last layer if that has a bias, so that the weights fit your own module.
        It raises `ImportError` if PyTorch is not installed.
        """
        return cast("torch.nn.Module", self._record.setup.backend.module(self._record.latest.state.params))

    @property
    def history(self) -> pd.DataFrame:
        """A DataFrame with a row for each finished superbatch.

        Its columns are:

        - `superbatch`, counted from 1, and `step`, the number of batches trained at its end.
        - `loss`, the mean training loss of its batches.
        - `val_loss` and `val_accuracy`, on the validation data in inference mode. The accuracy is NaN for a regression,
          and for multi-label data it is the share of right answers over all labels. A column `val_NAME` follows for
          each metric.
        - `sparsity`, the share that is pruned among the weights of the layers that are not excluded from pruning.
        - `target_sparsity`, the schedule's formula at the last batch, or in the run's last row at `total_steps`.
          Between cuts it runs ahead of `sparsity`.
        - `lr`, the learning rate of the last batch.
        - `seconds` and `samples_per_second`, by the wall clock, including cuts, validation and any compilation.
        """
        return log.history(self._record.setup, self._record.log)

    @property
    def trace(self) -> pd.DataFrame:
        """A DataFrame that divides the run into at most 400 equal stretches of steps.

        A row has a stretch's last `step`, its mean training `loss`, and the `sparsity` at that step.
        """
        return log.trace(self._record.setup, self._record.log)

    @property
    def layer_history(self) -> pd.DataFrame:
        """A DataFrame with the `sparsity` of each `layer` that can be pruned, at the end of each `superbatch`."""
        return log.layer_history(self._record.setup, self._record.log)

    def stop(self) -> None:
        """Ask the run to stop, and return at once.

        The run first finishes its current stretch of steps, which is short but never less than one step. The
        compilation of a kernel is not interrupted. `wait` returns when the run has stopped.
        """
        self._record.task.stop()

    def wait(self) -> Run:
        """Block until training has ended, and raise any exception that ended it.

        A notebook's kernel receives no clicks while it waits, so use Interrupt there instead of the Stop button.

        Returns:
            This run.

        Raises:
            DivergedError: If the loss became NaN or infinite.
            KeyboardInterrupt: After Ctrl-C has stopped the run. A second Ctrl-C does not wait for it to stop.
            RuntimeError: If it is called from the run's own progress function or criterion.
        """
        control.wait(self._record)
        return self

    def resume(
        self,
        *,
        progress: Progress = True,
        until_step: int | None = None,
        checkpoint: PathLike | None = None,
        background: bool = False,
    ) -> Run:
        """Go on training from `step`, even in the middle of a superbatch.

        The options and the errors of training are those of `Experiment.run`. A finished run trains no further.

        Args:
            progress: True for a widget or text, False for nothing, or a function that is called with each report.
            until_step: The run pauses when this many batches have trained, counted from its first step. None trains to
                the end.
            checkpoint: The path of a run file that is rewritten after each superbatch and at a stop, or None. The path
                of an earlier call is not remembered.
            background: Whether to return at once and train in another thread.

        Returns:
            This run.

        Raises:
            RuntimeError: If the run is already training.
            ValueError: If `until_step` is before `step` or after the end, or the run was loaded without the data, the
                criterion or the module that it needs.
        """
        control.start(self._record, self, progress, until_step, checkpoint, background, is_new=False)
        return self

    def branch(
        self,
        pruning: Pruning | None,
        *,
        progress: Progress = True,
        until_step: int | None = None,
        checkpoint: PathLike | None = None,
        background: bool = False,
    ) -> Run:
        """Train the same experiment with another pruning, and reuse the steps that the two runs have in common.

        The result equals that of `experiment.replace(pruning=pruning).run()`. The new run starts from this run's last
        snapshot before the two prunings first cut differently, and its `reused_steps` says where that was.

        Snapshots are taken at the end of each superbatch and before the first cut. A run keeps at most 32, in at most
        128 MiB, and thins them evenly to fit. A branch shares those that it has in common with its parent. Snapshots
        are not saved or pickled, so a loaded run has only the state at which it was saved.

        The options and the errors of training are those of `Experiment.run`.

        Args:
            pruning: The new run's `Pruning`, or None to prune nothing.
            progress: True for a widget or text, False for nothing, or a function that is called with each report.
            until_step: The new run pauses at this step. None trains to the end.
            checkpoint: The path of a run file that is rewritten after each superbatch and at a stop, or None.
            background: Whether to return at once and train in another thread.

        Returns:
            The new `Run`. This run stays as it is.

        Raises:
            TypeError: If `pruning` is not a `Pruning` or None.
            ValueError: If the pruning does not suit the model, or this run was loaded without its data.
        """
        run = branched(self, pruning, until_step)
        control.start(record_of(run), run, progress, until_step, checkpoint, background, is_new=True)
        return run

    def evaluate(self, x: Any, y: Any) -> pd.Series[float]:
        """Score the model as of the last pause or the end of the last superbatch.

        The loss is computed as `val_loss` is: with the class weights, and without label smoothing or a teacher.

        Args:
            x: The inputs. For a table they may be a DataFrame of raw rows.
            y: Their labels or targets, in the form that the data set was given.

        Returns:
            A Series of `loss`, `accuracy` (NaN for a regression) and each of the experiment's metrics.

        Raises:
            TypeError: If `x` does not hold real numbers, or `y` holds another kind of label.
            ValueError: If the shapes do not fit the model, a value is not finite, or a label is not one of the classes.
        """
        scores = score_inputs(self._record.setup, self._record.latest.state.params, x, y)
        for message in scores.warnings:
            warn(message)
        return pd.Series(scores.values)

    def plot(self, *, figure: FigureBase | None = None) -> Figure:
        """Plot the loss, the accuracy, the metrics and the sparsity, with the pruning window marked.

        Args:
            figure: A matplotlib figure or subfigure to draw into. None makes a new figure.

        Returns:
            The matplotlib `Figure`.

        Raises:
            TypeError: If `figure` is not a figure. This plot has several panels, so it takes no `Axes`.
        """
        from workbench._views.figures import plot_run

        return plot_run(self, figure)

    def save(self, path: PathLike) -> None:
        """Write the run to a file, as of its last pause or the end of its last superbatch.

        The file holds the experiment, the network, the tables, a teacher's outputs, and the optimizer's state unless
        the run has finished. Of the data it holds only a fingerprint. `load_run` opens it.

        Args:
            path: The file to write. Any saved run of that name is replaced.

        Raises:
            FileExistsError: If the path is any other kind of file.
            OSError: If the folder does not exist, or the file cannot be written. An earlier file then stays whole.
            ValueError: If the path names a folder, or ends in the suffix of another format, such as `.onnx`.
        """
        write_run(self._record, path)


def load_run(
    path: PathLike,
    data: Dataset | None = None,
    *,
    criterion: Callable[..., Any] | None = None,
    model: TorchModel | None = None,
    metrics: MetricsLike = (),
) -> Run:
    """Open a run that `Run.save` or `checkpoint=` wrote, in this release or an earlier one.

    A file holds no code, and nothing in it is executed. So your own functions and modules must be given again. A run
    that was saved while it trained is loaded as stopped.

    Args:
        path: The file.
        data: The `Dataset` that the run was trained on, with the very same training and validation parts. It is read
            with the run's encoder and scale of targets. With None, the run can be read, plotted and evaluated, but not
            trained.
        criterion: Your own pruning criterion, if the run has one and is to train further.
        model: The `interop.TorchModel`, if the run trained one. Without it, such a run can only be read and plotted.
        metrics: Your own metrics, in the form that `Experiment` takes. The file keeps their earlier values, but without
            the functions their later values are NaN.

    Returns:
        The `Run`, which `resume` trains further.

    Raises:
        FileNotFoundError: If there is no such file.
        TypeError: If `data` is not a `Dataset`, or `model` is not a `TorchModel`.
        ValueError: If the file is truncated or corrupted, belongs to another program, holds a network, or was saved by
            a newer release. Also if `data` or `model` is not what the run was trained with, or if you give a criterion
            or a metric function that the run did not have. The message says which.
    """
    record = read_run(path)
    setup = with_data_and_criterion(record.setup, data, criterion)
    setup = with_model(setup, model)
    setup = with_metric_functions(setup, metrics)
    run = Run(Experiment(**_arguments(setup)), record)
    record.setup = setup_of(run.experiment)
    record.provenance = record.provenance.for_pruner(record.setup.pruner)
    if isinstance(record.task.error, DivergedError):
        record.task.error.run = run
    return run


def _arguments(holder: Experiment | Setup) -> dict[str, Any]:
    return {field.name: getattr(holder, field.name) for field in dataclasses.fields(Setup)}


def setup_of(experiment: Experiment) -> Setup:
    if "_setup" not in vars(experiment):  # A copy or a pickle leaves it behind.
        vars(experiment)["_setup"] = Setup(**_arguments(experiment))
    return cast(Setup, vars(experiment)["_setup"])


def record_of(run: Run) -> RunRecord:
    return run._record  # noqa: SLF001


def with_pruning(experiment: Experiment, pruning: Pruning | None) -> Experiment:
    """The experiment with another pruning. Unlike with `replace`, the two share one copy of a starting network."""
    changed = experiment.replace(pruning=pruning)
    setup = setup_of(changed)
    for holder in (changed, setup, setup.backend):
        vars(holder)["model"] = experiment.model
    return changed


def found_for(experiment: Experiment, target: Target, four_bit: frozenset[str] = frozenset()) -> Experiment:
    """The experiment, whose networks remember the target and the layers in 4 bits."""
    return dataclasses.replace(experiment, _target=target, _four_bit=four_bit)


def branched(run: Run, pruning: Pruning | None, until_step: object = None) -> Run:
    """A branch that has not started."""
    experiment = with_pruning(run.experiment, pruning)
    return Run(experiment, record_of(run).branched(setup_of(experiment), until_step))

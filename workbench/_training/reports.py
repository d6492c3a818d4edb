"""The records that a run hands to its progress view."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BatchReport:
    """Progress within a superbatch, up to about 20 times a second. `seconds_left` is the time to that one's end."""

    superbatch: int
    batches_done: int
    batches: int
    samples_per_second: float
    seconds_left: float


@dataclass(frozen=True)
class SuperbatchReport:
    """A finished superbatch: its row of `Run.history`, and two times.

    `total_seconds` has passed since this call to `run`, `resume` or `branch` began, and `seconds_left` is the time to
    the end of the call at its speed so far.
    """

    superbatch: int
    step: int
    loss: float
    val_loss: float
    val_accuracy: float
    sparsity: float
    target_sparsity: float
    lr: float
    seconds: float
    samples_per_second: float
    total_seconds: float
    seconds_left: float


Report = BatchReport | SuperbatchReport

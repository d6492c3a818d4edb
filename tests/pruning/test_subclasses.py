"""Users' subclasses of schedules and other values."""

import dataclasses

import numpy as np
import pytest

import workbench as wb
from tests.training import cases
from workbench import nn, optim
from workbench._runs.folder import experiment_key


class Half(wb.Cubic):
    def sparsity_at_step(self, step):
        return super().sparsity_at_step(step) / 2


class Square(wb.Cubic):
    power = 2.0


class OnOddSteps(wb.Linear):
    def should_prune_at_step(self, step):
        return step % 2 == 1


@pytest.mark.parametrize(
    ("schedule", "same"),
    [
        (Half(0, 20, 0.8), wb.Cubic(0, 20, 0.4)),
        (Square(0, 20, 0.8, frequency=5), wb.Polynomial(0, 20, 0.8, frequency=5, power=2)),
        (OnOddSteps(1, 21, 0.5), wb.Linear(1, 21, 0.5, frequency=2)),
    ],
    ids=["sparsity", "power", "steps"],
)
def test_a_run_follows_a_subclass_of_a_schedule_and_is_saved(schedule, same, tmp_path):
    run, expected = (cases.experiment(pruning=wb.Pruning(it)).run(progress=False) for it in (schedule, same))
    run.save(tmp_path / "run")
    loaded = wb.load_run(tmp_path / "run")
    assert cases.bits(loaded.network) == cases.bits(expected.network)
    assert loaded.experiment.pruning == run.experiment.pruning


def test_a_subclass_whose_sparsity_falls_is_refused_by_name():
    class Falling(wb.Linear):
        def sparsity_at_step(self, step):
            return 1 - super().sparsity_at_step(step)

    with pytest.raises(ValueError, match=r"schedule \(Falling\).*never decreases"):
        wb.Pruning(Falling(0, 10, 0.5))


def test_a_subclass_that_changes_nothing_is_saved_as_what_it_extends(tmp_path):
    def experiment(extend):
        model = nn.Sequential([nn.Flatten(), extend(nn.Dense)(3)])
        pruning = extend(wb.Pruning)(extend(wb.Cubic)(0, 20, 0.5), pattern=extend(wb.Block)(1, 2))
        optimizer = extend(optim.AdamW)(extend(optim.Cosine)(0.01))
        return cases.experiment(model, pruning=pruning, optimizer=optimizer, steps=extend(wb.Steps)(20))

    def with_a_note(kind):
        note = ("note", str, dataclasses.field(default="mine", kw_only=True))
        return dataclasses.make_dataclass("Mine", [note], bases=(kind,), frozen=True, repr=False)

    mine, stock = experiment(with_a_note), experiment(lambda kind: kind)
    run = mine.run(progress=False)
    run.save(tmp_path / "run")
    assert cases.result(wb.load_run(tmp_path / "run")) == cases.result(stock.run(progress=False))
    assert experiment_key(mine) == experiment_key(stock)


def test_a_layer_whose_forward_would_be_ignored_is_refused():
    class MinPool(nn.MaxPool):
        def forward(self, x):
            return -super().forward(-np.asarray(x))

    with pytest.raises(TypeError, match="overrides forward"):
        nn.Sequential([MinPool(2)])

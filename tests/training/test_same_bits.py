import os

import pytest

import workbench as wb
from tests.models import lenet, small_cnn
from tests.training import cases
from workbench import optim
from workbench._kernels.runtime.threads import thread_limit
from workbench._training import reports as meter

PRUNINGS = {
    **{name: wb.Pruning(cases.CUBIC, criterion=name) for name in ("magnitude", "lamp", "taylor", "wanda", "random")},
    "function": wb.Pruning(cases.CUBIC, criterion=cases.noisy_saliency, allocation="uniform"),
    "every step": wb.Pruning(wb.Cubic(15, 48, 0.8), allocation="erk"),
    "channel": wb.Pruning(wb.Cubic(15, 35, 0.5, frequency=4), pattern="channel", allocation="uniform"),
    "dense": None,
}
# Channels may miss the target, and a layer may reach its floor.
pytestmark = pytest.mark.filterwarnings("ignore:The target of", "ignore:Layer .* held at its floor")


def make(name):
    return cases.experiment(cases.stateful_model(), pruning=PRUNINGS[name])


@pytest.fixture(scope="module")
def uninterrupted():
    return {name: cases.result(make(name).run(progress=False)) for name in PRUNINGS}


@pytest.mark.slow
@pytest.mark.parametrize("name", PRUNINGS)
def test_after_stops(name, uninterrupted):
    run = make(name).run(progress=False, until_step=5)
    for step in (12, 15, 19, 20, 29, 47):
        assert run.resume(progress=False, until_step=step).step == step
    assert cases.result(run.resume(progress=False)) == uninterrupted[name]


@pytest.mark.parametrize("name", PRUNINGS)
def test_in_a_branch(name, uninterrupted):
    parent = cases.experiment(cases.stateful_model(), pruning=wb.Pruning(wb.OneShot(14, 0.5))).run(progress=False)
    branch = parent.branch(PRUNINGS[name], progress=False)
    assert branch.reused_steps == 14
    assert cases.result(branch) == uninterrupted[name]


@pytest.mark.slow
def test_after_saving_and_resuming_in_another_process(tmp_path, uninterrupted):
    for name in PRUNINGS:
        make(name).run(progress=False, until_step=29).save(tmp_path / name)
    script = """
import pathlib
for path in list(pathlib.Path(sys.argv[1]).iterdir()):
    criterion = cases.noisy_saliency if path.name == "function" else None
    wb.load_run(path, cases.signals(), criterion=criterion).resume(progress=False).save(path)
"""
    cases.output_of(script, tmp_path)
    assert {name: cases.result(wb.load_run(tmp_path / name)) for name in PRUNINGS} == uninterrupted


@pytest.mark.parametrize(
    "optimizer", [optim.SGD(0.05, momentum=0.9), optim.RMSProp(3e-3), optim.AdaGrad(0.03)], ids=repr
)
def test_after_saving_with_every_other_optimizer(optimizer, tmp_path):
    experiment = cases.experiment(optimizer=optimizer)
    experiment.run(progress=False, until_step=29).save(tmp_path / "run")
    resumed = wb.load_run(tmp_path / "run", experiment.data).resume(progress=False)
    assert cases.result(resumed) == cases.result(experiment.run(progress=False))


@pytest.mark.slow
@pytest.mark.parametrize("model", [lenet, small_cnn])
def test_through_every_layout_of_the_kernels_that_skip_a_gradients_zeros(model):
    steps, pruning = wb.Steps(1, batch_size=70, batches_per_superbatch=16), wb.Pruning(wb.Linear(1, 13, 0.96))
    x, y = wb.datasets.fashion_mnist().validation
    experiment = wb.Experiment(model()[0], wb.Dataset(x[:300], y[:300]), steps=steps, pruning=pruning)
    expected, run = cases.result(experiment.run(progress=False)), experiment.run(progress=False, until_step=0)
    with thread_limit(1):
        for step in range(1, 17):
            run.resume(progress=False, until_step=step)
    assert cases.result(run) == expected


def test_however_fast_the_machine(monkeypatch):
    experiment = cases.experiment(steps=wb.Steps(2, batch_size=70, batches_per_superbatch=451))
    expected = cases.result(experiment.run(progress=False))
    monkeypatch.setattr(meter, "_CALL_SECONDS", 0)
    assert cases.result(experiment.run(progress=False)) == expected


def test_beside_other_runs(uninterrupted):
    runs = {name: make(name).run(progress=False, background=True) for name in ("magnitude", "taylor", "dense")}
    for name, run in runs.items():
        assert cases.result(run.wait()) == uninterrupted[name]


@pytest.mark.slow
def test_with_one_and_two_threads_under_both_threading_layers():
    script = """
from tests.models import lenet
steps, pruning = wb.Steps(2, batch_size=200, batches_per_superbatch=10), wb.Pruning(wb.Cubic(2, 12, 0.9))
for threads in (1, 2):
    wb.set_threads(threads)
    large = wb.Experiment(lenet()[0], wb.datasets.fashion_mnist(), steps=steps, pruning=pruning)
    print([cases.result(each.run(progress=False)) for each in (large, cases.experiment(cases.stateful_model()))])
"""
    results = [
        line
        for layer in ("omp", "workqueue")
        for line in cases.output_of(script, env=os.environ | {"NUMBA_THREADING_LAYER": layer}).splitlines()
    ]
    assert len(results) == 4
    assert len(set(results)) == 1

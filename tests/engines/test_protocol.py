"""The loop, runs, studies and widgets on another engine, and the native engine under another policy."""

import numpy as np
import pytest

import workbench as wb
from tests.engines.torch_session import TorchEngine, torch
from tests.training import cases
from workbench import Buffer, nn, optim
from workbench._engines.native.session import NativeEngine
from workbench._kernels.runtime.program import Program
from workbench._pruning.policy import Decisions, Edit, first_difference
from workbench._runs.experiment import setup_of
from workbench._training.backends.graph import GraphBackend
from workbench._training.setup import Setup

PRUNINGS = [
    wb.Pruning(cases.CUBIC),
    wb.Pruning(wb.OneShot(48, 0.5), allocation="erk"),
    wb.Pruning(cases.CUBIC, criterion="taylor", pattern=wb.Block(1, 4)),
    wb.Pruning(wb.Linear(10, 30, 0.5, frequency=10), criterion="wanda", pattern="channel"),
]


def experiment(pruning=PRUNINGS[0]):
    features = [nn.Conv(6, 3, padding=1, bias=False), nn.BatchNorm(), nn.Residual([nn.Tanh(), nn.Conv(6, 1)])]
    model = nn.Sequential([*features, nn.Flatten(), nn.Dense(20), nn.Tanh(), nn.Dense(3)])
    return cases.experiment(model, optimizer=optim.SGD(0.1, momentum=0.8, weight_decay=0.01), pruning=pruning)


@pytest.fixture
def leave_the_native_engine(monkeypatch):
    def leave():
        monkeypatch.setattr(GraphBackend, "engine", TorchEngine())
        monkeypatch.setattr(Program, "run", lambda *_: pytest.fail("a native kernel ran"))

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield leave
    torch.set_num_threads(threads)


def assert_alike(run, expected):
    np.testing.assert_allclose(*(it.history.drop(columns=cases.TIMES) for it in (run, expected)), atol=1e-4)
    np.testing.assert_allclose(run.trace, expected.trace, atol=1e-4)
    for key, array in cases.parameters(expected.network).items():
        np.testing.assert_allclose(cases.parameters(run.network)[key], array, atol=1e-4, err_msg=str(key))


@pytest.mark.slow
@pytest.mark.parametrize("pruning", PRUNINGS, ids=repr)
def test_both_engines_give_the_same_run(pruning, leave_the_native_engine):
    native = experiment(pruning).run(progress=False)
    pair = cases.signals().validation
    scores = native.evaluate(*pair)
    leave_the_native_engine()
    other = experiment(pruning).run(progress=False)
    assert_alike(other, native)
    np.testing.assert_allclose(other.evaluate(*pair), scores, atol=1e-4)


def test_runs_are_saved_resumed_and_branched_on_another_engine(leave_the_native_engine, tmp_path):
    leave_the_native_engine()
    expected = cases.result(experiment().run(progress=False))
    experiment().run(progress=False, until_step=21, checkpoint=tmp_path / "run", background=True).wait()
    assert cases.result(wb.load_run(tmp_path / "run", cases.signals()).resume(progress=False)) == expected
    branch = experiment(PRUNINGS[2]).run(progress=False).branch(PRUNINGS[0], progress=False)
    assert (branch.reused_steps, cases.result(branch)) == (15, expected)


@pytest.mark.slow
def test_studies_and_widgets_work_on_another_engine(leave_the_native_engine, tmp_path):
    leave_the_native_engine()
    expected = cases.result(experiment().run(progress=False))
    sweep = wb.frontier(experiment(), [0.8], seeds=1, directory=tmp_path, progress=False)
    assert cases.result(sweep.runs["80%", 0]) == expected
    tuner = wb.Tuner(experiment())
    tuner.train()
    tuner.wait()
    tuner.close()
    assert cases.result(tuner.runs["run 1"]) == expected
    assert "alive" in wb.Inspector(tuner.runs["run 1"])._facts.value


class Reshuffling:
    """It keeps half of a layer's weights, but a different half each time, and changes values too."""

    steps = np.array([5, 12, 30])
    magnitude_cuts = None

    def __init__(self, seed):
        self.decisions = Decisions(seed, np.column_stack([self.steps, np.full(3, 480)]))

    def edit(self, session, step, batch):
        rng = np.random.default_rng([self.decisions.rule, step])
        weights, _ = session.weights()["conv_1"]
        masks = {"dense_1": rng.permutation(960).reshape(20, 48) < 480}
        values = {("conv_1", Buffer.WEIGHTS): -weights} if step == 30 else {}
        return Edit(masks, {("dense_1", Buffer.BIAS): np.arange(20) == step}, values)

    def floor_warnings(self, alive):
        return []

    layers = ("dense_1",)
    start_warnings = list


def test_the_native_engine_revives_weights_and_takes_values_as_the_plain_edit_does(
    leave_the_native_engine, monkeypatch
):
    monkeypatch.setattr(Setup, "pruner", Reshuffling(0))
    early, native = (experiment(None).run(progress=False, until_step=step) for step in (6, None))
    before, after = (run.network.params["dense_1"] for run in (early, native))
    revived = after[Buffer.MASK] & ~before[Buffer.MASK]
    assert revived.any()
    assert after[Buffer.WEIGHTS][revived].all()
    assert isinstance(setup_of(native.experiment).backend.engine, NativeEngine)
    leave_the_native_engine()
    assert_alike(experiment(None).run(progress=False), native)


def test_equal_counts_under_another_rule_are_not_taken_for_equal_masks():
    assert first_difference(Reshuffling(0), Reshuffling(0)) is None
    assert first_difference(Reshuffling(0), Reshuffling(1)) == 5

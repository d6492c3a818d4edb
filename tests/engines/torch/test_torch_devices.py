"""What a GPU could break. The tests pass on the CPU, and tell most under `pytest --device cuda`."""

import numpy as np
import pytest

import workbench as wb
from tests.engines.torch import modules
from tests.engines.torch.modules import Convolving, Sequences, nn, placed, seeded, torch, trained
from workbench._runs.experiment import setup_of
from workbench.interop import TorchModel, TorchPruner

IMAGES = np.random.default_rng(0).normal(size=(200, 12, 12, 8)).astype(np.float32)


@pytest.fixture(autouse=True)
def usual_precision(monkeypatch):
    """PyTorch's default, under which a GPU's convolutions and recurrences round their inputs to three digits."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)


def convolutions():
    layers = [nn.Conv2d(8, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(32, 8, 6), nn.Flatten())


def images():
    return wb.Dataset(IMAGES, IMAGES[:, 0, 0].argmax(1))


@pytest.mark.slow
def test_convolutions_repeat_their_bits_and_the_users_settings_come_back(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    first, second = (trained(seeded(convolutions), images(), pruning=None) for _ in range(2))
    assert modules.result(first) == modules.result(second)
    assert (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic) == (True, False)


@pytest.mark.slow
def test_a_run_moves_between_the_device_and_the_cpu_and_still_knows_its_module(tmp_path):
    def pruned(module):
        return modules.experiment(module, data, pruning=wb.Pruning(modules.CUBIC, allocation="uniform"))

    data, path, module = images(), tmp_path / "run", placed(convolutions)
    run = pruned(module).run(progress=False, until_step=6, checkpoint=path)
    assert all(tensor.is_cpu for tensor in run.module.state_dict().values())
    on_cpu = wb.load_run(path, data, model=TorchModel(module, device="cpu"))
    assert modules.bits(on_cpu.module) == modules.bits(run.module)
    on_cpu.resume(progress=False, until_step=12).save(path)
    back = wb.load_run(path, data, model=TorchModel(module)).resume(progress=False)
    np.testing.assert_allclose(back.trace["loss"], run.resume(progress=False).trace["loss"], rtol=0.05)
    module[2] = nn.Tanh()
    with pytest.raises(ValueError, match="its forward gives other outputs"):
        wb.load_run(path, data, model=TorchModel(module))


def test_large_targets_get_their_units_back_through_a_last_convolution():
    data = wb.Dataset(IMAGES, 5000 + 1000 * IMAGES[:, 0, 0])
    assert setup_of(modules.experiment(seeded(convolutions), data)).backend.last_layer == "5."


def test_a_recurrence_may_end_in_probabilities():
    module = placed(lambda: nn.Sequential(Sequences(), nn.Softmax(1)))
    backend = setup_of(modules.experiment(TorchModel(module, channels_first=False))).backend
    assert backend.module_traits().heads == {False: "softmax", True: "softmax"}


@pytest.mark.parametrize("kind", [Convolving, Sequences])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_only_a_module_that_draws_is_given_a_generator(kind, dropout):
    rng_use = setup_of(modules.experiment(seeded(kind, dropout=dropout))).backend.module_traits().rng_use
    assert (rng_use[False], rng_use[True] != "none") == ("none", dropout > 0)


@pytest.mark.slow
def test_the_users_default_device_changes_nothing():
    """Any tensor that the package made on the "meta" device would have no values."""

    def use(module, other, own):
        run = trained(module, pruning=modules.CHANNELS)
        wb.interop.to_torch(run.network, into=other)
        pruner = TorchPruner(own, wb.Pruning(wb.OneShot(1, 0.5), pattern="channel", criterion="wanda"))
        own(x).sum().backward()
        pruner.step()
        pruned = wb.prune(modules.model_of(module), 0.3, data=modules.signals())
        return modules.result(run), *map(modules.bits, (other, own, pruned, wb.interop.to_torch(run.network)))

    x = placed(torch.randn, 4, 2, 8)
    first, second = ([placed(Convolving, 0.2), placed(Convolving), placed(Convolving)] for _ in range(2))
    with torch.device("meta"):
        inside = use(*first)
    assert inside == use(*second)

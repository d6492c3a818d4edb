"""A `TorchModel` whatever is switched on around it, however it ends, and when its settings change."""

import dataclasses
import functools
import random
import types

import numpy as np
import pytest

import workbench as wb
from tests.engines.torch import modules
from tests.engines.torch.modules import CUBIC, Calling, Convolving, F, nn, seeded, torch, trained
from tests.optional import DEVICE
from workbench import optim
from workbench._runs.experiment import record_of, setup_of

pytestmark = pytest.mark.filterwarnings("ignore:.*no better than always guessing")
WANDA = wb.Pruning(CUBIC, criterion="wanda", exclude=["finish.layer"], allocation="uniform")


class Mixed(Convolving):
    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.head(self.hidden(F.pad(x.flatten(1), (0, 20))))


@pytest.mark.parametrize("kind", [Convolving, Mixed])
def test_the_callers_autocast_changes_no_bit(kind):
    pruning = modules.CHANNELS if kind is Convolving else None
    device_type = torch.device(DEVICE).type
    with torch.autocast(device_type, torch.bfloat16):
        inside = trained(seeded(kind), pruning=pruning)
        assert torch.is_autocast_enabled(device_type)
    assert modules.result(inside) == modules.result(trained(seeded(kind), pruning=pruning))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("way", ["wrapper", "in place", "part", "forward", "function"])
def test_a_compiled_module_trains_as_the_plain_one_under_the_same_names(way):
    def build():
        return nn.Sequential(Calling(nn.Dropout(), 16), Calling(nn.Softmax(1)))

    module, pruning = seeded(build), WANDA.replace(exclude=["1.layer"])
    if way == "wrapper":
        module = torch.compile(module, backend="aot_eager")
    elif way == "in place":
        module.compile(backend="aot_eager")
    elif way == "part":
        module[0], module[1] = (torch.compile(it, backend="aot_eager") for it in module)
    elif way == "function":
        module[0].finish.register_forward_hook(torch.compile(lambda *it: it[2] + 0, backend="aot_eager"))
    else:
        module.forward = torch.compile(module.forward, backend="aot_eager")
    assert trained(module, pruning=pruning).trace.equals(trained(seeded(build), pruning=pruning).trace)


def test_a_lambda_that_would_train_the_users_own_layers_is_refused():
    module = Calling(None, 8)
    module.head = nn.Linear(8, 3)
    module.finish = lambda y: module.head(y)
    with pytest.raises(ValueError, match=r"reaches 'head\.weight' through a lambda"):
        modules.experiment(module)
    assert module.head.weight.grad is None


def heads(y):
    return y.unflatten(1, (2, -1))


def log_loss(y, labels):
    return F.nll_loss(y.log(), labels)


def binary_loss(y, labels):
    return F.binary_cross_entropy(y[:, 0], labels.float())


@pytest.mark.parametrize(
    ("finish", "outputs", "loss"),
    [
        (lambda y: y.softmax(1).clamp(1e-4, 1 - 1e-4), 3, log_loss),
        (lambda y: y.softmax(1) + 1e-6, 3, log_loss),
        (lambda y: heads(y).softmax(2).mean(1), 6, log_loss),
        (lambda y: (y[:, :2].softmax(1)[..., None] * heads(y[:, 2:]).softmax(2)).sum(1), 8, log_loss),
        (lambda y: y.log_softmax(1).exp(), 3, log_loss),
        (lambda y: (heads(y).softmax(2).mean(1) + 1e-8).log(), 6, F.nll_loss),
        (lambda y: y.sigmoid().clamp(0.01, 0.99), 1, binary_loss),
        (lambda y: y.sigmoid().mean(1, keepdim=True), 4, binary_loss),
        (lambda y: y.sigmoid().amax(1, keepdim=True), 4, binary_loss),
        (lambda y: y.softmax(1)[:, 1:], 2, binary_loss),
        (torch.sigmoid, 2, lambda y, labels: F.binary_cross_entropy(y, F.one_hot(labels).float())),
        (F.logsigmoid, 1, lambda y, labels: binary_loss(y.exp(), labels)),
        (lambda y: y / 100 + 1 / 3, 3, F.cross_entropy),
        (lambda y: -y.square(), 3, F.cross_entropy),
        (lambda y: y.sigmoid() * y, 3, F.cross_entropy),
        (lambda y: y / 50 + 0.5, 1, lambda y, labels: binary_loss(y.sigmoid(), labels)),
    ],
)
def test_probabilities_train_as_such_and_logits_as_logits(finish, outputs, loss):
    x, y = modules.signals().train
    module = seeded(Calling, finish, outputs)
    labels = np.unique(y if module(torch.ones(1, 16)).shape[1] == 3 else y == "low", return_inverse=True)[1]
    options = {"steps": wb.Steps(3, batch_size=len(x)), "optimizer": optim.SGD(0.5, momentum=0), "pruning": None}
    run = trained(module, wb.Dataset(x, labels, validation=(x[:9] + 1, labels[:9])), **options)
    optimizer, losses = torch.optim.SGD(module.parameters(), 0.5), []
    for _ in range(3):
        optimizer.zero_grad()
        (value := loss(module(torch.tensor(x).movedim(-1, 1)), torch.tensor(labels))).backward()
        optimizer.step()
        losses.append(value.item())
    np.testing.assert_allclose(run.trace["loss"], losses, rtol=1e-4)


def test_no_network_is_given_that_would_take_probabilities_for_logits():
    x, y = modules.signals().train
    data = wb.Dataset(x, y == "low")
    run = trained(seeded(Calling, lambda y: y.sigmoid().clamp(0.01, 0.99), 1), data)
    assert run.network.evaluate(*data.validation)["accuracy"] == run.history["val_accuracy"].iloc[-1]
    with pytest.raises(ValueError, match="do not come straight from a sigmoid"):
        _ = trained(seeded(Calling, lambda y: y.tanh() / 2 + 0.5, 1), data).network


@pytest.mark.slow
@pytest.mark.parametrize(
    ("finish", "bias", "targets"),
    [
        (nn.Identity(), True, lambda y: 5000 + 100 * y),
        (nn.Identity(), False, lambda y: 1000 * y),
        (nn.LeakyReLU(), True, lambda y: 3000 + 300 * y),
        (lambda y: 5000 + 100 * y, True, lambda y: 5000 + 100 * y),
        (nn.Softmax(1), True, lambda y: torch.tensor(y / 10).softmax(1).numpy()),
    ],
)
def test_targets_of_any_size_are_learnt_however_the_module_ends(finish, bias, targets):
    x = np.random.default_rng(0).normal(size=(300, 16)).astype(np.float32)
    module, y = seeded(Calling, finish), targets(x[:, :3])
    module.layer = seeded(nn.Linear, 16, 3, bias)
    options = {"steps": wb.Steps(1, batch_size=40, batches_per_superbatch=200), "pruning": None}
    run = trained(module, wb.Dataset(x, y), optimizer=optim.AdamW(optim.Cosine(0.1), weight_decay=0), **options)
    for predictions in (run.module(torch.tensor(x)).detach().numpy(), run.network.predict(x)):
        assert np.abs(predictions - y).mean() < 0.05 * y.std()


def test_a_module_that_can_take_no_scale_still_trains_and_says_why_it_is_slow():
    x = np.random.default_rng(0).normal(size=(100, 16))
    with pytest.warns(UserWarning, match="targets are about 5e.03 in size"):
        run = trained(seeded(Calling, nn.Softplus(), 1), wb.Dataset(x, 5000 + x[:, 0]))
    assert setup_of(run.experiment).spec.scaling is None


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_a_one_channel_convolution_may_flatten_with_view(axes):
    x = np.random.default_rng(0).normal(size=(120, *[3] * axes, 1))

    class Viewing(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x).view(len(x), -1))

    module = seeded(lambda: Viewing(getattr(nn, f"Conv{axes}d")(1, 4, 2), nn.Linear(4 * 2**axes, 2)))
    run = trained(module, data := wb.Dataset(x, x.reshape(120, -1)[:, 0] > 0), pruning=wb.Pruning(wb.OneShot(3, 0.3)))
    assert run.evaluate(x[:1], [True])["loss"] > 0
    assert (wb.prune(modules.model_of(module), 0.3, data=data)[1].weight == 0).any()


@pytest.mark.parametrize("criterion", ["magnitude", "wanda"])
def test_an_embedding_does_not_drain_the_other_layers_in_a_global_cut(criterion):
    def build():
        return nn.Sequential(nn.Embedding(10, 64), nn.Flatten(), nn.Linear(320, 10))

    pruning = wb.Pruning(wb.OneShot(1, 0.85), criterion=criterion)
    x = np.random.default_rng(0).integers(0, 10, (1000, 5))
    model, steps = modules.model_of(seeded(build), input_dtype=torch.int64), wb.Steps(5, batch_size=40)
    run = trained(model, wb.Dataset(x, x[:, 0]), pruning=pruning, steps=steps)
    assert run.history["val_accuracy"].iloc[-1] > 0.9
    pruner = wb.interop.TorchPruner(module := seeded(build), pruning)
    module(torch.tensor(x)).sum().backward()
    pruner.step()
    assert all(0.08 < mask.float().mean() < 0.35 for mask in pruner.masks.values())


RATES = {"global": 0.1}


@dataclasses.dataclass
class Settings:
    rate: float


def global_rate():
    return RATES["global"]


class Dropping(Convolving):
    """Its setting acts only in training, and only after `delay` calls."""

    def __init__(self, settings, read, delay):
        super().__init__()
        self._settings, self.read, self.delay, self.calls = settings, read, delay, 0

    def forward(self, x):
        self.calls += self.training
        return super().forward(F.dropout(x, self.read(self._settings), self.training and self.calls > self.delay))


HOLDERS = {
    "dict": lambda rate: ({"a": [{"rate": rate}]}, lambda it: it["a"][0]["rate"]),
    "dataclass": lambda rate: (Settings(rate), lambda it: it.rate),
    "namespace": lambda rate: (types.SimpleNamespace(rate=rate), lambda it: it.rate),
    "closure": lambda rate: (None, lambda _: rate),
    "partial": lambda rate: (1, functools.partial(min, rate)),
    "tensor": lambda rate: (torch.tensor(rate), float),
    "global": lambda rate: RATES.update({"global": rate}) or (None, lambda _: global_rate()),
}


def swept(module, folder):
    experiment = modules.experiment(module, steps=wb.Steps(1, batch_size=40, batches_per_superbatch=8))
    return wb.sweep(experiment, {"a": None}, seeds=1, directory=folder, progress=False)


@pytest.mark.slow
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_folder_keeps_a_run_for_each_setting(holder, tmp_path):
    def table(rate):
        return swept(seeded(Dropping, *HOLDERS[holder](rate), delay=6), tmp_path).table

    first = table(0.1)
    with pytest.warns(UserWarning, match="a setting of the module has changed"):
        second = table(0.5)
    assert first["val_loss"][0] != second["val_loss"][0]
    assert table(0.1).equals(first)  # Even the seconds.
    assert table(0.5).equals(second)


def test_a_run_that_was_kept_without_its_settings_is_checked_by_its_first_steps(tmp_path):
    def sweep(rate):
        return swept(seeded(Dropping, *HOLDERS["dict"](rate), delay=0), tmp_path)

    first = sweep(0.1)
    del record_of(run := first.runs["a", 0]).notes["module"]
    run.save(next(tmp_path.iterdir()))
    assert sweep(0.1).table.equals(first.table)
    with pytest.warns(UserWarning, match="first steps now have other losses"):
        assert sweep(0.15).table["val_loss"][0] != first.table["val_loss"][0]


def test_a_count_of_calls_and_pythons_random_numbers_are_no_change(tmp_path):
    calls, generator = [], random.Random(0)
    module = seeded(Dropping, None, lambda _: calls.append(1) or generator.random() / 2, 0)
    assert swept(module, tmp_path).table.equals(swept(module, tmp_path).table)

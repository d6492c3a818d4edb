"""An import keeps what the module does."""

import numpy as np
import pytest

import workbench as wb
from tests.graphs import ROUTES
from tests.interop.torch.test_heads import Headed, X, assert_trains_alike, labelled
from workbench import Buffer, optim
from workbench.interop import from_torch, to_torch

torch = pytest.importorskip("torch")
tnn, F = torch.nn, torch.nn.functional

SHARES = np.random.default_rng(1).dirichlet([1, 1, 1], len(X)).astype(np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("head", [torch.softmax, torch.log_softmax])
def test_a_regression_keeps_its_softmax_in_training_and_in_every_export(head, tmp_path):
    module = Headed(3, lambda m, x: head(x, 1))
    targets = SHARES if head is torch.softmax else np.log(SHARES)
    data = wb.Dataset(X, targets, validation=(X, targets))
    loss = F.mse_loss(module(torch.tensor(X)), torch.tensor(targets)).item()
    assert from_torch(module, (6,)).evaluate(X, targets)["loss"] == pytest.approx(loss, rel=1e-5)
    run = assert_trains_alike(module, data, lambda outputs: F.mse_loss(outputs, torch.tensor(targets)))
    wanted = to_torch(run.network, into=module)(torch.tensor(X)).detach().numpy()
    run.save(tmp_path / "run")
    for route in ROUTES.values():
        np.testing.assert_allclose(route(wb.load_run(tmp_path / "run").network, X, tmp_path), wanted, atol=1e-5)
    np.testing.assert_allclose(wb.interop.from_onnx(tmp_path / "network.onnx").predict(X), wanted, atol=1e-5)
    assert np.array_equal(run.network.predict(X[:1]), run.network.predict(X)[:1])
    np.testing.assert_allclose(run.network.quantize(data).predict(X), wanted, atol=0.03)


def test_the_softmax_is_remembered_through_a_file_a_cut_and_a_teacher(tmp_path):
    module = Headed(3, lambda m, x: x.softmax(1))
    shares = module(torch.tensor(X)).detach().numpy()
    data = wb.Dataset(X, shares, validation=(X, shares))
    from_torch(module, (6,)).save(tmp_path / "network")
    network = wb.load_network(tmp_path / "network")
    np.testing.assert_allclose(wb.prune(network, 0.1, data=data).predict(X), shares, atol=0.02)
    np.testing.assert_allclose(network.quantize(data).predict(X), shares, atol=0.01)
    taught = wb.Experiment(network, data, steps=wb.Steps(1, batch_size=70), loss=wb.Loss(teacher=network))
    assert taught.run(progress=False).history["loss"].iloc[0] < 1e-10


def test_a_regression_that_becomes_a_classifier_gives_logits_again():
    module, (classes, labels) = Headed(3, lambda m, x: x.softmax(1)), labelled(3)
    options = {"steps": wb.Steps(1, batch_size=70), "optimizer": optim.SGD(0)}
    regression = wb.Experiment(from_torch(module, (6,)), wb.Dataset(X, SHARES, validation=(X, SHARES)), **options)
    run = wb.Experiment(regression.run(progress=False).network, classes, **options).run(progress=False)
    assert run.history["loss"].iloc[0] == pytest.approx(F.nll_loss(module(torch.tensor(X)).log(), labels).item())


def test_frozen_layers_stay_as_they_are_for_good(tmp_path):
    module, (data, _) = Headed(3, lambda m, x: x), labelled(3)
    module.body[0].requires_grad_(False)
    from_torch(module, (6,)).save(tmp_path / "network")
    network = wb.load_network(tmp_path / "network")
    for sparsity in (0.3, 0.5):
        pruning = wb.Pruning(wb.OneShot(1, sparsity))
        experiment = wb.Experiment(network, data, steps=wb.Steps(3, batch_size=70), pruning=pruning)
        experiment.run(progress=False).save(tmp_path / "run")
        network = wb.load_run(tmp_path / "run").network
    back = to_torch(wb.prune(network, 0.75, data=data))
    for name, before in module.named_parameters():
        after = back.get_parameter(name)
        assert torch.equal(before, after) == name.startswith("body.0") != after.requires_grad


def test_a_frozen_layer_and_a_head_of_zeros_train_as_in_pytorch():
    module, (data, labels) = Headed(3, lambda m, x: x), labelled(3)
    module.body[0].requires_grad_(False)
    tnn.init.zeros_(module.body[2].weight)
    assert_trains_alike(module, data, lambda outputs: F.cross_entropy(outputs, labels))


def test_a_module_that_is_frozen_as_a_whole_can_be_pruned():
    with pytest.warns(UserWarning, match="every layer of the module is frozen"):
        network = from_torch(Headed(3, lambda m, x: x).requires_grad_(False), (6,))
    assert wb.prune(network, 0.5).sparsity == 0.5


def test_a_layer_of_zeros_is_alive_after_onnx_too(tmp_path):
    pytest.importorskip("onnxruntime")
    network = from_torch(Headed(3, lambda m, x: x), (6,))
    network.params["body.2"][Buffer.WEIGHTS][:] = 0
    wb.interop.to_onnx(network, tmp_path / "model.onnx")
    assert wb.interop.from_onnx(tmp_path / "model.onnx").sparsity == 0


class AlwaysOn(tnn.Dropout):
    def train(self, mode=True):
        return self


@pytest.mark.parametrize(
    "head",
    [lambda m, x: F.dropout(x), lambda m, x: torch.dropout(x, 0.2, True), lambda m, x: m.always_on(x)],
)
def test_a_dropout_that_stays_on_is_named(head):
    module = Headed(3, head)
    module.always_on = AlwaysOn()
    with pytest.warns(UserWarning, match=r"a dropout \(.*test_import_traits.py, line \d+\) stays on in eval mode"):
        from_torch(module, (6,))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_one_channel_cnn_may_flatten_with_view(rank):
    class Reader(tnn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.head = getattr(tnn, f"Conv{rank}d")(1, 4, 3), tnn.Linear(4 * 3**rank, 2)

        def forward(self, x):
            return self.head(self.conv(x).relu().view(x.size(0), -1))

    module, x = Reader(), torch.randn(3, 1, *[5] * rank)
    network = from_torch(module, (*[5] * rank, 1))
    np.testing.assert_allclose(network.predict(x.movedim(1, -1).numpy()), module(x).detach(), atol=1e-5)
    assert to_torch(network, into=module) is module


@pytest.mark.parametrize(
    "head",
    [
        lambda m, x: x[:, :1].sigmoid().clamp(1e-6, 1 - 1e-6),
        lambda m, x: x.sigmoid().mean(1, keepdim=True),
        lambda m, x: (x[:, :1].sigmoid() + x[:, 1:].sigmoid()) / 2,
    ],
    ids=["clamped", "pooled", "averaged"],
)
def test_probabilities_behind_the_sigmoid_are_not_taken_for_logits(head):
    module, (data, _) = Headed(2, head), labelled(2)
    chances = module(torch.tensor(X)).detach().numpy()[:, 0]
    network = from_torch(module, (6,))
    network.classes = data.classes
    np.testing.assert_allclose(network.predict_proba(X)[:, 1], chances, atol=1e-6)
    assert np.array_equal(network.predict_labels(X), chances > 0.5)
    with pytest.raises(ValueError, match="make the sigmoid its last layer"):
        wb.Experiment(network, data, steps=wb.Steps(1, batch_size=70)).run(progress=False)


def test_a_module_comes_and_goes_inside_the_callers_autocast():
    module = Headed(3, lambda m, x: x)
    with torch.autocast("cpu", torch.bfloat16):
        network = from_torch(module, (6,))
        to_torch(network, into=module)
    np.testing.assert_allclose(network.predict(X), module(torch.tensor(X)).detach(), atol=1e-6)

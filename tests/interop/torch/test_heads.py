"""A head gives the module's probabilities, and training applies it once."""

import numpy as np
import pytest

import workbench as wb
from workbench import optim
from workbench.interop import from_torch, to_torch

torch = pytest.importorskip("torch")
tnn, F = torch.nn, torch.nn.functional

X = np.random.default_rng(0).normal(size=(70, 6)).astype(np.float32)


class Headed(tnn.Module):
    def __init__(self, outputs, head):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = tnn.Sequential(tnn.Linear(6, 8), tnn.Tanh(), tnn.Linear(8, outputs)), head

    def forward(self, x):
        return self.head(self, self.body(x))


def labelled(classes):
    labels = X[:, :classes].argmax(axis=1)
    return wb.Dataset(X, labels, validation=(X, labels)), torch.tensor(labels)


def assert_trains_alike(module, data, loss):
    """Ten steps on the whole set, where the order of samples does not matter."""
    steps = wb.Steps(10, batch_size=len(X))
    run = wb.Experiment(from_torch(module, (6,)), data, steps=steps, optimizer=optim.SGD(0.5)).run(progress=False)
    optimizer, losses = torch.optim.SGD(module.parameters(), 0.5), []
    for _ in range(11):
        optimizer.zero_grad()
        losses.append(loss(module(torch.tensor(X))))
        losses[-1].backward()
        optimizer.step()
    np.testing.assert_allclose(run.history["loss"], [it.item() for it in losses[:-1]], rtol=1e-4)
    np.testing.assert_allclose(run.history["val_loss"], [it.item() for it in losses[1:]], rtol=1e-4)
    return run


@pytest.mark.parametrize(
    ("head", "logarithm"),
    [
        (lambda m, x: x.softmax(-1), torch.log),
        (lambda m, x: F.log_softmax(x, 1), torch.clone),
        (lambda m, x: torch.softmax(x, 1).log(), torch.clone),
        (lambda m, x: x if m.training else x.softmax(1), lambda x: x.log_softmax(1)),
    ],
)
def test_a_softmax_is_left_out(head, logarithm):
    (data, labels), module = labelled(3), Headed(3, head)
    logits = torch.tensor(from_torch(module, (6,)).predict(X))
    torch.testing.assert_close(logits.log_softmax(1), logarithm(module(torch.tensor(X))))
    assert_trains_alike(module, data, lambda outputs: F.nll_loss(logarithm(outputs), labels))


@pytest.mark.slow
@pytest.mark.parametrize(("outputs", "classes"), [(1, 2), (2, 2), (3, 3)])
def test_a_sigmoid_stays_and_a_classifier_trains_by_binary_cross_entropy(outputs, classes, tmp_path):
    (data, labels), module = labelled(classes), Headed(outputs, lambda m, x: x.sigmoid().squeeze(-1))
    np.testing.assert_allclose(
        from_torch(module, (6,)).predict(X).squeeze(), module(torch.tensor(X)).detach(), atol=1e-6
    )
    targets = (labels if outputs == 1 else F.one_hot(labels)).float()
    run = assert_trains_alike(module, data, lambda chances: F.binary_cross_entropy(chances, targets))
    chances = run.network.predict(X)
    guesses = chances[:, 0] > 0.5 if outputs == 1 else chances.argmax(axis=1)
    assert run.history["val_accuracy"].iloc[-1] == (guesses == labels.numpy()).mean() > 0.7
    run.network.save(tmp_path / "network")
    again = wb.load_network(tmp_path / "network")
    np.testing.assert_allclose(to_torch(again, into=module)(torch.tensor(X)).detach(), chances.squeeze(), atol=1e-6)


def test_a_regression_trains_through_its_sigmoid():
    targets = np.abs(np.tanh(X[:, :2]))
    module, data = Headed(2, lambda m, x: x.sigmoid()), wb.Dataset(X, targets, validation=(X, targets))
    assert_trains_alike(module, data, lambda outputs: F.mse_loss(outputs, torch.tensor(targets)))

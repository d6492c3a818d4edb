import numpy as np
import pytest

import workbench as wb
from workbench import nn, optim
from workbench._training.steps import Shuffle

torch = pytest.importorskip("torch")
torch.set_num_threads(1)

STEPS, SAMPLES, FEATURES = 20, 260, 37
W, B, MASK = wb.Buffer.WEIGHTS, wb.Buffer.BIAS, wb.Buffer.MASK
OPTIMIZERS = {
    "sgd": (optim.SGD(0.1), lambda p: torch.optim.SGD(p, 0.1)),
    "momentum": (
        optim.SGD(0.03, momentum=0.9, weight_decay=0.05),
        lambda p: torch.optim.SGD(p, 0.03, momentum=0.9, weight_decay=0.05),
    ),
    "adamw": (optim.AdamW(), lambda p: torch.optim.AdamW(p)),
    "tuned adamw": (
        optim.AdamW(3e-3, betas=(0.7, 0.9), eps=1e-4, weight_decay=0.5),
        lambda p: torch.optim.AdamW(p, 3e-3, betas=(0.7, 0.9), eps=1e-4, weight_decay=0.5),
    ),
    "rmsprop": (optim.RMSProp(3e-4), lambda p: torch.optim.RMSprop(p, 3e-4)),
    "adagrad": (optim.AdaGrad(3e-3), lambda p: torch.optim.Adagrad(p, 3e-3)),
}


def make_experiment(optimizer, batch_size, units, density, regression=False):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(SAMPLES, FEATURES)).astype(np.float32)
    y = x[:, :5] * x[:, 5:10] if regression else x[:, :5].argmax(axis=1)
    network = nn.Sequential([nn.Dense(units), nn.Tanh(), nn.Dense(5)]).build((FEATURES,), seed=3)
    for name in ("dense_1", "dense_2"):
        mask = network.params[name][MASK]
        mask[...] = rng.random(mask.shape) < density
        mask[0, 0] = True
    steps = wb.Steps(2, batch_size=batch_size, batches_per_superbatch=STEPS // 2)
    return wb.Experiment(network, wb.Dataset(x, y, validation=(x[:50], y[:50])), steps=steps, optimizer=optimizer)


def assert_trains_like_pytorch(experiment, make_optimizer, make_scheduler=None):
    start = [experiment.model.params[name] for name in ("dense_1", "dense_2")]
    masks = [torch.tensor(store[MASK]) for store in start]
    w1, b1, w2, b2 = tensors = [
        torch.tensor(store[key], dtype=torch.float64, requires_grad=True) for store in start for key in (W, B)
    ]
    x, y = (torch.tensor(np.array(part)) for part in experiment.data.train)

    def loss_on(rows):
        outputs = torch.tanh(x[rows].double() @ (w1 * masks[0]).T + b1) @ (w2 * masks[1]).T + b2
        if experiment.data.classes is None:
            return torch.nn.functional.mse_loss(outputs, y[rows].double())
        return torch.nn.functional.cross_entropy(outputs, y[rows].long())

    optimizer, losses = make_optimizer(tensors), []
    scheduler = make_scheduler and make_scheduler(optimizer)
    for rows in Shuffle(SAMPLES, experiment.steps.batch_size, experiment.seed).batches(0, STEPS):
        optimizer.zero_grad()
        (loss := loss_on(rows)).backward()
        losses.append(loss.item())
        optimizer.step()
        if scheduler:
            scheduler.step()

    run = experiment.run(progress=False)
    np.testing.assert_allclose(run.trace["loss"], losses, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(run.history["val_loss"].iloc[-1], loss_on(slice(50)).item(), rtol=1e-4)
    trained = [run.network.params[name] for name in ("dense_1", "dense_2")]
    for before, store, weights, bias in zip(start, trained, (w1, w2), (b1, b2), strict=True):
        assert np.abs(store[W] - before[W]).max() > 1e-3
        assert not store[W][~before[MASK]].any()
        np.testing.assert_allclose(store[W], weights.detach().numpy() * before[MASK], rtol=0, atol=2e-5)
        np.testing.assert_allclose(store[B], bias.detach().numpy(), rtol=0, atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("density", [1, 0.1], ids=["dense", "sparse"])
@pytest.mark.parametrize("units", [1, 7, 301])
@pytest.mark.parametrize("batch_size", [1, 63, 65, 200])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_twenty_steps_agree(name, batch_size, units, density):
    ours, theirs = OPTIMIZERS[name]
    assert_trains_like_pytorch(make_experiment(ours, batch_size, units, density), theirs)


@pytest.mark.parametrize("density", [1, 0.1], ids=["dense", "sparse"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_twenty_steps_of_regression_agree(name, density):
    ours, theirs = OPTIMIZERS[name]
    assert_trains_like_pytorch(make_experiment(ours, 65, 7, density, regression=True), theirs)


@pytest.mark.parametrize(
    ("lr", "make_scheduler"),
    [
        (optim.Cosine(0.1, final=0.01), lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, STEPS, 0.01)),
        (optim.StepDecay(0.1, [5, 12], factor=0.3), lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [5, 12], 0.3)),
    ],
    ids=["cosine", "step decay"],
)
def test_learning_rate_schedules_agree(lr, make_scheduler):
    assert_trains_like_pytorch(make_experiment(optim.SGD(lr), 65, 7, 1), OPTIMIZERS["sgd"][1], make_scheduler)

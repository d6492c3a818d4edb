"""The experiments behind `fixtures/7d5b598`, which that commit wrote. Never change them."""

import hashlib

import numpy as np
import pandas as pd

import workbench as wb
from tests.training import cases
from workbench import nn, optim

SCHEDULE = wb.Cubic(15, 35, 0.45, frequency=4)
VARIANTS = {"dense": None, "weights": wb.Pruning(SCHEDULE), "channels": wb.Pruning(SCHEDULE, pattern="channel")}


def small():
    model = nn.Sequential([nn.Flatten(), nn.Dense(8), nn.ReLU(), nn.Dense(6), nn.ReLU(), nn.Dense(3)])
    steps = wb.Steps(4, batch_size=70, batches_per_superbatch=12)
    return wb.Experiment(model, cases.signals(), steps=steps, optimizer=optim.AdamW(0.02))


def pooling():
    features = [nn.Conv(6, 3, padding=1), nn.ReLU(), nn.MaxPool(2), nn.Flatten()]
    return small().replace(model=nn.Sequential([*features, nn.Dense(3)]))


def digest(network):
    return hashlib.sha256(repr(sorted(cases.bits(network).items())).encode()).hexdigest()[:16]


def _every_layer():
    block = nn.Residual([nn.Conv(4, 3, padding="same", groups=2), nn.Tanh()], shortcut=[nn.Conv(4, 1)], name="block")
    features = [nn.Conv(4, 2, padding=[(1, 0)], dilation=2, bias=False), nn.BatchNorm(), nn.LeakyReLU(0.2), block]
    pools = [nn.MaxPool(2, stride=1), nn.AvgPool(2), nn.AdaptiveAvgPool(2), nn.Flatten()]
    return nn.Sequential([*features, *pools, nn.Dropout(0.1), nn.Dense(5, name="tête"), nn.Sigmoid(), nn.Dense(3)])


def _starting_network():
    network = small().model.build((8, 2))
    for salt, store in enumerate(network.params.values()):
        for key in (wb.Buffer.WEIGHTS, wb.Buffer.BIAS):
            if key in store:
                store[key][...] = cases.scrambled(store[key].size, salt).reshape(store[key].shape)
        if wb.Buffer.MASK in store:
            store[wb.Buffer.MASK][...] = store[wb.Buffer.WEIGHTS] > -0.5
    return network


def keyed_experiments():
    """Between them, everything that goes into an experiment's key. No number here depends on the processor."""
    base, x = small(), cases.scrambled(100 * 4).reshape(100, 4)
    frame = pd.DataFrame({"load": [-1.0, 1.0] * 50, "line": list("ABBA") * 25, "result": list("xyzz") * 25})
    pixels = (128 * x + 128).astype(np.uint8)
    prunings = {
        **VARIANTS,
        "linear": wb.Pruning(wb.Linear(0, 40, 0.5, initial_sparsity=0.1), criterion="taylor", allocation="uniform"),
        "polynomial": wb.Pruning(wb.Polynomial(0, 40, 0.5, power=2), criterion="lamp", min_density=0.1),
        "one shot": wb.Pruning(wb.OneShot(7, 0.5), pattern=wb.NM(2, 4), exclude=["dense_3"]),
        "iterative": wb.Pruning(wb.Iterative(0, 40, 0.5, rounds=3), pattern=wb.Block(2, 1), allocation="erk"),
        "piecewise": wb.Pruning(wb.Piecewise({3: 0.2, 9: 0.6}), criterion="wanda", allocation={"dense_1": 0.5}),
    }
    changes = {
        **{name: {"pruning": pruning} for name, pruning in prunings.items()},
        "sgd": {"optimizer": optim.SGD(optim.StepDecay(0.1, [10, 20], factor=0.5), momentum=0.9), "seed": 3},
        "rmsprop": {"optimizer": optim.RMSProp(optim.Cosine(0.01, warmup_steps=3))},
        "adagrad": {"optimizer": optim.AdaGrad(0.1), "steps": wb.Steps(2)},
        "every layer": {"model": _every_layer()},
        "from a network": {"model": _starting_network()},
        "regression": {"data": wb.Dataset(x, x[:, :3], validation=(x[:9], x[:9, :3]))},
        "uint8": {"data": wb.Dataset(pixels, np.arange(100) % 3, validation=(pixels[:9], np.arange(9) % 3))},
        "table": {"data": wb.Dataset.from_frame(frame, "result", validation=frame[:8])},
    }
    return {name: base.replace(**change) for name, change in changes.items()}

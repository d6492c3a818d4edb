"""Networks to exchange with other tools, and the means to compare them."""

import warnings

import numpy as np

import workbench as wb
from tests import models
from workbench import nn


def cnn(input_shape):
    features = [nn.Conv(6, 3, padding=1), nn.BatchNorm(), nn.ReLU(), nn.MaxPool(2), nn.Conv(8, 2), nn.Tanh()]
    return nn.Sequential([*features, nn.Flatten(), nn.Dropout(0.25), nn.Dense(9), nn.ReLU(), nn.Dense(4)]), input_shape


MODELS = {
    "mlp": models.lenet(),
    "cnn1d": cnn((13, 3)),
    "cnn2d": cnn((9, 8, 3)),
    "cnn3d": cnn((6, 7, 8, 2)),
    "ds_cnn": models.ds_cnn(),
    "resnet8": models.resnet8(),
}
STATES = ["dense", "pruned", "compacted"]

# Each has a flatten whose order matters.
FLATTENS = {
    "dense": [nn.Flatten(), nn.Dense(5)],
    "batch norm": [nn.Flatten(), nn.BatchNorm(), nn.LeakyReLU(0.2), nn.Dropout(0.5), nn.Dense(5)],
    "twice": [nn.Flatten(), nn.Sigmoid(), nn.Flatten(), nn.Dense(5), nn.BatchNorm()],
    "last": [nn.Conv(3, 2), nn.Flatten()],
    "last but for a batch norm": [nn.Flatten(), nn.BatchNorm(), nn.ReLU()],
    "flat residual": [nn.Flatten(), nn.Residual([nn.Dense(7), nn.Tanh(), nn.Dense(24), nn.BatchNorm()]), nn.Dense(5)],
    "flat residual last": [nn.Flatten(), nn.Residual([nn.Dense(24)])],
    "in both branches": [nn.Residual([nn.Conv(4, (2, 2)), nn.Flatten(), nn.Dense(24)], shortcut=[nn.Flatten()])],
    "two orders added": [nn.Residual([nn.Conv(4, (2, 2)), nn.Flatten()], shortcut=[nn.Flatten()]), nn.Dense(5)],
}
FLATTEN_SHAPE = (3, 4, 2)

CONVS = {
    "same, even kernel": (nn.Conv(4, (4, 2), padding="same"), (7, 6, 2)),
    "same, strided": (nn.Conv(4, 3, stride=2, padding="same"), (8, 7, 2)),
    "same, dilated": (nn.Conv(4, 2, dilation=3, padding="same"), (9, 2)),
    "asymmetric 1d": (nn.Conv(4, 3, padding=((2, 0),)), (9, 2)),
    "asymmetric 3d": (nn.Conv(4, 2, padding=((0, 1), (2, 0), (1, 3)), bias=False), (3, 4, 5, 2)),
    "wider than the kernel": (nn.Conv(4, 1, padding=(2, 3)), (3, 4, 2)),
    "grouped": (nn.Conv(6, (3, 1), stride=(1, 2), padding=(1, 0), dilation=(2, 1), groups=2), (7, 6, 4)),
}


def trained_looking(model, input_shape):
    """A network whose signal neither fades nor explodes, and whose batch norms are not the identity."""
    network = (model if isinstance(model, nn.Sequential) else nn.Sequential(model)).build(input_shape)
    rng = np.random.default_rng(1)
    for store in network.params.values():
        if wb.Buffer.MASK in store:
            store[wb.Buffer.WEIGHTS] *= 2
        if wb.Buffer.RUNNING_VAR in store:
            for key in (wb.Buffer.WEIGHTS, wb.Buffer.RUNNING_VAR):
                store[key][:] = rng.uniform(0.7, 1.4, store[key].shape)
            for key in (wb.Buffer.BIAS, wb.Buffer.RUNNING_MEAN):
                store[key][:] = rng.uniform(-0.3, 0.3, store[key].shape)
    return network


def network_in_state(name, state):
    model, input_shape = MODELS[name]
    network = trained_looking(model, input_shape)
    if state == "dense":
        return network
    x = samples(input_shape, 8)
    y = np.zeros((8, *model.output_shape(input_shape)), np.float32)
    pattern = "channel" if state == "compacted" else "unstructured"
    experiment = wb.Experiment(
        network,
        wb.Dataset(x, y, validation=(x, y), task="regression"),
        steps=wb.Steps(1, batch_size=8),
        pruning=wb.Pruning(wb.OneShot(0, 0.6), pattern=pattern, allocation="uniform"),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*unreachable with pattern 'channel'")  # Whole channels rarely make 60%.
        pruned = experiment.run(progress=False).network
    assert pruned.sparsity > 0.3
    if state == "pruned":
        return pruned
    compacted = pruned.compact()
    assert compacted.summary()["weights"].sum() < pruned.summary()["weights"].sum()
    return compacted


def random_pools(count):
    """Valid (pool, input shape) pairs that mix all the options."""
    rng = np.random.default_rng(2)
    while count:
        rank = int(rng.integers(1, 4))
        kernel, stride, dilation, outputs = (tuple(rng.integers(1, high, rank)) for high in (5, 5, 4, 6))
        options = {"stride": stride, "padding": tuple(rng.integers(0, np.array(kernel) // 2 + 1))}
        options["ceil_mode"], count_padding = rng.random(2) < 0.6
        pool = [
            nn.MaxPool(kernel, dilation=dilation, **options),
            nn.MaxPool(kernel, **options),
            nn.AvgPool(kernel, count_include_pad=count_padding, **options),
            nn.AvgPool(kernel, count_include_pad=not count_padding, **options),
            nn.AdaptiveAvgPool(outputs),
        ][count % 5]
        input_shape = (*map(int, rng.integers(4 if rank == 3 else 1, 10, rank)), 3)
        try:
            pool.output_shape(input_shape)
        except ValueError:
            continue
        count -= 1
        yield pool, input_shape


def samples(input_shape, count=5):
    return np.random.default_rng(3).standard_normal((count, *input_shape), np.float32)


def first(x):
    return np.ascontiguousarray(np.moveaxis(x, -1, 1))


def assert_agrees(network, run_other, input_shape, count=5):
    """`run_other` maps channels-first arrays to channels-first arrays."""
    x = samples(input_shape, count)
    ours, theirs = first(network.predict(x)), run_other(first(x))
    assert count == 1 or np.ptp(ours, axis=0).max() > 1e-3, "the outputs hardly depend on the input"
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4, strict=True)


def torch_runner(module):
    import torch

    return lambda x: module.eval()(torch.from_numpy(x)).detach().numpy()

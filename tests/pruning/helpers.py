"""Drives a Pruner on plain arrays, with no training."""

from types import SimpleNamespace

import numpy as np

import workbench as wb
from workbench import nn
from workbench._graph.parameters import initial_params
from workbench._ops.containers import build_graph
from workbench._pruning.criteria import needs_probe
from workbench._pruning.pruner import Pruner


class Bench:
    """A model's weights and masks, to which cuts are applied as the training loop would."""

    def __init__(self, model, input_shape, seed=0):
        self.graph = build_graph(model, input_shape)
        self.params = initial_params(self.graph, seed)
        self.rng = np.random.default_rng(seed)
        self.weights = {node.name: self.params[node.name][wb.Buffer.WEIGHTS] for node in self.graph.weighted}
        self.masks = {node.name: self.params[node.name][wb.Buffer.MASK] for node in self.graph.weighted}

    @classmethod
    def of(cls, *matrices):
        """Dense layers with these weights."""
        matrices = [np.array(matrix, np.float32, ndmin=2) for matrix in matrices]
        bench = cls(nn.Sequential([nn.Dense(len(matrix)) for matrix in matrices]), matrices[0].shape[1:])
        for weights, matrix in zip(bench.weights.values(), matrices, strict=True):
            weights[...] = matrix
        return bench

    @property
    def alive(self):
        return {name: int(mask.sum()) for name, mask in self.masks.items()}

    def lists(self):
        return [mask.astype(int).ravel().tolist() for mask in self.masks.values()]

    def pruner(self, pruning, total_steps=1000, seed=0):
        masks = {name: mask.copy() for name, mask in self.masks.items()}
        return Pruner(pruning, self.graph, masks, total_steps=total_steps, seed=seed)

    def shake(self):
        """Stands in for training between cuts."""
        for weights in self.weights.values():
            weights += self.rng.normal(0, weights.std() / 2 + 1e-3, weights.shape).astype(np.float32)

    def random_probe(self):
        return {
            node.name: SimpleNamespace(
                gradients=self.rng.normal(size=self.masks[node.name].shape).astype(np.float32),
                inputs=self.rng.normal(size=(3, *node.input_shape)).astype(np.float32),
            )
            for node in self.graph.weighted
        }

    def cut(self, pruner, step, probe=None):
        if probe is None and needs_probe(pruner.pruning.criterion):
            probe = self.random_probe()
        weights = {name: (self.weights[name] * mask, mask.copy()) for name, mask in self.masks.items()}
        cut = pruner.edit(SimpleNamespace(weights=lambda: weights, probe=lambda step, batch: probe), step, None)
        for name, mask in cut.masks.items():
            self.masks[name][...] = mask
            self.weights[name] *= mask
        for (name, key), entries in cut.cleared.items():
            self.params[name][key][entries] = 0
        return cut

    def prune(self, sparsity, probe=None, **options):
        self.cut(self.pruner(wb.Pruning(wb.OneShot(0, sparsity), **options)), 0, probe)
        return self


def random_model(rng):
    """A small model of every kind of layer, with odd sizes."""

    def width():
        return int(rng.integers(2, 8))

    def pick(*options):
        return options[rng.integers(len(options))]

    def activation():
        return pick([nn.ReLU()], [nn.Tanh()], [nn.Sigmoid()], [nn.LeakyReLU(0.2)], [nn.BatchNorm(), nn.ReLU()])

    layers, shape = [], (width(),)
    if rng.random() < 0.7:
        shape, channels = pick((11, 2), (9, 8, 3)), 2 * width()
        layers += [nn.Conv(channels, 2, padding=pick(0, 1)), *activation()]
        for _ in range(rng.integers(4)):
            bias = bool(rng.integers(2))
            inner = [nn.Conv(width(), 3, padding=1), *activation()]
            layers += pick(
                [nn.Conv(channels, 3, padding=1, groups=channels, bias=bias)],
                [nn.Conv(2 * channels, 1, groups=channels), nn.Tanh(), nn.Conv(channels, 1, bias=bias)],
                [nn.Conv(channels, 1, groups=2, bias=bias)],
                [nn.Conv(channels, 2, padding="same", bias=bias)],
                [nn.Residual([*inner, nn.Conv(channels, 1, bias=bias)])],
                [nn.Residual([nn.Conv(channels, 1)], shortcut=[nn.Conv(channels, 1), nn.BatchNorm()])],
                [nn.AvgPool(3, stride=1, padding=1), nn.Conv(channels, 1)],
            )
            layers += activation()
        layers += [pick(nn.MaxPool(2), nn.AvgPool(3, stride=2, padding=1), nn.AdaptiveAvgPool(2)), nn.Flatten()]
    for _ in range(rng.integers(1, 3)):
        units = width()
        layers += [nn.Dense(units, bias=bool(rng.integers(2))), *activation(), *pick([], [nn.Dropout(0.1)])]
        if rng.random() < 0.3:
            layers.append(nn.Residual([nn.Dense(width()), *activation(), nn.Dense(units)]))
    return nn.Sequential([*layers, nn.Dense(3)]), shape

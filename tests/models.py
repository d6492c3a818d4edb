"""Well-known small models, each as (Sequential, input shape)."""

import numpy as np

from workbench import Buffer, nn


def lenet():
    return nn.Sequential([nn.Flatten(), nn.Dense(300), nn.ReLU(), nn.Dense(100), nn.ReLU(), nn.Dense(10)]), (28, 28, 1)


def small_cnn():
    features = [layer for width in (16, 32) for layer in (nn.Conv(width, 3, padding=1), nn.ReLU(), nn.MaxPool(2))]
    return nn.Sequential([*features, nn.Flatten(), nn.Dense(128), nn.ReLU(), nn.Dense(10)]), (28, 28, 1)


def _normed(channels, kernel_size, **options):
    return [nn.Conv(channels, kernel_size, padding="same", **options), nn.BatchNorm(), nn.ReLU()]


def ds_cnn():
    """The keyword-spotting network of MLPerf Tiny, without dropout."""
    layers = _normed(64, (10, 4), stride=2)
    for _ in range(4):
        layers += [*_normed(64, 3, groups=64), *_normed(64, 1)]
    return nn.Sequential([*layers, nn.AdaptiveAvgPool(1), nn.Flatten(), nn.Dense(12)]), (49, 10, 1)


def resnet8():
    """The image classifier of MLPerf Tiny."""
    layers = _normed(16, 3)
    for channels, stride in ((16, 1), (32, 2), (64, 2)):
        body = [*_normed(channels, 3, stride=stride), *_normed(channels, 3)[:-1]]
        shortcut = [nn.Conv(channels, 1, stride=stride)] if stride > 1 else []
        layers += [nn.Residual(body, shortcut=shortcut), nn.ReLU()]
    return nn.Sequential([*layers, nn.AdaptiveAvgPool(1), nn.Flatten(), nn.Dense(10)]), (32, 32, 3)


def inception():
    def block(width):
        narrow = width // 2
        branches = [
            _normed(width, 1),
            _normed(width, 1) + _normed(2 * width, 3),
            _normed(narrow, 1) + _normed(narrow, 5),
        ]
        return nn.Concat([*branches, [nn.MaxPool(3, stride=1, padding=1), *_normed(narrow, 1)]])

    layers = [*_normed(24, 3), nn.MaxPool(2), block(16), block(16), nn.MaxPool(2), block(32)]
    return nn.Sequential([*layers, nn.AdaptiveAvgPool(1), nn.Flatten(), nn.Dense(10)]), (32, 32, 3)


def mobilenet_v3():
    def swished(channels, kernel_size, **options):
        return [*_normed(channels, kernel_size, **options)[:-1], nn.Hardswish()]

    layers = swished(16, 3, stride=2)
    for wide, channels, kernel_size, stride in ((48, 16, 3, 1), (72, 24, 3, 2), (96, 24, 5, 1), (120, 40, 5, 2)):
        gate = nn.Gate([nn.AdaptiveAvgPool(1), nn.Conv(wide // 4, 1), nn.ReLU(), nn.Conv(wide, 1), nn.Hardsigmoid()])
        body = [*swished(wide, 1), *swished(wide, kernel_size, stride=stride, groups=wide), gate]
        body += _normed(channels, 1)[:-1]
        layers += body if stride > 1 else [nn.Residual(body)]
    return nn.Sequential([*layers, *swished(128, 1), nn.AdaptiveAvgPool(1), nn.Flatten(), nn.Dense(10)]), (32, 32, 3)


def tcn():
    layers = []
    for dilation in (1, 2, 4, 8):
        body = [nn.Conv(32, 3, padding=[(2 * dilation, 0)], dilation=dilation), nn.ReLU()] * 2
        layers += [nn.Residual(body, shortcut=[nn.Conv(32, 1)] if dilation == 1 else []), nn.ReLU()]
    return nn.Sequential([*layers, nn.AdaptiveAvgPool(1), nn.Flatten(), nn.Dense(10)]), (128, 9)


def thinned(network, density, seed=0):
    """Mask weights at random. Their values stay, since the mask alone says what is pruned."""
    rng = np.random.default_rng(seed)
    for store in network.params.values():
        if Buffer.MASK in store:
            store[Buffer.MASK][...] = rng.random(store[Buffer.MASK].shape) < density
    return network

"""Layers. Inputs are channels-last, and their spatial rank (1, 2 or 3) follows from their shape."""

from workbench._graph.node import BatchNorm, Conv, Dense, Dropout, Flatten, Layer, LeakyReLU, ReLU, Sigmoid, Tanh
from workbench._ops.containers import Residual, Sequential
from workbench._ops.pool import AdaptiveAvgPool, AvgPool, MaxPool

__all__ = [
    "AdaptiveAvgPool",
    "AvgPool",
    "BatchNorm",
    "Conv",
    "Dense",
    "Dropout",
    "Flatten",
    "Layer",
    "LeakyReLU",
    "MaxPool",
    "ReLU",
    "Residual",
    "Sequential",
    "Sigmoid",
    "Tanh",
]

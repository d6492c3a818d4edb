"""Layers. Inputs are channels-last, and their spatial rank (1, 2 or 3) follows from their shape."""

from workbench._graph.node import Layer
from workbench._ops.activations import LeakyReLU, ReLU, Sigmoid, Tanh
from workbench._ops.containers import Residual, Sequential
from workbench._ops.dropout import Dropout
from workbench._ops.linear import Conv, Dense
from workbench._ops.norm import BatchNorm
from workbench._ops.pool import AdaptiveAvgPool, AvgPool, MaxPool
from workbench._ops.reshape import Flatten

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

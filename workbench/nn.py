"""Layers. Inputs are channels-last, and their spatial rank (1, 2 or 3) follows from their shape."""

from workbench._graph.node import Layer
from workbench._ops.activations import (
    ELU,
    GELU,
    Clip,
    Hardsigmoid,
    Hardswish,
    LeakyReLU,
    PReLU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Tanh,
)
from workbench._ops.containers import Concat, Gate, Residual, Sequential
from workbench._ops.dropout import Dropout
from workbench._ops.linear import Conv, Dense
from workbench._ops.norm import BatchNorm
from workbench._ops.pool import AdaptiveAvgPool, AdaptiveMaxPool, AvgPool, MaxPool
from workbench._ops.reshape import Flatten

__all__ = [
    "ELU",
    "GELU",
    "AdaptiveAvgPool",
    "AdaptiveMaxPool",
    "AvgPool",
    "BatchNorm",
    "Clip",
    "Concat",
    "Conv",
    "Dense",
    "Dropout",
    "Flatten",
    "Gate",
    "Hardsigmoid",
    "Hardswish",
    "Layer",
    "LeakyReLU",
    "MaxPool",
    "PReLU",
    "ReLU",
    "ReLU6",
    "Residual",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Tanh",
]

"""Optimizers, with PyTorch's formulas and defaults, and learning-rate schedules."""

from workbench._training.optimizers import SGD, AdaGrad, AdamW, Cosine, RMSProp, StepDecay

__all__ = ["SGD", "AdaGrad", "AdamW", "Cosine", "RMSProp", "StepDecay"]

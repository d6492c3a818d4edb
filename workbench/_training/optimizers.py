"""Optimizers: frozen values that tell the engine which update to make. The formulas are PyTorch's."""

from collections.abc import Sized
from dataclasses import KW_ONLY, dataclass

from workbench._checks import real_number
from workbench._engine.state import UpdateRule
from workbench._training.rates import LearningRate, checked_rate
from workbench._values import Value


@dataclass(frozen=True, repr=False)
class Optimizer(Value):
    lr: LearningRate

    def __post_init__(self) -> None:
        self._set(lr=checked_rate(self.lr))

    def _rule(self) -> UpdateRule:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class SGD(Optimizer):
    """Stochastic gradient descent: `v = momentum * v + g + weight_decay * w`, then `w -= lr * v`.

    >>> SGD(0.1, momentum=0.9)
    SGD(0.1, momentum=0.9)
    """

    _: KW_ONLY
    momentum: float = 0.0
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(
            momentum=real_number("momentum", self.momentum, minimum=0, below=1),
            weight_decay=real_number("weight_decay", self.weight_decay, minimum=0),
        )

    def _rule(self) -> UpdateRule:
        return UpdateRule("sgd", weight_decay=self.weight_decay, beta1=self.momentum)


@dataclass(frozen=True, repr=False)
class AdamW(Optimizer):
    """Adam with decoupled weight decay: `w -= lr * (weight_decay * w + m / (sqrt(v) + eps))`.

    `m` and `v` are the bias-corrected running means of the gradient and of its square, with decay rates `betas`.

    >>> AdamW(3e-3, weight_decay=0)
    AdamW(0.003, weight_decay=0.0)
    """

    lr: LearningRate = 1e-3
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.betas, Sized) or len(self.betas) != 2:
            raise TypeError(f"betas ({self.betas!r}) must be a pair of numbers")
        self._set(
            betas=tuple(real_number(f"betas[{i}]", beta, minimum=0, below=1) for i, beta in enumerate(self.betas)),
            eps=real_number("eps", self.eps, above=0),
            weight_decay=real_number("weight_decay", self.weight_decay, minimum=0),
        )

    def _rule(self) -> UpdateRule:
        beta1, beta2 = self.betas
        return UpdateRule("adamw", weight_decay=self.weight_decay, beta1=beta1, beta2=beta2, eps=self.eps)


@dataclass(frozen=True, repr=False)
class RMSProp(Optimizer):
    """`v = 0.99 * v + 0.01 * g**2`, then `w -= lr * g / (sqrt(v) + 1e-8)`."""

    def _rule(self) -> UpdateRule:
        return UpdateRule("rmsprop", beta2=0.99, eps=1e-8)


@dataclass(frozen=True, repr=False)
class AdaGrad(Optimizer):
    """`v += g**2`, then `w -= lr * g / (sqrt(v) + 1e-10)`."""

    def _rule(self) -> UpdateRule:
        return UpdateRule("adagrad", eps=1e-10)

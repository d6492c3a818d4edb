"""Learning rates, and optimizers, which tell an engine which update to make. The formulas are PyTorch's."""

from collections.abc import Iterable, Sequence, Sized
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np
from numpy.typing import NDArray

from workbench._checks import real_number, whole_number
from workbench._engines.protocol import UpdateRule
from workbench._values import Value

_SIMD_PADDING = 64


@dataclass(frozen=True, repr=False)
class Cosine(Value):
    """A learning rate that rises linearly to `peak`, and then falls along half a cosine to `final`.

    Step t of the warm-up has the rate `peak * (t + 1) / warmup_steps`. A later step has
    `final + (peak - final) * (1 + cos(pi * p)) / 2`, where `p = (t - warmup_steps) / (total_steps - warmup_steps)`.

    Args:
        peak: The highest rate, at least 0.
        final: The rate at the end of the run, from 0 to `peak`.
        warmup_steps: The number of steps in which the rate rises. With 0, the run starts at `peak`.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is outside its range.

    Example:
        >>> AdamW(Cosine(3e-3, warmup_steps=100))
        AdamW(Cosine(0.003, warmup_steps=100))
    """

    peak: float
    _: KW_ONLY
    final: float = 0.0
    warmup_steps: int = 0

    def __post_init__(self) -> None:
        peak = real_number("peak", self.peak, minimum=0)
        self._set(
            peak=peak,
            final=real_number("final", self.final, minimum=0, maximum=peak),
            warmup_steps=whole_number("warmup_steps", self.warmup_steps),
        )

    def _at(self, steps: NDArray[np.int64], total_steps: int) -> NDArray[np.float64]:
        warmup = float(self.warmup_steps)
        progress = (steps - warmup) / max(1, total_steps - warmup)
        falling = self.final + (self.peak - self.final) * (1 + np.cos(np.pi * progress)) / 2
        return np.where(steps < warmup, self.peak * (steps + 1) / max(1, warmup), falling)


@dataclass(frozen=True, repr=False)
class StepDecay(Value):
    """A learning rate that is multiplied by a factor at given steps.

    Args:
        initial: The rate at the start, at least 0.
        at_steps: The steps at which the rate falls. Each of them already has the lower rate.
        factor: The factor of each fall, above 0 and at most 1.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is outside its range.

    Example:
        >>> StepDecay(0.1, [500, 800], factor=0.5)
        StepDecay(0.1, (500, 800), factor=0.5)
    """

    initial: float
    at_steps: Sequence[int]
    _: KW_ONLY
    factor: float = 0.1

    def __post_init__(self) -> None:
        if isinstance(self.at_steps, str | bytes) or not isinstance(self.at_steps, Iterable):
            raise TypeError(f"at_steps ({self.at_steps!r}) must be a list of steps")
        self._set(
            initial=real_number("initial", self.initial, minimum=0),
            at_steps=tuple(sorted(whole_number(f"at_steps[{i}]", step) for i, step in enumerate(self.at_steps))),
            factor=real_number("factor", self.factor, above=0, maximum=1),
        )

    def _at(self, steps: NDArray[np.int64], total_steps: int) -> NDArray[np.float64]:
        levels = np.cumprod([self.initial] + [self.factor] * len(self.at_steps), dtype=np.float64)
        return levels[np.searchsorted(self.at_steps, steps, side="right")]


LearningRate = float | Cosine | StepDecay


def checked_rate(lr: object) -> LearningRate:
    if isinstance(lr, Cosine | StepDecay):
        return lr
    try:
        return real_number("lr", lr, minimum=0)
    except TypeError:
        raise TypeError(f"lr ({lr!r}) must be a number, an optim.Cosine or an optim.StepDecay") from None


def top_rate(lr: LearningRate) -> float:
    """The highest rate of the schedule."""
    if isinstance(lr, Cosine):
        return lr.peak
    return lr.initial if isinstance(lr, StepDecay) else lr


def with_top_rate(lr: LearningRate, top: float) -> LearningRate:
    """The same schedule, scaled so that its highest rate is `top`."""
    if isinstance(lr, Cosine):
        return replace(lr, peak=top, final=min(top, float(f"{lr.final * top / lr.peak:.3g}")))
    return replace(lr, initial=top) if isinstance(lr, StepDecay) else top


def rates(lr: LearningRate, steps: NDArray[np.int64], total_steps: int) -> NDArray[np.float64]:
    """The rate of each of those steps."""
    if not isinstance(lr, Cosine | StepDecay):
        return np.full(len(steps), lr, np.float64)
    # NumPy may round the vectorised body of an array and its scalar tail differently, so leave it no tail.
    padded = np.concatenate([steps, np.zeros(-len(steps) % _SIMD_PADDING, np.int64)])
    return lr._at(padded, total_steps)[: len(steps)]  # noqa: SLF001


@dataclass(frozen=True, repr=False)
class Optimizer(Value):
    """The base class of the optimizers."""

    lr: LearningRate

    def __post_init__(self) -> None:
        self._set(lr=checked_rate(self.lr))

    def _rule(self) -> UpdateRule:
        raise NotImplementedError


@dataclass(frozen=True, repr=False)
class SGD(Optimizer):
    """Stochastic gradient descent, as in PyTorch.

    For a parameter w with the gradient g, a step is `v = momentum * v + g + weight_decay * w`, then `w -= lr * v`.

    Args:
        lr: The learning rate: a constant of at least 0, a `Cosine` or a `StepDecay`.
        momentum: The share of the last update that carries over, at least 0 and below 1.
        weight_decay: The multiple of a parameter that is added to its gradient, at least 0. It applies to every
            parameter, including biases and batch norms.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is outside its range.

    Example:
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
    """Adam with decoupled weight decay, as in PyTorch.

    For a parameter w, a step is `w -= lr * (weight_decay * w + m / (sqrt(v) + eps))`. Here `m` and `v` are the
    bias-corrected running means of the gradient and of its square.

    Args:
        lr: The learning rate: a constant of at least 0, a `Cosine` or a `StepDecay`.
        betas: The decay rates of `m` and `v`, each at least 0 and below 1.
        eps: A small positive number that keeps the divisor above 0.
        weight_decay: The strength of the decay, at least 0. It applies to every parameter, including biases and batch
            norms. With 0, the optimizer is Adam.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is outside its range.

    Example:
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
    """RMSProp, with PyTorch's default smoothing and epsilon.

    For a parameter w with the gradient g, a step is `v = 0.99 * v + 0.01 * g**2`, then
    `w -= lr * g / (sqrt(v) + 1e-8)`.

    Args:
        lr: The learning rate: a constant of at least 0, a `Cosine` or a `StepDecay`.

    Raises:
        TypeError: If `lr` has another type.
        ValueError: If `lr` is negative or not finite.
    """

    def _rule(self) -> UpdateRule:
        return UpdateRule("rmsprop", beta2=0.99, eps=1e-8)


@dataclass(frozen=True, repr=False)
class AdaGrad(Optimizer):
    """AdaGrad, with PyTorch's default epsilon.

    For a parameter w with the gradient g, a step is `v += g**2`, then `w -= lr * g / (sqrt(v) + 1e-10)`.

    Args:
        lr: The learning rate: a constant of at least 0, a `Cosine` or a `StepDecay`.

    Raises:
        TypeError: If `lr` has another type.
        ValueError: If `lr` is negative or not finite.
    """

    def _rule(self) -> UpdateRule:
        return UpdateRule("adagrad", eps=1e-10)


def update_rule(optimizer: Optimizer) -> UpdateRule:
    return optimizer._rule()  # noqa: SLF001

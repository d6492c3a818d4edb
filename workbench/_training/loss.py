"""What training minimises, beyond what the task implies."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, cast

import numpy as np

from workbench._checks import fraction, one_of, real_number
from workbench._data.dataset import Dataset, class_counts_of, spec_of
from workbench._data.task_spec import TaskSpec
from workbench._graph.store import Floats
from workbench._network.network import Network
from workbench._network.quantized import dequantize_hint
from workbench._notices import quoted
from workbench._training.teacher import Teacher
from workbench._training.torch_model import TorchModel
from workbench._values import FrozenMapping, Replaceable

_LARGEST_WEIGHT = 1e12
_MIN_TEMPERATURE = 1e-3
_MAX_TEMPERATURE = 1e3


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Loss(Replaceable):
    """Class weights, label smoothing and a teacher, as additions to the loss that the task implies.

    The loss itself depends on what the model gives:

    - For a logit for each class, it is PyTorch's `cross_entropy`, with its `weight` and `label_smoothing`. For two
      classes and one output, it is the same on the logits 0 and that output.
    - For a sigmoid for each class, as an imported model may have, it is the mean binary cross-entropy. A sample has its
      class's weight, and smoothing moves the targets towards 0.5.
    - For multi-label data it is `binary_cross_entropy_with_logits`, with the weights as `pos_weight`. Smoothing moves
      the targets towards 0.5.
    - For a regression it is the mean squared error, which takes no weights or smoothing.

    With a teacher, a share s and a temperature T, the loss is (1 - s) times the task's loss, plus s T² times the KL
    divergence from the teacher's softened outputs to the model's. Where each output answers yes or no, the divergence
    is the mean over the outputs. In a regression the second term is s times the mean squared difference.

    The teacher passes over the training data once for all runs that share the `Loss` and the `Dataset`. Its outputs
    take four bytes each and are saved with a run, which then resumes and branches without the teacher.

    `val_loss` and `Run.evaluate` keep the class weights and leave out the rest, so that runs stay comparable.

    Args:
        class_weight: A dict from labels to weights between 0 and 1e12, in which a label that is left out has the weight
            1. Or "balanced", which gives a class the weight samples / (classes * the class's samples). For multi-label
            data a weight is that of the label's presence, and "balanced" is the samples without the label divided by
            those with it. None gives all the same weight.
        label_smoothing: The share of each target that is spread evenly over the classes, from 0 to 1.
        teacher: A `Network`, which is copied, or an `interop.TorchModel`. It must have the model's input and output
            shapes. None means no teacher.
        temperature: The number by which both models' logits are divided to soften them, from 0.001 to 1,000. A
            regression does not use it.
        teacher_share: The teacher's share of the loss, from 0 to 1. The labels have the rest.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is outside its range. `Experiment` checks the loss against the task and the model.

    Example:
        >>> Loss(class_weight={"fault": 10}, label_smoothing=0.1)
        Loss(class_weight={'fault': 10.0}, label_smoothing=0.1)
    """

    class_weight: Literal["balanced"] | Mapping[Any, float] | None = None
    label_smoothing: float = 0.0
    teacher: Network | TorchModel | None = None
    temperature: float = 2.0
    teacher_share: float = 0.5

    def __post_init__(self) -> None:
        teacher = _checked_teacher(self.teacher)
        self._set(
            class_weight=_checked_weights(self.class_weight),
            label_smoothing=fraction("label_smoothing", self.label_smoothing),
            teacher=teacher and (teacher.model or teacher),
            temperature=real_number(
                "temperature", self.temperature, minimum=_MIN_TEMPERATURE, maximum=_MAX_TEMPERATURE
            ),
            teacher_share=fraction("teacher_share", self.teacher_share),
            _teacher=teacher,
        )

    def _identity(self) -> tuple[Any, ...]:
        teacher = teacher_of(self)
        return self.class_weight, self.label_smoothing, teacher and teacher.digest, self.temperature, self.teacher_share

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Loss) and (self is other or self._identity() == other._identity())

    def __hash__(self) -> int:
        return hash(self._identity())


def teacher_of(loss: Loss) -> Teacher | None:
    return cast(Teacher | None, vars(loss)["_teacher"])


def is_default(loss: Loss) -> bool:
    return loss.teacher is None and loss == Loss()


def _checked_teacher(teacher: object) -> Teacher | None:
    if teacher is None or isinstance(teacher, Teacher):
        return teacher
    if not isinstance(teacher, Network | TorchModel):
        raise TypeError(
            f"teacher ({teacher!r:.60}) must be a Network, such as run.network, or a wb.interop.TorchModel(module)"
            + dequantize_hint(teacher)
        )
    return Teacher(teacher.copy() if isinstance(teacher, Network) else teacher)


def _checked_weights(weights: object) -> str | FrozenMapping[Any] | None:
    if weights is None or isinstance(weights, str):
        return weights if weights is None else one_of("class_weight", weights, ["balanced"])
    if not isinstance(weights, Mapping):
        raise TypeError(f'class_weight ({weights!r:.60}) must be "balanced", a dict of labels to weights, or None')
    checked = {}
    for key, weight in weights.items():
        label = key.item() if isinstance(key, np.generic) else key
        if not isinstance(label, str | int | float):
            raise TypeError(f"a label in class_weight ({label!r:.60}) must be a string, a boolean or a number")
        checked[label] = real_number(f"class_weight[{label!r:.60}]", weight, minimum=0, maximum=_LARGEST_WEIGHT)
    return FrozenMapping(checked) if checked else None


def check_loss(loss: Loss, spec: TaskSpec) -> None:
    """Raise if the loss does not suit the task."""
    if spec.classes is None:
        for name in ("class_weight", "label_smoothing"):
            if value := getattr(loss, name):
                raise ValueError(f"{name} ({value!r:.60}) is for classes, and the task is regression")
    elif isinstance(loss.class_weight, Mapping):
        classes = spec.classes.tolist()
        if unknown := [label for label in loss.class_weight if label not in classes]:
            raise ValueError(f"class_weight names {quoted(unknown)}, not among the classes {quoted(classes, 30)}")


def class_weights(loss: Loss, data: Dataset, train_size: int, width: int) -> Floats | None:
    """The class weights as a `LossRule` holds them. Under "balanced", a class with no training sample has 1."""
    spec = spec_of(data)
    if loss.class_weight is None or spec.classes is None:
        return None
    weights = np.ones(max(width, 2), np.float32)
    if isinstance(loss.class_weight, Mapping):
        weights[: len(spec.classes)] = [loss.class_weight.get(label, 1) for label in spec.classes.tolist()]
        return weights
    counts = np.array(class_counts_of(data))
    # A label's presence is balanced against its absence, and a class against an even share of the samples.
    shares = train_size - counts if spec.is_multilabel else np.full(len(counts), train_size / np.count_nonzero(counts))
    weights[: len(counts)] = np.where((counts > 0) & (shares > 0), shares / np.maximum(counts, 1), 1)
    return weights


def loss_to_json(loss: Loss) -> dict[str, Any]:
    """A loss as JSON, with a digest for its teacher. Labels need not be strings, so the weights are pairs."""
    saved = {field.name: getattr(loss, field.name) for field in dataclasses.fields(loss)}
    teacher = teacher_of(loss)
    if isinstance(loss.class_weight, Mapping):
        saved["class_weight"] = sorted(map(list, loss.class_weight.items()))
    return saved | {"teacher": teacher and teacher.digest}


def loss_from_json(saved: Any, teacher: Teacher | None) -> Loss:
    weights = saved["class_weight"]
    if isinstance(weights, list):
        weights = dict(weights)
    return Loss(**saved | {"class_weight": weights, "teacher": teacher})

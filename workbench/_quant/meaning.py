"""What a classifier's outputs mean, in words for an exported file."""

from workbench._data.task_spec import TaskSpec
from workbench._graph.graph import Graph
from workbench._ops.activations import sigmoid_head


def meaning_of_outputs(graph: Graph, spec: TaskSpec) -> str:
    is_binary = spec.is_binary(graph.output_shape[-1])
    are_probabilities = sigmoid_head(graph, is_binary) is not None
    if spec.is_multilabel:
        kind, limit = ("probability", "0.5") if are_probabilities else ("logit", "0")
        return f"The {kind} of each of classes: every one that is over {limit} applies."
    if is_binary and are_probabilities:
        return "The probability of the second of classes."
    if is_binary:
        return "The logit of the second of classes: that is the prediction if it is over 0, and otherwise the first."
    if are_probabilities:
        return "The probability of each of classes against the rest: the largest is the prediction."
    return "Logits, in the order of classes: the largest is the prediction."

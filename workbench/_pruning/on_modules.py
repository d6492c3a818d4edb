"""A `Pruning` on a PyTorch module, where a name may stand for many layers and a layer may have several names."""

import re
from collections.abc import Collection, Mapping

import numpy as np

from workbench._graph.graph import Graph
from workbench._graph.outline import Outline
from workbench._graph.store import Bools, Ints
from workbench._notices import quoted
from workbench._pruning.policy import Edit, Observable, Weights
from workbench._pruning.pruner import Pruner
from workbench._pruning.pruning import Pruning

_REPARAMETRIZED_WEIGHT = re.compile(r"weight\w*(_orig|_v|\.original1?)$")  # as in pruning, norms and parametrizations


# A change to what this chooses must raise the embedding rule in _files/migrations.py.
class _ModulePruner(Pruner):
    """A pruner that scales embeddings down before it compares them with other layers.

    PyTorch starts an embedding some 20 times larger than a linear layer, so a global cut would empty the rest.
    """

    embeddings: Collection[str] = ()

    @property
    def scales_embeddings(self) -> bool:
        compares_magnitudes = self.pruning.allocation == "global" and self.pruning.criterion in ("magnitude", "wanda")
        return compares_magnitudes and 0 < sum(name in self.embeddings for name in self.layers) < len(self.layers)

    def _cut(self, session: Observable, weights: Weights, index: int, batch: Ints) -> Edit:
        """The cut, with embeddings scaled to a mean live magnitude no larger than that of the other layers."""
        if self.scales_embeddings:
            embeddings = [name for name in self.layers if name in self.embeddings]
            others = [name for name in self.layers if name not in self.embeddings]
            usual = _mean_magnitude(weights, others)
            weights = dict(weights)
            for name in embeddings:
                if (magnitude := _mean_magnitude(weights, [name])) > usual > 0:
                    weights[name] = weights[name][0] * np.float32(usual / magnitude), weights[name][1]
        return super()._cut(session, weights, index, batch)


def scales_embeddings(pruner: Pruner | None) -> bool:
    """Whether the pruner scales embeddings before it compares them with other layers."""
    return isinstance(pruner, _ModulePruner) and pruner.scales_embeddings


def _mean_magnitude(weights: Weights, names: list[str]) -> float:
    total = sum(float(np.abs(weights[name][0]).sum(dtype=np.float64)) for name in names)
    return total / max(1, sum(int(np.count_nonzero(weights[name][1])) for name in names))


def module_pruner(
    pruning: Pruning,
    outline: Outline,
    graph: Graph | None,
    masks: Mapping[str, Bools],
    *,
    total_steps: int,
    seed: int,
    frozen: Collection[str] = (),
    embeddings: Collection[str] = (),
) -> Pruner:
    """The pruner for a module. With a `graph`, which pruning by channel needs, layers outside it are not pruned."""
    if not masks:
        raise ValueError(
            f"pruning finds nothing to prune in {outline.class_name}: it has no linear, convolution, attention, "
            "recurrent or embedding layer whose weights require gradients"
        )
    outline.check_names("exclude", pruning.exclude)
    excluded = {slot.name for slot in outline.under(pruning.exclude)}
    if graph is not None:
        excluded |= masks.keys() - {node.name for node in graph.weighted}
    fixed = {slot.name for slot in outline.under(frozen) if slot.is_layer}
    allocation = pruning.allocation
    if isinstance(allocation, Mapping):
        densities = outline.densities(allocation)
        unpruned = excluded | fixed
        for name in allocation:
            if all(slot.name in unpruned or not slot.is_layer for slot in outline.under([name])):
                raise ValueError(f"allocation gives a density to {name!r}, which is excluded or frozen")
        allocation = {name: density for name, density in densities.items() if name not in unpruned}
    by_layer = pruning.replace(exclude=excluded & masks.keys(), allocation=allocation)
    pruner = _ModulePruner(by_layer, graph, masks, total_steps=total_steps, seed=seed, frozen=tuple(sorted(fixed)))
    pruner.embeddings = embeddings
    return pruner


def channel_refusal(importers_message: str) -> ValueError:
    """The error for pruning by channel a module that the importer has refused."""
    cause = importers_message.partition(". ")[0]  # The rest is advice on importing.
    return ValueError(f"pattern ('channel') needs a module that from_torch can read, and it {cause}")


def unpruned_warnings(outline: Outline) -> list[str]:
    """A warning of parameters that stay dense: reparametrized weights, or tables that outweigh the layers.

    A few learnt tables beside the layers are usual. If they are much of the model, its sparsity would mislead.
    """
    others = [slot for slot in outline.slots if slot.kind == "parameter" and slot.learns and len(slot.shape) > 1]
    if sum(slot.size for slot in others) <= sum(slot.size for slot in outline.layers):
        others = [slot for slot in others if _REPARAMETRIZED_WEIGHT.search(slot.name)]
    if not others:
        return []
    return [
        f"The {sum(slot.size for slot in others):,} values of {quoted(slot.name for slot in others)} stay dense, and "
        "sparsity does not count them: only the plain weights of linear, convolution, attention, recurrent and "
        "embedding layers are pruned."
    ]

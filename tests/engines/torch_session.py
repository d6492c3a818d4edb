"""A second engine, which shares nothing with the native one: PyTorch for gradients, and the interpreter to evaluate.

It is slow, and knows only SGD and classification.
"""

import contextlib
import copy
from types import SimpleNamespace

import numpy as np

from tests.reference import Reference, torch
from workbench import Buffer
from workbench._engines.protocol import Evaluation
from workbench._graph.interpreter import interpret


class TorchSession:
    applies_edits = False

    def __init__(self, assignment, state):
        self._assignment, self._state = assignment, copy.deepcopy(state)

    def _backward(self, batch):
        graph, samples = self._assignment.graph, self._assignment.samples
        model = Reference(SimpleNamespace(_graph=graph, params=self._state.params))
        x = torch.tensor(samples.source[samples.rows[batch]]).double()
        loss = torch.nn.functional.cross_entropy(model(x), torch.tensor(samples.targets[batch]).long())
        loss.backward()
        return loss.item(), model.tensors, model.outputs | {graph.input.name: x}

    def train(self, first_step, batches, rates):
        losses, rule = [], self._assignment.rule
        for batch, rate in zip(batches, rates, strict=True):
            loss, tensors, _ = self._backward(batch)
            losses.append(loss)
            for (name, key), tensor in tensors.items():
                values = self._state.params[name][key]
                if tensor.requires_grad:
                    (speed,) = self._state.moments.setdefault((name, key), np.zeros((1, *values.shape), np.float32))
                    speed[...] = rule.beta1 * speed + tensor.grad.numpy() + rule.weight_decay * values
                    values -= rate * speed
                else:
                    values[...] = tensor.numpy()
        alive = [mask.sum() for _, mask in self.weights().values()]
        return np.array(losses), np.tile(alive, (len(losses), 1))

    def weights(self):
        stores = {node.name: self._state.params[node.name].copy() for node in self._assignment.graph.weighted}
        return {name: (store[Buffer.WEIGHTS], store[Buffer.MASK]) for name, store in stores.items()}

    def probe(self, step, batch):
        _, tensors, outputs = self._backward(batch)
        return {
            node.name: SimpleNamespace(
                gradients=tensors[node.name, Buffer.WEIGHTS].grad.float().numpy(),
                inputs=outputs[node.inputs[0].name].detach().float().numpy(),
            )
            for node in self._assignment.graph.weighted
        }

    def apply(self, edit):
        self._state.apply(edit)

    def evaluate(self, samples, *, with_outputs):
        return TorchEngine().evaluate(self._assignment.graph, self._state.params, samples, self._assignment.loss)

    def export(self):
        return copy.deepcopy(self._state)


class TorchEngine:
    open = TorchSession

    def check(self, graph, batch_size):
        """It has no limits of its own."""

    def evaluate(self, graph, params, samples, loss):
        scores = torch.tensor(interpret(graph, params, samples.source[samples.rows]))
        labels = torch.tensor(samples.targets).long()
        return Evaluation(torch.nn.functional.cross_entropy(scores, labels).item(), scores.numpy())

    def on_compile(self, tell):
        return contextlib.nullcontext()

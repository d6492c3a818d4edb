"""A model that another learns from. All that training needs of it is its outputs on the training samples."""

import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np

from workbench._checks import blaming
from workbench._data.dataset import Dataset, fingerprint_of, samples_of, spec_of, token_of
from workbench._data.part import Samples
from workbench._engines.torch.module_info import Head
from workbench._files.keys import module_digest, network_digest
from workbench._forking import cached_property
from workbench._graph.shapes import Shape
from workbench._graph.store import Floats
from workbench._network.network import Network, answering
from workbench._network.predicting import graph_of, spec_of_network
from workbench._network.predictions import OutputHead, Predictions, head_of, is_binary
from workbench._network.target_units import as_read_by
from workbench._training import scoring
from workbench._training.backends.module_trials import module_traits_of, output_head_of
from workbench._training.torch_model import TorchModel, module_info_of

_DATA_SETS_KEPT = 4
_VALUES_A_PIECE = 1 << 24
_MODULE_BATCH = 128


class Teacher:
    def __init__(self, model: Network | TorchModel | None) -> None:
        self.model = model
        self._outputs: dict[str, Floats] = {}

    @classmethod
    def from_file(cls, digest: str, fingerprint: str, outputs: Floats) -> Self:
        """One that has only its outputs, on the data with that fingerprint."""
        teacher = cls(None)
        vars(teacher).update(digest=digest, _outputs={fingerprint: outputs})
        return teacher

    def __repr__(self) -> str:
        return "<a teacher's outputs, from a run's file>"

    @cached_property
    def digest(self) -> str:
        """A digest of all that decides its outputs. It is part of an experiment's key, so it must not change."""
        if isinstance(self.model, Network):
            return network_digest(graph_of(self.model), spec_of_network(self.model), self.model.params)
        assert self.model is not None
        info = module_info_of(self.model)
        contents = {
            "outline": dataclasses.asdict(info.outline),
            "code": info.code_digest,
            "calling": [info.channels_first, info.input_dtype],
        }
        tensors = {f"{name}/{key}": array for name, store in info.start.items() for key, array in store.items()}
        return module_digest(contents, {name: np.frombuffer(it.tobytes(), np.uint8) for name, it in tensors.items()})

    def _own(self, data: Dataset) -> Dataset:
        """The same rows, as the teacher reads them."""
        return as_read_by(self.model, data) if isinstance(self.model, Network) else data

    def _ending(self, data: Dataset) -> OutputHead:
        if isinstance(self.model, Network):
            graph = graph_of(self.model)
            data = self._own(data)
            if graph.input_shape != data.input_shape:
                raise ValueError(
                    f"teacher takes samples of shape {graph.input_shape}, but data has shape {data.input_shape}"
                )
            return OutputHead(graph.output_shape, head_of(graph, spec_of(data)))
        assert self.model is not None
        if module_info_of(self.model).module is None:
            raise ValueError("teacher must have its module, but comes from a run that was loaded without its model")
        with blaming("teacher"):
            return output_head_of(self.model, module_traits_of(self.model, data, None), spec_of(data))

    def check(self, data: Dataset, output_shape: Shape, head: Head) -> None:
        """Against the data, and against a student with such outputs."""
        spec = spec_of(data)
        own = OutputHead(self.outputs(data).shape[1:], head) if self.model is None else self._ending(data)
        if own.shape != output_shape:
            raise ValueError(f"teacher gives outputs of shape {own.shape}, but the model {output_shape}")
        if is_binary(spec, output_shape[-1], own.head) != is_binary(spec, output_shape[-1], head):
            raise ValueError(
                "teacher and model must both end in a sigmoid, or neither: their outputs mean other things"
            )
        if not isinstance(self.model, Network):
            return
        known = spec_of_network(self.model)
        for what, then, now in (
            ("the task", known.classes is not None and known.task, spec.task),
            ("the classes", known.to_json()["classes"], spec.to_json()["classes"]),
            ("the targets", spec.columns and known.columns, spec.columns),
        ):
            if then and then != now:
                raise ValueError(f"teacher was trained on {what} {then!r:.80}, but data has {now!r:.80}")

    def outputs(self, data: Dataset) -> Floats:
        """Logits, or a regression's predictions on the scale that it trains on."""
        key = fingerprint_of(data) if self.model is None else token_of(data)
        if (outputs := self._outputs.get(key)) is None:
            if self.model is None:
                raise ValueError(
                    "teacher comes from a run's file, which holds only its outputs on that run's data; "
                    "for other data give the teacher again, as in loss=wb.Loss(teacher=network)"
                )
            outputs = self._one_pass(data)
            self._outputs = dict([*self._outputs.items(), (key, outputs)][-_DATA_SETS_KEPT:])
        return outputs

    def _predictor(self, data: Dataset) -> tuple[Callable[[Samples], Floats], int]:
        """And how many samples to give it at once."""
        if isinstance(network := self.model, Network):
            network = answering(network, spec_of(data))
            size = max(1, _VALUES_A_PIECE // int(np.prod(data.input_shape)))
            return lambda piece: network.predict(piece.source[piece.rows]), size
        assert isinstance(self.model, TorchModel)
        from workbench._engines.torch.runner import Runner

        held = module_info_of(self.model)
        return Runner(held, held.start, module_traits_of(self.model, data, None)).predict, _MODULE_BATCH

    def _one_pass(self, data: Dataset) -> Floats:
        spec = spec_of(data)
        predict, size = self._predictor(data)
        given = np.concatenate([predict(piece) for piece in scoring.pieces(samples_of(self._own(data))[0], size)])
        if not np.isfinite(given).all():
            raise ValueError("teacher must give finite outputs, but gives NaN or infinity on the training data")
        if spec.scaling is not None:
            return spec.scaling.standardised(given).astype(np.float32)
        head = self._ending(data).head
        return given if head == "logits" else Predictions(spec, given, head).logits.astype(np.float32)

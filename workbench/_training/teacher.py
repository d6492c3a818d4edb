"""A model that another learns from. All that training needs of it is its outputs on the training samples."""

import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np

from workbench._checks import prefix_errors
from workbench._data.dataset import Dataset, fingerprint_of, samples_of, spec_of, token_of
from workbench._data.part import Samples
from workbench._engines.torch.module_info import Head
from workbench._files.keys import module_digest, network_digest
from workbench._forking import cached_property
from workbench._graph.shapes import Shape
from workbench._graph.store import Floats
from workbench._network.input_encoding import data_as_read_by
from workbench._network.network import Network, with_head_for
from workbench._network.predicting import graph_of, spec_of_network
from workbench._network.predictions import OutputHead, Predictions, head_of, is_binary
from workbench._training.backends.module_trials import module_traits_of, output_head_of
from workbench._training.pieces import pieces
from workbench._training.torch_model import TorchModel, module_info_of

_CACHED_DATA_SETS = 4
_VALUES_PER_PIECE = 1 << 24
_MODULE_BATCH = 128


class Teacher:
    """The teacher of a `Loss`, with its outputs on the last few data sets. One from a file has no `model`."""

    def __init__(self, model: Network | TorchModel | None) -> None:
        self.model = model
        self._outputs: dict[str, Floats] = {}

    @classmethod
    def from_file(cls, digest: str, fingerprint: str, outputs: Floats) -> Self:
        """A teacher that has only its outputs, on the data with that fingerprint."""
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

    def _data_as_read(self, data: Dataset) -> Dataset:
        """The same rows, as the teacher reads them."""
        return data_as_read_by(self.model, data) if isinstance(self.model, Network) else data

    def _output_head(self, data: Dataset) -> OutputHead:
        if isinstance(self.model, Network):
            graph = graph_of(self.model)
            data = self._data_as_read(data)
            if graph.input_shape != data.input_shape:
                raise ValueError(
                    f"teacher takes samples of shape {graph.input_shape}, but data has shape {data.input_shape}"
                )
            return OutputHead(graph.output_shape, head_of(graph, spec_of(data)))
        assert self.model is not None
        if module_info_of(self.model).module is None:
            raise ValueError("teacher must have its module, but comes from a run that was loaded without its model")
        with prefix_errors("teacher"):
            return output_head_of(self.model, module_traits_of(self.model, data, None), spec_of(data))

    def check(self, data: Dataset, output_shape: Shape, head: Head) -> None:
        """Check the teacher against the data, and against a student with such outputs."""
        spec = spec_of(data)
        output = OutputHead(self.outputs(data).shape[1:], head) if self.model is None else self._output_head(data)
        if output.shape != output_shape:
            raise ValueError(f"teacher gives outputs of shape {output.shape}, but the model {output_shape}")
        if is_binary(spec, output_shape[-1], output.head) != is_binary(spec, output_shape[-1], head):
            raise ValueError(
                "teacher and model must both end in a sigmoid, or neither: their outputs mean other things"
            )
        if not isinstance(self.model, Network):
            return
        trained_for = spec_of_network(self.model)
        for what, before, now in (
            ("the task", trained_for.classes is not None and trained_for.task, spec.task),
            ("the classes", trained_for.to_json()["classes"], spec.to_json()["classes"]),
            ("the targets", spec.columns and trained_for.columns, spec.columns),
        ):
            if before and before != now:
                raise ValueError(f"teacher was trained on {what} {before!r:.80}, but data has {now!r:.80}")

    def outputs(self, data: Dataset) -> Floats:
        """The teacher's outputs on the training samples: logits, or a regression's values on the scale that trains."""
        key = fingerprint_of(data) if self.model is None else token_of(data)
        if (outputs := self._outputs.get(key)) is None:
            if self.model is None:
                raise ValueError(
                    "teacher comes from a run's file, which holds only its outputs on that run's data; "
                    "for other data give the teacher again, as in loss=wb.Loss(teacher=network)"
                )
            outputs = self._compute_outputs(data)
            cached = [*self._outputs.items(), (key, outputs)]
            self._outputs = dict(cached[-_CACHED_DATA_SETS:])
        return outputs

    def _predictor(self, data: Dataset) -> tuple[Callable[[Samples], Floats], int]:
        """A function from samples to the teacher's outputs, and how many samples to give it at once."""
        if isinstance(network := self.model, Network):
            network = with_head_for(network, spec_of(data))
            size = max(1, _VALUES_PER_PIECE // int(np.prod(data.input_shape)))
            return lambda piece: network.predict(piece.source[piece.rows]), size
        assert isinstance(self.model, TorchModel)
        from workbench._engines.torch.runner import Runner

        info = module_info_of(self.model)
        return Runner(info, info.start, module_traits_of(self.model, data, None)).predict, _MODULE_BATCH

    def _compute_outputs(self, data: Dataset) -> Floats:
        spec = spec_of(data)
        predict, size = self._predictor(data)
        samples = samples_of(self._data_as_read(data))[0]
        outputs = np.concatenate([predict(piece) for piece in pieces(samples, size)])
        if not np.isfinite(outputs).all():
            raise ValueError("teacher must give finite outputs, but gives NaN or infinity on the training data")
        if spec.scaling is not None:
            return spec.scaling.standardised(outputs).astype(np.float32)
        head = self._output_head(data).head
        return outputs if head == "logits" else Predictions(spec, outputs, head).logits.astype(np.float32)

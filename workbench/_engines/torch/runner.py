"""Runs a working copy of a user's module: from samples to its outputs, and from those to a loss."""

import os
import traceback
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from workbench._data.inputs import engine_ready
from workbench._data.part import Samples
from workbench._engines.loss_rule import LossRule
from workbench._engines.protocol import Evaluation
from workbench._engines.torch.copies import bypass_wrappers, copy_of
from workbench._engines.torch.losses import TeacherBatch, TorchLoss
from workbench._engines.torch.modes import deterministic_convolutions, eager_mode, without_autocast
from workbench._engines.torch.module_info import ModuleInfo, ModuleTraits
from workbench._engines.torch.rng import PrivateRng, seed_of, seeded_global_rng
from workbench._engines.torch.tensors import load_params, tensor_at
from workbench._graph.store import Floats, Params

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")


def restore_module(module_info: ModuleInfo, params: Params) -> torch.nn.Module:
    """A new copy of the module on the CPU, with those weights."""
    with torch.inference_mode(False):
        return load_params(copy_of(module_info.module), module_info.outline, params)


def check_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        device = None
    if device is None or device.type not in ("cpu", "cuda", "mps"):
        raise ValueError(f"device ({name!r}) must be 'cpu', 'mps', 'cuda' or one such as 'cuda:1'")
    count = 1
    if device.type != "cpu":
        count = torch.cuda.device_count() if device.type == "cuda" else int(torch.backends.mps.is_available())
    if (device.index or 0) >= count:
        found = f"only {count}" if count else "none"
        raise ValueError(
            f"device ({name!r}) is not available: PyTorch {torch.__version__} finds {found} of that kind here"
        )
    return device


class Runner:
    """A working copy of the module on its device. The layers under `frozen` neither train nor update statistics."""

    def __init__(
        self, module_info: ModuleInfo, params: Params, module_traits: ModuleTraits, frozen: Collection[str] = ()
    ) -> None:
        self.module_info = module_info
        self.module_traits = module_traits
        self.device = torch.device(module_info.device)
        self._dtype: torch.dtype = getattr(torch, module_info.input_dtype)
        # A new thread takes on the process's thread count only when asked, and the bits of a result depend on it.
        torch.get_num_threads()
        self.module = restore_module(module_info, params).to(self.device)
        bypass_wrappers(self.module)
        for slot in module_info.outline.layers if module_traits.channels_last else ():
            if layout := _CHANNELS_LAST.get(len(slot.shape)):
                weights = tensor_at(self.module, slot)
                weights.data = weights.data.to(memory_format=layout)
        frozen_slots = module_info.outline.under(frozen)
        for slot in frozen_slots:
            tensor_at(self.module, slot).requires_grad_(False)
        owners = (slot.paths[0].rpartition(".")[0] for slot in frozen_slots if slot.kind == "buffer")
        self._always_eval = [self.module.get_submodule(path) for path in owners]
        self._training: bool | None = None

    def set_training(self, training: bool) -> None:
        if training != self._training:
            self._training = training
            self.module.train(training)
            for layer in self._always_eval:
                layer.training = False

    def upload(self, samples: Samples, indices: NDArray[np.int64] | slice) -> tuple[torch.Tensor, torch.Tensor]:
        """The picked samples and their targets, on the device. Pixels stay bytes until they are used."""
        x = engine_ready(samples.source[samples.rows[indices]])
        y = samples.targets[indices]
        if not self._dtype.is_floating_point:
            self._check_integers(x)
        targets = y.astype(np.int64 if y.dtype.kind == "i" else y.dtype)
        return torch.from_numpy(x).to(self.device), torch.from_numpy(targets).to(self.device)

    def _check_integers(self, x: NDArray[Any]) -> None:
        limits = torch.iinfo(self._dtype)
        # Data are kept as float32, which holds whole numbers exactly only below 2**24.
        low = max(limits.min, -(2**24) + 1)
        high = min(limits.max, 2**24 - 1)
        if (wrong := (x != np.rint(x)) | (x < float(low)) | (x > float(high))).any():
            raise ValueError(
                f"with input_dtype={self._dtype} the inputs must be whole numbers from {low:,} to {high:,}, "
                f"but one is {x[wrong][0]}"
            )

    def _batch(self, samples: torch.Tensor) -> torch.Tensor:
        """The samples as the module takes them, always in new memory.

        `forward` may write to its input, and the bits of a product depend on how that is aligned.
        """
        x = samples.movedim(-1, 1) if self.module_info.channels_first else samples
        layout = _CHANNELS_LAST.get(x.dim()) if self.module_traits.channels_last else None
        x = x.to(self._dtype, copy=True, memory_format=layout or torch.contiguous_format)
        return x.div_(255) if samples.dtype == torch.uint8 and x.is_floating_point() else x

    @without_autocast()
    def call(self, samples: torch.Tensor) -> torch.Tensor:
        """The module's outputs, as it gives them."""
        x = self._batch(samples)
        try:
            with (
                deterministic_convolutions(self.device),
                eager_mode() if self.module_traits.calls_compiled_code else nullcontext(),
            ):
                y = self.module(x)
        except Exception as error:
            raise ValueError(self._failure("forward", error, x)) from error
        if not isinstance(y, torch.Tensor):
            raise ValueError(
                f"the module's forward must return one tensor, not a {type(y).__name__}; wrap it in a module that "
                "picks out the logits or the predictions"
            )
        if not y.is_floating_point():
            raise ValueError(f"the module's forward must return logits or predictions as floats, not as {y.dtype}")
        shape = self.module_traits.output_shape
        if shape is not None and y.shape != (len(x), *shape):
            if len(x) == 1 and y.shape == tuple(size for size in shape if size != 1):
                return y.reshape(1, *shape)  # Its squeeze() took the batch too.
            raise ValueError(
                f"the module's forward must return a row for each sample, here of shape {(len(x), *shape)}, "
                f"but for a batch of shape {tuple(x.shape)} it returns {tuple(y.shape)}"
            )
        return y

    @without_autocast()
    def backward(self, loss: torch.Tensor) -> None:
        if not loss.requires_grad:
            raise ValueError(
                "the module's output depends on no parameter that trains: see that forward does not detach it, and "
                "that frozen and requires_grad leave one"
            )
        try:
            with deterministic_convolutions(self.device):
                loss.backward()  # type: ignore[no-untyped-call]
        except Exception as error:
            raise ValueError(self._failure("backward pass", error)) from error

    def _failure(self, what: str, error: Exception, x: torch.Tensor | None = None) -> str:
        """The message for an error inside the module, with the user's line and hints about the input."""
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith(LIBRARY_FOLDERS)
        ]
        place = f" (in {Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        text = f"the module's {what} raised {type(error).__name__}{place}: {error}"
        if x is None:
            return text
        text += f"\nIt was given a {x.dtype} batch of shape {tuple(x.shape)}."
        if x.dim() > 2:
            purpose = (
                "to keep the data's axes as they are"
                if self.module_info.channels_first
                else "for the last axis to come first"
            )
            text += f" Give TorchModel channels_first={not self.module_info.channels_first} {purpose}."
        has_embedding = any(
            isinstance(layer, torch.nn.Embedding | torch.nn.EmbeddingBag) for layer in self.module.modules()
        )
        return text + (
            " For tokens, give it input_dtype=torch.int64." if has_embedding and x.is_floating_point() else ""
        )

    def scores(self, outputs: torch.Tensor) -> torch.Tensor:
        """The outputs in float32, laid out like the targets."""
        if self.module_traits.returns_log.get(bool(self._training)):
            outputs = outputs.float().exp()
        if outputs.dim() == 1:
            return outputs.float()[:, None]
        return (outputs.movedim(1, -1) if self.module_info.channels_first and outputs.dim() > 2 else outputs).float()

    def _rng_contexts(self, *keys: int) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
        """Two contexts that seed the module's random numbers: one around both passes, and one around the forward."""
        rng_use = self.module_traits.rng_use[bool(self._training)]
        if rng_use == "global":
            return seeded_global_rng(seed_of(*keys), self.device), nullcontext()
        return nullcontext(), PrivateRng(seed_of(*keys)) if rng_use == "private" else nullcontext()

    def forward_backward(self, batch: Sequence[torch.Tensor], loss: TorchLoss, seed: int, step: int) -> torch.Tensor:
        """The loss of a batch of inputs, targets and perhaps a teacher's rows. It adds to the parameters' `grad`."""
        x, targets, *teacher_rows = batch
        both_passes, forward_pass = self._rng_contexts(seed, step)
        with both_passes:
            with forward_pass:
                outputs = self.call(x)
            teacher = TeacherBatch(*teacher_rows) if teacher_rows else None
            value = loss(self.scores(outputs), self.module_traits.heads[True], targets, teacher)
            self.backward(value)
        return value.detach()

    def _infer(self, x: torch.Tensor, with_hooks: bool = False) -> torch.Tensor:
        """The scores in eval mode. `with_hooks` enables gradients, without which some layers call no hook."""
        self.set_training(False)
        both_passes, forward_pass = self._rng_contexts()
        with torch.set_grad_enabled(with_hooks):
            with self.preserving_buffers(), both_passes, forward_pass:
                outputs = self.call(x)
            return self.scores(outputs)

    def run_in_both_modes(self, samples: Samples) -> None:
        """Call the module in training and in eval mode, so that its side effects take place."""
        x, _ = self.upload(samples, slice(None))
        for training in (True, False):
            self.set_training(training)
            both_passes, forward_pass = self._rng_contexts()
            with both_passes, forward_pass:
                self.call(x)

    def predict(self, samples: Samples, *, with_hooks: bool = False) -> Floats:
        return self._infer(self.upload(samples, slice(None))[0], with_hooks).detach().cpu().numpy()

    def evaluate(self, samples: Samples, loss: LossRule, *, with_outputs: bool) -> Evaluation:
        x, targets = self.upload(samples, slice(None))
        scores = self._infer(x).detach()
        value = TorchLoss(loss.for_validation(), self.device)(scores, self.module_traits.heads[False], targets)
        return Evaluation(float(value), scores.cpu().numpy() if with_outputs else None)

    @contextmanager
    def preserving_buffers(self) -> Iterator[None]:
        """Restore the buffers afterwards, for a pass that must not move the running statistics."""
        slots = [slot for slot in self.module_info.outline.slots if slot.kind == "buffer"]
        before = [tensor_at(self.module, slot).detach().clone() for slot in slots]
        try:
            yield
        finally:
            for slot, values in zip(slots, before, strict=True):
                tensor_at(self.module, slot).data = values

"""A working copy of a user's module: from samples to its outputs, and from those to a loss."""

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
from workbench._engines.torch.losses import Lesson, TorchLoss
from workbench._engines.torch.modes import eagerly, without_autocast
from workbench._engines.torch.module_info import ModuleInfo, ModuleTraits
from workbench._engines.torch.rng import PrivateDraws, seed_of, swapped_in
from workbench._engines.torch.tensors import load_params, tensor_at
from workbench._graph.store import Floats, Params

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
LIBRARY_FOLDERS = (f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}")


def restored(held: ModuleInfo, params: Params) -> torch.nn.Module:
    """A new copy of the module on the CPU, with those numbers."""
    with torch.inference_mode(False):
        return load_params(copy_of(held.module), held.outline, params)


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
    def __init__(
        self, held: ModuleInfo, params: Params, module_traits: ModuleTraits, frozen: Collection[str] = ()
    ) -> None:
        self.held = held
        self.module_traits = module_traits
        self.device = torch.device(held.device)
        self._dtype: torch.dtype = getattr(torch, held.input_dtype)
        torch.get_num_threads()  # A new thread takes on the process's number only when asked, and bits depend on it.
        self.module = restored(held, params).to(self.device)
        bypass_wrappers(self.module)
        for slot in held.outline.layers if module_traits.channels_last else ():
            if layout := _CHANNELS_LAST.get(len(slot.shape)):
                weights = tensor_at(self.module, slot)
                weights.data = weights.data.to(memory_format=layout)
        fixed = held.outline.under(frozen)
        for slot in fixed:
            tensor_at(self.module, slot).requires_grad_(False)
        owners = (slot.paths[0].rpartition(".")[0] for slot in fixed if slot.kind == "buffer")
        self._never_training = [self.module.get_submodule(path) for path in owners]
        self._training: bool | None = None

    def set_training(self, training: bool) -> None:
        if training != self._training:
            self._training = training
            self.module.train(training)
            for layer in self._never_training:
                layer.training = False

    def upload(self, samples: Samples, picks: NDArray[np.int64] | slice) -> tuple[torch.Tensor, torch.Tensor]:
        """Those samples and their targets, on the device. Pixels stay bytes until they are used."""
        x = engine_ready(samples.source[samples.rows[picks]])
        y = samples.targets[picks]
        if not self._dtype.is_floating_point:
            self._check_whole(x)
        targets = y.astype(np.int64 if y.dtype.kind == "i" else y.dtype)
        return torch.from_numpy(x).to(self.device), torch.from_numpy(targets).to(self.device)

    def _check_whole(self, x: NDArray[Any]) -> None:
        limits = torch.iinfo(self._dtype)
        low, high = max(limits.min, -(2**24) + 1), min(limits.max, 2**24 - 1)  # Data are kept as float32.
        if (wrong := (x != np.rint(x)) | (x < float(low)) | (x > float(high))).any():
            raise ValueError(
                f"with input_dtype={self._dtype} the inputs must be whole numbers from {low:,} to {high:,}, "
                f"but one is {x[wrong][0]}"
            )

    def _batch(self, samples: torch.Tensor) -> torch.Tensor:
        """Always new memory: `forward` may write to it, and the bits of a product depend on how it is aligned."""
        x = samples.movedim(-1, 1) if self.held.channels_first else samples
        layout = _CHANNELS_LAST.get(x.dim()) if self.module_traits.channels_last else None
        x = x.to(self._dtype, copy=True, memory_format=layout or torch.contiguous_format)
        return x.div_(255) if samples.dtype == torch.uint8 and x.is_floating_point() else x

    @without_autocast()
    def call(self, samples: torch.Tensor) -> torch.Tensor:
        """The module's outputs, as it gives them."""
        x = self._batch(samples)
        try:
            with eagerly() if self.module_traits.calls_compiled_code else nullcontext():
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
            loss.backward()  # type: ignore[no-untyped-call]
        except Exception as error:
            raise ValueError(self._failure("backward pass", error)) from error

    def _failure(self, what: str, error: Exception, x: torch.Tensor | None = None) -> str:
        frames = [it for it in traceback.extract_tb(error.__traceback__) if not it.filename.startswith(LIBRARY_FOLDERS)]
        place = f" (in {Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
        text = f"the module's {what} raised {type(error).__name__}{place}: {error}"
        if x is None:
            return text
        text += f"\nIt was given a {x.dtype} batch of shape {tuple(x.shape)}."
        if x.dim() > 2:
            wish = (
                "to keep the data's axes as they are" if self.held.channels_first else "for the last axis to come first"
            )
            text += f" Give TorchModel channels_first={not self.held.channels_first} {wish}."
        looks_up = any(isinstance(it, torch.nn.Embedding | torch.nn.EmbeddingBag) for it in self.module.modules())
        return text + (" For tokens, give it input_dtype=torch.int64." if looks_up and x.is_floating_point() else "")

    def scores(self, outputs: torch.Tensor) -> torch.Tensor:
        """Laid out like the targets."""
        if self.module_traits.takes_log.get(bool(self._training)):
            outputs = outputs.float().exp()
        if outputs.dim() == 1:
            return outputs.float()[:, None]
        return (outputs.movedim(1, -1) if self.held.channels_first and outputs.dim() > 2 else outputs).float()

    def _draws(self, *numbers: int) -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
        """What must surround both passes, and what the forward one."""
        chance = self.module_traits.chances[bool(self._training)]
        if chance == "global":
            return swapped_in(seed_of(*numbers), self.device), nullcontext()
        return nullcontext(), PrivateDraws(seed_of(*numbers)) if chance == "private" else nullcontext()

    def differentiate(self, batch: Sequence[torch.Tensor], loss: TorchLoss, seed: int, step: int) -> torch.Tensor:
        """The loss of samples, their targets and perhaps a lesson. Its gradients are added to the parameters'."""
        x, targets, *lesson = batch
        both_passes, forward_pass = self._draws(seed, step)
        with both_passes:
            with forward_pass:
                outputs = self.call(x)
            value = loss(
                self.scores(outputs), self.module_traits.heads[True], targets, Lesson(*lesson) if lesson else None
            )
            self.backward(value)
        return value.detach()

    def _infer(self, x: torch.Tensor, is_watched: bool = False) -> torch.Tensor:
        """Without gradients, some layers take a fused path that calls no hook."""
        self.set_training(False)
        both_passes, forward_pass = self._draws()
        with torch.set_grad_enabled(is_watched):
            with self.leaving_buffers(), both_passes, forward_pass:
                outputs = self.call(x)
            return self.scores(outputs)

    def rehearse(self, samples: Samples) -> None:
        """Call the module in both modes, for the sake of what that changes."""
        x, _ = self.upload(samples, slice(None))
        for training in (True, False):
            self.set_training(training)
            both_passes, forward_pass = self._draws()
            with both_passes, forward_pass:
                self.call(x)

    def predict(self, samples: Samples, *, is_watched: bool = False) -> Floats:
        return self._infer(self.upload(samples, slice(None))[0], is_watched).detach().cpu().numpy()

    def evaluate(self, samples: Samples, loss: LossRule, *, with_outputs: bool) -> Evaluation:
        x, targets = self.upload(samples, slice(None))
        scores = self._infer(x).detach()
        value = TorchLoss(loss.for_validation(), self.device)(scores, self.module_traits.heads[False], targets)
        return Evaluation(float(value), scores.cpu().numpy() if with_outputs else None)

    @contextmanager
    def leaving_buffers(self) -> Iterator[None]:
        """For a pass that only looks, and so must not move running statistics."""
        slots = [slot for slot in self.held.outline.slots if slot.kind == "buffer"]
        before = [tensor_at(self.module, slot).detach().clone() for slot in slots]
        try:
            yield
        finally:
            for slot, values in zip(slots, before, strict=True):
                tensor_at(self.module, slot).data = values

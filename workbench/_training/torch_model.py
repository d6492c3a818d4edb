"""A user's PyTorch module as an experiment's model."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from workbench._engines.torch.module_info import ModuleInfo
from workbench._extras import require

if TYPE_CHECKING:
    import torch


class TorchModel:
    """Any PyTorch module as an `Experiment`'s model, trained by PyTorch. The module is copied, and never changed.

    Training traces nothing, so any `forward` works that takes one batch and returns one tensor. Building an
    `Experiment` tries it on a few samples. It is refused then, with the cause, if it raises, returns a tuple or the
    wrong shape, or reaches its layers through a lambda.

    The module trains in training mode, in float32, and without the wrappers of `torch.compile` and `DataParallel`. An
    `autocast` block around your call has no effect, and one inside `forward` has its usual effect. To hold a batch
    norm's statistics, name it in the experiment's `frozen`.

    `run.module` is a new copy of your class on the CPU, in eval mode, with no hooks or masks added. `run.network` is
    `from_torch(run.module)`, and raises what that raises. Sweeps, the Tuner and the Inspector try that import once, on
    a copy, and they leave out the costs if it fails.

    **What is pruned.** The weights of `Linear`, `Conv`, `ConvTranspose`, `MultiheadAttention`, `RNN`, `LSTM`, `GRU`,
    their cells, `Embedding` and `EmbeddingBag` are pruned, as are those of their subclasses and of Hugging Face's
    `Conv1D`. Other parameters train but stay dense, and a warning names them if they are most of the model. Parameters
    with `requires_grad=False` stay as they are, and are not counted.

    - A layer is named by its weight's path without `.weight`, such as `head`, `lstm.weight_hh_l0` or
      `attention.in_proj_weight`. In `exclude`, `frozen` and an allocation, a module's name stands for all that is in
      it. A tied weight is one layer, and you may use any of its names.
    - A weight that starts as exactly 0 counts as pruned, unless its whole layer does.
    - `weight_norm` and the masks of `torch.nn.utils.prune` are multiplied in, so `run.module` has plain weights in
      their place. Weights behind other parametrizations stay dense, and a warning names them.
    - Criteria and patterns see weights as `(outputs, *kernel, inputs)`, so blocks and N:M groups run along the inputs.
      An embedding has a row for each token.
    - PyTorch starts an embedding about 20 times larger than a linear layer. So in a global cut by `"magnitude"` or
      `"wanda"`, an embedding whose live weights are larger on average than those of the other layers is scaled down to
      their size for the comparison. One that is tied to a linear layer is compared as it is.
    - For `"wanda"` and `layer.inputs`, an attention's `in_proj_weight` reads its queries, keys and values side by side,
      and a recurrent layer's outputs stand for its states. An embedding, or a layer that is never called as a module,
      gets one row with the typical norm of the other layers' inputs.

    **How a module may end.** A classifier's outputs are judged by the values that they take under several sets of
    random weights. So a clamp, a small constant, or an average over heads or time may follow a softmax or a sigmoid.

    - Outputs between 0 and 1 that add up to 1 are class probabilities, and the loss is their negative logarithm.
    - Other outputs between 0 and 1 are a probability for each class or label, and the loss is binary cross-entropy.
    - Outputs that stay under 0 are the logarithms of such probabilities, if there is one output or the task has labels.
    - Any other outputs, such as those of a log-softmax, are logits, and the loss is cross-entropy.

    `run.network` is refused where it would take probabilities for logits and give wrong labels, as after a shifted
    tanh. A regression trains through whatever ends the module, even a softmax. Targets that are scaled by default get
    their units back through the last layer, so `run.module` predicts in your units. If that layer has no bias, or a
    ReLU follows it, the targets are only divided by their size. If no layer can take even that, they are not scaled.
    With `scale_targets=True`, a module that cannot take the whole scale is refused.

    **Saved runs.** `load_run` refuses a model that does not fit the file, and names the first difference: a tensor's
    name, shape or type, an option, or, if it is given `data`, a `forward` that computes something else. A sweep's or a
    Tuner's folder knows a module by its starting weights, its layers' settings and the source of its own classes.
    Before it uses a run, it checks two more things. The settings that `forward` can read must be the same, in
    attributes, dicts, dataclasses, closures, global variables and the functions of yours that it calls. And the first
    few steps, trained again, must give the same losses if the kind of device is the same. Otherwise a sweep trains the
    run again and keeps both files, and a Tuner leaves the run out.

    Args:
        module: The module, which may lie on any device. Every run starts from its present weights, whatever the seed.
        device: Where to train: `"cpu"`, `"cuda"`, one such as `"cuda:1"`, or `"mps"`. It does not follow from where the
            module lies. Batches go there many at a time, losses come back about 20 times a second, and weights come
            back at each cut and validation. Only the CPU has been tested.
        channels_first: Whether to move the last axis of the samples to the front, as convolutions expect. With False
            the module gets the data's axes as they are, as a transformer or an LSTM with `batch_first` needs.
        input_dtype: The type of the batches. None means `torch.float32`, for which uint8 data are divided by 255. An
            integer type is for tokens, which must be under 2^24.

    Raises:
        ImportError: If PyTorch is not installed.
        TypeError: If `module` is not a `torch.nn.Module` or is TorchScript, or an option has the wrong type.
        ValueError: If the device is not available, or `input_dtype` is another float type. Also if the module cannot
            be copied, or has parameters that are lazy, complex, sparse, sharded, quantized or not finite, or that share
            their memory without being tied.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        *,
        device: str | torch.device = "cpu",
        channels_first: bool = True,
        input_dtype: torch.dtype | None = None,
    ) -> None:
        require("torch", "torch")
        from workbench._engines.torch.inspection.capture import capture_module

        self._info = capture_module(module, device, channels_first, input_dtype)
        self._findings: dict[object, Any] = {}

    def __repr__(self) -> str:
        info = self._info
        weights = sum(slot.size for slot in info.outline.layers)
        place = "not loaded" if info.module is None else f"on {info.device}"
        return f"<TorchModel of {info.outline.class_name}, {weights:,} weights, {place}>"


def module_info_of(model: TorchModel) -> ModuleInfo:
    return model._info  # noqa: SLF001


def findings_of(model: TorchModel) -> dict[object, Any]:
    """What running or tracing the module has shown. It is cached, since every move of a slider builds an experiment."""
    return model._findings  # noqa: SLF001


def model_of(info: ModuleInfo, findings: dict[object, Any]) -> TorchModel:
    """A `TorchModel` of a module that has been captured already, or of one from a file."""
    model = object.__new__(TorchModel)
    vars(model).update(_info=info, _findings=findings)
    return model

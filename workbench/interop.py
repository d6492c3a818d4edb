"""Networks and schedules to and from other tools: PyTorch, TensorFlow Lite, ONNX, TF-MOT and entrenar."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from workbench._extras import require as _require
from workbench._interop.schedules.reader import schedule_from_config
from workbench._interop.schedules.tfmot import schedule_to_tfmot
from workbench._interop.torch_pruner import TorchPruner
from workbench._network.network import Network
from workbench._network.network import with_scale_folded as _with_scale_folded
from workbench._network.predicting import graph_of as _graph_of
from workbench._network.quantized import QuantizedNetwork
from workbench._training.torch_model import TorchModel

if TYPE_CHECKING:
    import torch

__all__ = [
    "TorchModel",
    "TorchPruner",
    "from_onnx",
    "from_tflite",
    "from_torch",
    "schedule_from_config",
    "schedule_to_tfmot",
    "to_onnx",
    "to_torch",
]


def from_torch(module: "torch.nn.Module", input_shape: Sequence[int]) -> Network:
    """Make a `Network` that computes what a PyTorch module does.

    It traces a copy of the module with `torch.fx`, so the module may have its own `forward`, and is not changed. It
    then runs the module and the network on four samples, and refuses the import if they differ by more than rounding.
    The reference page "Supported operators" lists what the module may use.

    - Layers keep their PyTorch names, such as `stem` and `block.0`. A function is named after its kind, under the
      module that calls it, as in `relu_2` and `blocks.0.residual`.
    - A weight that is exactly 0 counts as pruned and stays 0, whether `torch.nn.utils.prune` or anything else zeroed
      it. But a layer whose weights are all 0 counts as initialised that way, and learns. Biases are never pruned.
    - A layer whose weights have `requires_grad=False` stays frozen, so it is neither trained nor pruned. The network
      remembers that, in its file too.
    - A final softmax or log-softmax is left out, so the network gives logits. It comes back if the network is used with
      a regression's targets. A final sigmoid stays.

    A `UserWarning` names anything that will train differently here:

    - If every layer is frozen, as for inference, all of them train.
    - A bias trains if its layer's weights do, and is frozen if they are.
    - A dropout that stays on in eval mode acts only in training.
    - A parameter that only scales or shifts stays fixed.
    - Weights with `weight_norm`, old or new, or with another parametrization train as plain weights.
    - A batch norm with `affine=False` learns a scale and a shift.
    - A batch norm with `momentum=None` gets the momentum 0.1.

    Args:
        module: The module. It must have one input and one output.
        input_shape: The shape of one sample, with the channels last. For a module that takes `(N, 1, 28, 28)`, it is
            `(28, 28, 1)`.

    Returns:
        A `Network` that takes channels-last samples. It has no `classes` until you set them or train it.

    Raises:
        ImportError: If PyTorch is not installed. The message has the command that installs it.
        TypeError: If `module` is not a PyTorch module.
        ValueError: If the module uses an operation that cannot be imported. The message gives the operation, the
            submodule, the line and what to do, and names any other operations that are missing. It is also raised if
            the module does not compute what its trace shows.
    """
    _require("torch", "torch")
    from workbench._interop.torch.importer import import_module

    return import_module(module, input_shape)


def from_onnx(path: str | os.PathLike[str]) -> Network | QuantizedNetwork:
    """Make a network that computes what an ONNX file does.

    It reads float32 files as PyTorch's two exporters, tf2onnx, skl2onnx and `to_onnx` write them, and checks the result
    against onnxruntime. It also reads the files of onnxruntime's `quantize_static`, in the QDQ or the QOperator format.
    The reference page "Supported operators" lists what a file may use, and its limits. Zero weights and a final softmax
    or sigmoid are treated as in `from_torch`.

    - A file does not say which axis holds its channels. Unless PyTorch or this package wrote it, they are taken to be
      where the convolutions read them. So a file from Keras takes the same arrays as Keras does.
    - Layers are named after their weights where the file shows PyTorch's names, and otherwise after their operators.
      The network's `summary` lists them.
    - A classifier may also return its label or several labels, as scikit-learn's `MLPClassifier` does. The network then
      has `classes`, and `predict_proba` and `predict_labels` give scikit-learn's answers. A scaler before the
      classifier becomes a `scale` layer.
    - A file from `to_onnx` comes back with its classes, its encoder and its way of reading whole numbers.

    Args:
        path: An ONNX file with one input and one output. The input must have a fixed shape apart from the batch, which
            may be free or have any fixed size.

    Returns:
        A `Network` for a float file, or a `QuantizedNetwork` with the file's own integers and scales for one that is
        quantized to 8 bits. A file that is only partly in 8 bits gives a `Network`, with a warning. Either kind takes
        channels-last samples.

    Raises:
        FileNotFoundError: If there is no such file.
        ImportError: If the `onnx` extra is not installed. The message has the command that installs it.
        ValueError: If the file is damaged or too large, or needs operators that cannot be imported. The message names
            the file and all such operators. A file from `quantize_dynamic` is refused too, because it has no fixed
            scales.
    """
    _require("onnx", "onnx")
    _require("onnxruntime", "onnx")
    from workbench._interop.onnx.importer import import_file

    return import_file(path)


def from_tflite(path: str | os.PathLike[str]) -> Network | QuantizedNetwork:
    """Make a network that computes what a TensorFlow Lite file does.

    It needs neither TensorFlow nor data. The reference page "Supported operators" lists what a file may use, and its
    limits.

    - The network's `predict` takes real values in the file's layout, not the file's integers. A uint8 array means value
      / 255, unless the range of the file's input goes beyond 100, as it does for pixels of 0 to 255.
    - A final softmax is left out, so the network gives logits. A quantized file with such a softmax gets the classes 0,
      1, 2 and so on.
    - In a `QuantizedNetwork`, each of the file's layers stays a layer, so that it rounds and saturates where the file
      does. Only dead channels are removed: those that no input can change, and those that nothing reads.

    Args:
        path: A `.tflite` file with one input and one output. The input must have a fixed shape apart from the batch.

    Returns:
        A `QuantizedNetwork` with the file's own weights, scales and zero points, if the file is int8 or uint8
        throughout. Such a file may have a scale for each tensor or for each channel, and its input and output may be
        float.

        A file with float activations gives a `Network`, whether its weights are float32, float16, int8 or int4. A file
        with int16 activations, or with only some layers quantized, gives a `Network` and a warning that says why.

    Raises:
        FileNotFoundError: If there is no such file.
        ImportError: If the `tflite` extra is not installed. The message has the command that installs it.
        ValueError: If the file is damaged or too large, or needs operators that cannot be imported. The message names
            all such operators. For a `.h5` or `.keras` file or a SavedModel folder, it has the lines of code that
            convert the model.
    """
    _require("tflite", "tflite")
    from workbench._interop.tflite.importer import import_file

    return import_file(path)


def to_torch(network: Network, *, into: "torch.nn.Module | None" = None) -> "torch.nn.Module":
    """Make a PyTorch module of a network, or write the network's weights into your own module.

    Pruned weights become zeros. A new module holds no masks, so use a `TorchPruner` if the zeros must stay while you
    train it further.

    Args:
        network: A `Network`. For a `QuantizedNetwork`, pass its `dequantize()`.
        into: A module with the same layers and shapes, which gets the weights in place. It is read as `from_torch`
            reads a module. Layers are paired by name if all the names agree, and otherwise in running order. The
            weights follow the module's flatten order, and are written through `weight_norm` and the masks of
            `torch.nn.utils.prune`. For a batch norm with `affine=False`, the learnt scale and shift go into the running
            statistics, which is right only in eval mode. None makes a new module.

    Returns:
        `into`, or else a new `torch.fx.GraphModule` of stock layers, in eval mode, which takes and gives channels-first
        tensors. It can be traced, saved and loaded without this package. Its submodules have the layers' names, with
        `_` in place of any character that an attribute cannot have. So the module that a network was imported from can
        usually load the result's `state_dict()`, but `into` also checks the outcome.

    Raises:
        ImportError: If PyTorch is not installed. The message has the command that installs it.
        TypeError: If `network` is not a `Network`, or `into` is not a PyTorch module.
        ValueError: If `into` has other layers or shapes, as it does after `compact`, or would not compute what the
            network does. The module is then left as it was. It is also raised for a 3D average pool whose input is
            smaller than its kernel, because PyTorch cannot run that.
    """
    _require("torch", "torch")
    from workbench._engines.torch.copies import checked_module
    from workbench._interop.channels_first import checked_network
    from workbench._interop.torch.export import export_network
    from workbench._interop.torch.write_back import write_into

    network = _with_scale_folded(checked_network(network))
    if into is None:
        return export_network(network)
    write_into(checked_module("into", into), _graph_of(network), network.params)
    return into


def to_onnx(network: Network | QuantizedNetwork, path: str | os.PathLike[str]) -> None:
    """Write a float or a quantized network as an ONNX file.

    The file has opset 17, one float32 input named `input` with a free batch size, and one output named `output`. Both
    have their channels first. Pruned weights are stored as zeros.

    In a float file, where more than 8 channels feed a 2D convolution, channels of zeros round their count up to a
    multiple of 4. At other counts, onnxruntime uses kernels so slow that a compacted network loses to the dense one.

    A `QuantizedNetwork` is written with QuantizeLinear and DequantizeLinear nodes between its layers, and with no added
    channels. Its input and output stay float32. Its weights are uint8, because onnxruntime's products with int8 weights
    saturate on x86 processors without VNNI. 4-bit weights keep their values but take a byte each, because opset 17 has
    no 4-bit type. A runtime rounds in its own way, so a value may differ from the C's by a step.

    `from_onnx` gives the `QuantizedNetwork` back, with all its weights in int8. The one exception is an adaptive
    average pool with uneven windows along several axes, for which it gives a float network and a warning.

    The file's metadata has these keys, where they apply:

    - `input` and `output`: the shapes, how to prepare the input and what the output means, in words.
    - `classes`: a JSON list of the labels, in the order of the outputs.
    - `positive_class`: for two classes, the position of the one whose average precision is taken.
    - `byte_inputs`: `true` if the network was trained on bytes, which you must divide by 255, and `false` if it was
      trained on other numbers.
    - `task`: `multilabel` for such a network, or `regression` for one that ends in a softmax.
    - `targets`: a JSON list of a regression's target columns, if it has several.
    - `omitted_softmax`: `softmax` or `log_softmax`, if an import left that out of the network.
    - `input_encoding`: for a table, a JSON list with each input's `column`, `category`, `mean`, `scale` and `fill`, as
      in `encoder.table`. The categories of a column that the network does not use are all `""`. For recordings, it is a
      JSON object with the encoder's fields, and `input` says how to compute the inputs.

    Args:
        network: A `Network` or a `QuantizedNetwork`.
        path: The file to write.

    Raises:
        FileExistsError: If the path holds a file that is not empty and that `to_onnx` did not write. So it never
            replaces a model that you imported from another tool.
        ImportError: If the `onnx` extra is not installed. The message has the command that installs it.
        OSError: If the folder does not exist, or the file cannot be written.
        TypeError: If `network` is neither kind of network.
        ValueError: If the weights take more than 2 GB, which is the most that an ONNX file holds.
    """
    _require("onnx", "onnx")
    from workbench._interop.onnx.file import write_onnx

    write_onnx(network, path)

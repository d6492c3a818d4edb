"""The Tuner's buttons that write files. None of them overwrites anything."""

import io
import itertools
import os
import re
from collections.abc import Callable
from pathlib import Path

from workbench import interop
from workbench._data.dataset import samples_of
from workbench._device.budget import in_words
from workbench._disk import FileKind, write_atomically
from workbench._files.container import C_SUFFIXES
from workbench._network.metrics import title_of
from workbench._network.network import Network, quantize_quietly, with_target
from workbench._network.predicting import graph_of, remembered_four_bit
from workbench._network.quantized import QuantizedNetwork, warnings_of
from workbench._quant.bits import precision_in_words
from workbench._runs.experiment import Run, setup_of
from workbench._studies.statistics import score_name
from workbench._training.evaluation import score_quantized
from workbench._training.torch_model import TorchModel
from workbench._views.tuner.jobs.single_run import submit
from workbench._views.tuner.model.findings import write_report
from workbench._views.tuner.model.formatting import score_text, score_title
from workbench._views.tuner.model.job_queue import TunerJob
from workbench._views.tuner.model.notes import Activity, Note
from workbench._views.tuner.model.run_list import Entry
from workbench._views.tuner.model.state import TunerState

_OWN_SUFFIX = ".safetensors"
_TORCH_SUFFIXES = (".pt", ".pth")
_ONNX_SUFFIX = ".onnx"
_OTHER_BUTTONS = {
    **dict.fromkeys((_ONNX_SUFFIX, *_TORCH_SUFFIXES), "Save network"),
    **dict.fromkeys(C_SUFFIXES, "Export C"),
    **dict.fromkeys((".ino", ".zip"), "Export library"),
    **dict.fromkeys((".html", ".htm"), "Save report"),
}
"""The button to advise for a suffix that the pressed one cannot write."""


def _stem(entry: Entry | None) -> str:
    return re.sub(r"\W+", "-", entry.label if entry else "").strip("-")[:50] or "run"


def suggested_name(entry: Entry | None, *, network: bool = False) -> str:
    if network and entry is not None and isinstance(entry.run.experiment.model, TorchModel):
        return f"{_stem(entry)}-weights.pt"
    return f"{_stem(entry)}{'-network' * network}{_OWN_SUFFIX}"


def _unused_path(stem: str, suffix: str = "") -> Path:
    paths = (Path(f"{stem}{f'-{copy}' * (copy > 1)}{suffix}") for copy in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _write_and_report(state: TunerState, failure: str, write: Callable[[], Note]) -> None:
    try:
        note = write()
    except Exception as error:  # What a button's callback raises appears nowhere in a notebook.
        note = Note("error", f"{failure}: {error}")
    state.change(file_note=note)


def save_chosen(state: TunerState, typed: str, *, network: bool = False) -> None:
    """Write the chosen run, or only its network, in the format that the end of the name asks for."""
    if (entry := state.runs.chosen) is None or entry.result is None:
        return

    def write() -> Note:
        path = _typed_path(typed, suggested_name(entry, network=network))
        suffix = _suffix(path)
        _check_suffix(suffix, (_OWN_SUFFIX, _ONNX_SUFFIX, *_TORCH_SUFFIXES) if network else (_OWN_SUFFIX,))
        if path.exists():
            return Note("warning", f"{path} exists already and was left alone. Choose another name.")
        use = _save_network(state, entry, path) if network else _save_run(entry.run, path)
        return Note("info", f"Saved {entry.label}. {use}")

    _write_and_report(state, f"{entry.label} could not be saved", write)


def _typed_path(typed: str, default_name: str) -> Path:
    """The file that a user means. The text may be blank, name a folder, or have the quotes that a file manager adds."""
    text = typed.strip().strip("\"'")
    path = Path(text).expanduser()
    return path / default_name if path.is_dir() or text.endswith(("/", os.sep)) else path


def _suffix(path: Path) -> str:
    """The end of a name that stands for a format, in lower case. A name such as "run-0.95" has none."""
    found = re.search(r"\.[a-z]\w*(?=\.*$)", path.name.lower())
    return found[0] if found else ""


def _check_suffix(suffix: str, known: tuple[str, ...]) -> None:
    if suffix and suffix not in known:
        advice = f", or press {_OTHER_BUTTONS[suffix]}" if suffix in _OTHER_BUTTONS else ""
        raise ValueError(f"this button cannot write a {suffix} file. End the name with {' or '.join(known)}{advice}.")


def _save_run(run: Run, path: Path) -> str:
    """Write the run, and return a sentence on how to open it."""
    run.save(path)
    model = ", model=..." if isinstance(run.experiment.model, TorchModel) else ""
    return f"Open it with wb.load_run({str(path)!r}{model})."


def _save_network(state: TunerState, entry: Entry, path: Path) -> str:
    """Write the run's network or its module's weights, and return a sentence on how to open them."""
    name = repr(str(path))
    suffix = _suffix(path)
    is_module = isinstance(entry.run.experiment.model, TorchModel)
    if suffix == _ONNX_SUFFIX:
        if is_module and not state.objective.costs:
            raise ValueError(
                "only PyTorch can write this module as ONNX. Give tuner.chosen.module to torch.onnx.export, "
                "or end the name with .pt to save its weights."
            )
        interop.to_onnx(entry.run.network, path)
        return f"{name} is an ONNX file, with float weights."
    if not is_module and suffix not in _TORCH_SUFFIXES:
        _deployed(state, entry).save(path)
        return f"Open it with wb.load_network({name})."
    _save_weights(entry.run, path)
    loader = "safetensors.torch.load_file" if suffix == _OWN_SUFFIX else "torch.load"
    whose = "your module" if is_module else "a module like tuner.chosen.module"
    return f"Load its weights into {whose} with module.load_state_dict({loader}({name}))."


def _save_weights(run: Run, path: Path) -> None:
    tensors = run.module.state_dict()  # This comes first, since it says how to install PyTorch if that is missing.
    import safetensors.torch
    import torch

    content = io.BytesIO()
    if _suffix(path) == _OWN_SUFFIX:  # The format refuses tensors that share memory, as tied weights do.
        content.write(safetensors.torch.save({name: it.contiguous().clone() for name, it in tensors.items()}))
    else:
        torch.save(tensors, content)
    write_atomically(path, content.getvalue(), FileKind("a file of weights", lambda start: False))


def _deployed(state: TunerState, entry: Entry) -> Network:
    """A run's network, which remembers the target and the bits that its row is counted with."""
    return with_target(entry.run.network, state.objective.target_for(entry.run.experiment), state.bits_for(entry))


def save_report(state: TunerState) -> None:
    def write() -> Note:
        write_report(state, path := _unused_path("tuner-report", ".html"))
        return Note("info", f"Wrote {path}. It needs no other file.")

    _write_and_report(state, "The report could not be saved", write)


def export_c(state: TunerState) -> None:
    """Write the chosen run as a C header and source, in a new folder."""

    def write(quantized: QuantizedNetwork, stem: str) -> str:
        header, source = quantized.to_c(_unused_path(f"{stem}-c"))
        return f"Wrote {header} and {source}."

    _export(state, "Export C", write)


def export_library(state: TunerState) -> None:
    """Write the chosen run as a library, in a new folder."""

    def write(quantized: QuantizedNetwork, stem: str) -> str:
        folder = _unused_path(f"{stem}-library")
        quantized.to_library(folder, "model")
        return f"Wrote the folder {folder}, a library for Arduino, PlatformIO or CMake."

    _export(state, "Export library", write)


def _export(state: TunerState, button: str, write: Callable[[QuantizedNetwork, str], str]) -> None:
    """Quantize, write and score the chosen run. It is a job, since the first calibration waits for the compiler."""
    if (entry := state.runs.chosen) is None or not entry.metrics:
        return

    def export() -> Note:
        experiment = entry.run.experiment
        with state.lock:
            objective = state.objective
            metrics = entry.metrics
            network = _deployed(state, entry)
        quantized = quantize_quietly(network, experiment.data)
        written = write(quantized, _stem(entry))
        is_over = objective.budget is not None and not objective.fits(metrics)
        takes = in_words(metrics, {}, objective.target_for(experiment))
        verdict = f"{_integer_score(entry, quantized, objective.comparison_metric)} It takes {takes}."
        state.set_verdict(entry, button, "\n".join([verdict, *warnings_of(quantized)]))
        level = "warning" if is_over or warnings_of(quantized) else "info"
        return Note(level, f"{written}{' It is over the budget.' * is_over}")

    def job(_: TunerJob) -> None:
        state.change(activity=Activity(title=f"Exporting {entry.label}"))
        _write_and_report(state, f"{entry.label} could not be exported", export)

    submit(state, "study", job)


def _integer_score(entry: Entry, quantized: QuantizedNetwork, column: str) -> str:
    precision = precision_in_words(graph_of(quantized), remembered_four_bit(quantized))
    title = score_title(column)
    shown = score_text(column, entry.metrics[column])
    if entry.fit is not None and entry.fit.scores:
        return f"In {precision} its {title_of(score_name(column))} is {shown} on {entry.fit.samples}."
    setup = setup_of(entry.run.experiment)
    scores = score_quantized(setup, quantized, samples_of(setup.data)[1], setup.data.validation[1]).values
    return f"In {precision} its {title} is {score_text(column, scores[score_name(column)])}, against {shown} in float."

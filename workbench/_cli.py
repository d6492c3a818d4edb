"""The `workbench` command."""

import argparse
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from urllib.parse import quote

from workbench._bundled.examples import copy_notebooks
from workbench._extras import require

_DEFAULT_DIRECTORY = "workbench-notebooks"
_INTERRUPTED = 130  # What a shell reports for Ctrl-C.
_LIMITS = {
    "flash-bytes": "the most flash that the model may take",
    "ram-bytes": "the most RAM that the model may take",
    "milliseconds": "the longest time for one prediction; it needs a clock rate",
    "cycles": "the most clock cycles for one prediction",
    "instructions": "the most instructions for one prediction",
    "multiplies": "the most multiplications for one prediction",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, others = parser.parse_known_args(argv)
    if arguments.command != "lab" and others:
        parser.error(f"{arguments.command} does not take: {' '.join(others)}")
    try:
        if arguments.command == "export":
            return _export(arguments)
        return _lab(others) if arguments.command == "lab" else _demo()
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # As in `workbench demo | head`. Python would flush to the closed pipe again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ImportError, OSError) as error:
        print(f"workbench {arguments.command}: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="workbench", description="Prune neural networks in a notebook.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("pruning-workbench"))
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "lab",
        help="open JupyterLab on the example notebooks",
        usage="workbench lab [DIR] [JupyterLab options]",
        description=f"Copy the example notebooks and the manual to DIR (default: {_DEFAULT_DIRECTORY}) without "
        "overwriting anything, and open JupyterLab there. While you read, a background process compiles the kernels. "
        "Other options, such as --port 9000, go to JupyterLab.",
        allow_abbrev=False,
    )
    about_demo = "train and prune LeNet-300-100 in the terminal"
    commands.add_parser("demo", help=about_demo, description=about_demo)
    about_export = "turn a model into C or ONNX, and check that it fits"
    export = commands.add_parser("export", help=about_export, description=about_export, allow_abbrev=False)
    export.add_argument("file", metavar="FILE", help="a saved network or run, or a .tflite or .onnx file")
    export.add_argument(
        "-o", "--output", help="the folder for the C (default: the current one), or a file whose name ends in .onnx"
    )
    export.add_argument(
        "--name", help="the name of the C files and functions (default: model, or the name of a library's folder)"
    )
    export.add_argument(
        "--library",
        action="store_true",
        help="make the folder a library for Arduino, PlatformIO and CMake; it needs -o",
    )
    export.add_argument(
        "--samples",
        help="the inputs on which a float network is quantized: a .npy file, a .npz file with an array x, a CSV file "
        "with the columns of the training table, or for recordings a sensor log, a sound file or a folder of clips; "
        "without it, ONNX is written in float32 and C cannot be written",
    )
    export.add_argument(
        "--bits",
        type=int,
        choices=(4, 8),
        help="the width of a float network's weights (default: what shrink chose, or else 8); it needs --samples",
    )
    target = export.add_argument_group("target", "The default is what shrink found the model for, or a Cortex-M4.")
    target.add_argument("--core", help="cortex-m4, which also suits the M7 and M33, or cortex-m0plus for any other")
    target.add_argument("--mhz", type=float, help="the clock rate, for a time in milliseconds")
    budget = export.add_argument_group(
        "budget", "If the model takes more, nothing is written and the status is 3. Any other error gives status 1."
    )
    for limit, meaning in _LIMITS.items():
        budget.add_argument(f"--{limit}", type=float if limit == "milliseconds" else int, metavar="N", help=meaning)
    return parser


def _export(arguments: argparse.Namespace) -> int:
    from workbench._export_command import export

    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
            return export(arguments)
    except (ValueError, TypeError) as error:
        print(f"workbench export: {error}", file=sys.stderr)
        return 1


def _demo() -> int:
    import workbench as wb
    from workbench import nn, optim

    model = nn.Sequential([nn.Flatten(), nn.Dense(300), nn.ReLU(), nn.Dense(100), nn.ReLU(), nn.Dense(10)])
    data = wb.datasets.fashion_mnist()
    schedule = wb.Cubic(100, 600, 0.95, frequency=10)
    print(f"Training LeNet-300-100 on {len(data.train[1]):,} Fashion-MNIST images,\npruned by {schedule!r}.\n")
    experiment = wb.Experiment(
        model,
        data,
        steps=wb.Steps(superbatches=10, batch_size=128),
        optimizer=optim.AdamW(optim.Cosine(3e-3)),
        pruning=wb.Pruning(schedule),
    )
    run = experiment.run()
    layers = run.network.summary()
    last = run.history.iloc[-1]
    print(f"\n{layers['alive'].sum():,} of {layers['weights'].sum():,} weights are left.", end=" ")
    print(f"Validation accuracy: {last['val_accuracy']:.1%}.")
    print("To tune the schedule yourself, run: workbench lab")
    return 0


def _lab(words: list[str]) -> int:
    from workbench._warm_up import warming_up

    app = require("jupyterlab.labapp", "lab").LabApp
    flags = {*app.flags, *require("jupyter_server.serverapp", "lab").flags}
    directory, options = split_directory(words, flags)
    first_notebook, *_ = copy_notebooks(directory)
    with warming_up():
        app.launch_instance(argv=lab_options(first_notebook, options))
    return 0


def split_directory(words: Sequence[str], flags: Collection[str]) -> tuple[Path, list[str]]:
    """DIR, wherever it stands, and JupyterLab's options. `flags` names the options that take no value."""
    for place, word in enumerate(words):
        before = words[place - 1] if place else ""
        is_value = before.startswith("-") and "=" not in before and before.lstrip("-") not in flags
        if not word.startswith("-") and not is_value:
            return Path(word).expanduser(), [*words[:place], *words[place + 1 :]]
    return Path(_DEFAULT_DIRECTORY), list(words)


def lab_options(notebook: Path, given: Sequence[str]) -> list[str]:
    """JupyterLab's command line: the user's options, and our defaults for what they leave open."""
    named = {option.partition("=")[0].rpartition(".")[2].lstrip("-").replace("-", "_") for option in given}
    options = []
    if "ip" not in named:
        options.append("--ip=127.0.0.1")
    if not named & {"root_dir", "notebook_dir"}:
        options.append(f"--ServerApp.root_dir={notebook.parent.resolve()}")
        if "default_url" not in named:
            options.append(f"--LabApp.default_url=/lab/tree/{quote(notebook.name)}")
    if hasattr(os, "geteuid") and os.geteuid() == 0 and "allow_root" not in named:
        options.append("--allow-root")
    # With no screen, Python would start a text browser in this terminal, if it finds one.
    has_screen = sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
    if not has_screen and not named & {"browser", "no_browser", "open_browser"}:
        options.append("--no-browser")
    return [*options, *given]

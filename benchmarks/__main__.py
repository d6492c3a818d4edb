"""`python -m benchmarks [section ...]`: print the hardware, then each figure beside its target."""

import argparse
import importlib
import inspect
import os
import sys
import time
import traceback

from benchmarks import report

# name: (module, function, what it measures)
SECTIONS = {
    "jobs": ("speed", "run_jobs", "the standard jobs beside PyTorch and JAX; a cut at every step"),
    "unpruned": ("speed", "run_unpruned", "the standard jobs with no pruning"),
    "avx2": ("speed", "run_avx2", "the standard jobs limited to AVX2"),
    "accuracy": ("accuracy", "run", "the MLP job's final accuracy, cubic and one shot, on three seeds"),
    "cnn-seeds": ("accuracy", "run_cnn", "the CNN job's accuracy on ten seeds, beside PyTorch's"),
    "channels": ("channels", "run", "default channel pruning against the same model made narrower"),
    "step": ("steps", "run_step", "a sparse step against a dense one; the share of the machine's peak"),
    "shapes": ("steps", "run_shapes", "training steps of other models beside PyTorch"),
    "modules": ("modules", "run_jobs", "the standard jobs as a TorchModel, beside the loop written by hand"),
    "pruner": ("modules", "run_pruner", "what TorchPruner adds to a step; the time and memory of a large cut"),
    "sequences": ("modules", "run_sequences", "a transformer and an LSTM at 80% sparsity, against dense"),
    "losses": ("tasks", "run_costs", "what class weights, a teacher and metrics add to the MLP job"),
    "teacher": ("tasks", "run_distillation", "what distilling from the dense model gains"),
    "one-shot": ("methods", "run_one_shot", "wb.prune: accuracy and time, with and without the repair"),
    "layers": ("methods", "run_sensitivity", "wb.sensitivity: its time, and its allocation against global and erk"),
    "regrowth": ("methods", "run_regrowth", "sparse from step 0 on the MLP job: accuracy, and time beside JAX"),
    "pooling": ("pooling", "run_chosen", "pooling of usual shapes, beside PyTorch and the memory limit"),
    "odd-pools": ("pooling", "run_drawn", "the same for seeded random shapes"),
    "predict": ("latency", "run_predict", "predict, sparse against dense"),
    "sample": ("latency", "run_one_sample", "a predictor on one sample, beside onnxruntime"),
    "preview": ("latency", "run_preview", "the dry run"),
    "busy": ("conditions", "run_busy", "beside one busy process"),
    "start": ("conditions", "run_start", "time to first progress, with and without the kernel cache"),
    "scaling": ("scaling", "run", "ten times the steps, samples and weights"),
    "tuner": ("tuner", "run", "how quickly the Tuner answers"),
    "tables": ("tables", "run", "loading a large CSV"),
    "speakers": ("recordings", "run_speakers", "spoken digits by speakers that the model has not heard"),
    "stream": ("stream", "run", "one push of the spoken digits' stream, on emulated cores"),
    "clips": ("recordings", "run_reading", "loading a folder of sound files"),
    "export": ("export", "run", "an ONNX file's size and speed after channel pruning"),
    "device": ("device", "run_counts", "the C on emulated cores, beside the records of MLPerf Tiny"),
    "footprint": ("device", "run_footprint", "footprint() against the emulator, and its own time"),
    "int8": ("quantization", "run_accuracy", "the accuracy that quantizing costs on the bundled sets"),
    "int4": ("bits", "run_accuracy", "the accuracy that 4-bit weights cost beside int8, on all of Fashion-MNIST"),
    "int4-time": ("bits", "run_cycles", "the cycles and the flash of 4-bit layers beside int8, on emulated cores"),
    "scoring": ("quantization", "run_speed", "a quantized network's predict against the float one"),
    "shrink": ("budgets", "run", "the best model that fits a budget, against the best dense one"),
    "shrink-cnn": ("budgets", "run_smallest", "a CNN for all of Fashion-MNIST in 5,500 bytes of flash"),
    "sweep": ("studies", "run_sweep", "a sweep against its runs one by one"),
    "search": ("studies", "run_search", "what a search gains over the job's schedule"),
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description='Measure speed and accuracy. Run it on an idle machine, after pip install -e ".[bench]".',
        epilog="sections:\n" + "\n".join(f"  {name:<11}{about}" for name, (_, _, about) in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="section", help="all of them if none is named")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that everything runs")
    parser.add_argument("--ours", action="store_true", help="leave out PyTorch and JAX")
    arguments = parser.parse_args()
    for name in arguments.sections:
        if name not in SECTIONS:
            parser.error(f"no section is called {name!r}; choose from {', '.join(SECTIONS)}")
    return arguments


def main() -> int:
    arguments = _arguments()
    for name in [name for name in os.environ if name.startswith("OPENBLAS_")]:
        del os.environ[name]  # Such overrides slow a peer down. They must go before NumPy loads.

    from benchmarks import hardware

    print(hardware.description())
    if arguments.quick:
        print("Quick sizes: the figures say nothing about the targets.")
    broken = []
    for name in arguments.sections or SECTIONS:
        module, function, about = SECTIONS[name]
        print(f"\n{name}: {about}", flush=True)
        start = time.perf_counter()
        try:
            run = getattr(importlib.import_module(f"benchmarks.{module}"), function)
            has_peers = "peers" in inspect.signature(run).parameters
            run(arguments.quick, **({"peers": not arguments.ours} if has_peers else {}))
        except Exception:  # The other sections are still worth having.
            traceback.print_exc()
            broken.append(name)
        report.remark(f"({time.perf_counter() - start:.0f} s)")

    missed = [label.strip() for label, met in report.verdicts if not met]
    if report.verdicts and not arguments.quick:
        print(f"\n{len(report.verdicts) - len(missed)} of {len(report.verdicts)} targets met.")
        print(*(f"  missed: {label}\n" for label in missed), sep="", end="")
    if broken:
        print(f"\nCould not run: {', '.join(broken)}", file=sys.stderr)
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())

"""The C on an emulated Cortex-M4, and how well `footprint` estimates it. Counts are the same on every machine."""

import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import workbench as wb
from benchmarks.report import figure
from benchmarks.timing import median_seconds
from tests import models
from tests.device.building import BUILDS, Measured, measured, taken
from tests.device.random_models import random_network
from tests.device.yardsticks import YARDSTICKS, evenly_pruned

OTHERS = {"Inception": models.inception, "MobileNetV3": models.mobilenet_v3, "TCN": models.tcn}


def _on_emulator(network: wb.Network, x: np.ndarray) -> Measured:
    with tempfile.TemporaryDirectory() as folder:
        return measured(network.quantize(x), Path(folder))


def run_counts(quick: bool) -> None:
    for name, (make, cmsis, gains, flash, arena) in list(YARDSTICKS.items())[: 1 if quick else None]:
        for sparsity in (0, 0.5, 0.8, 0.9, 0.95):
            truth = _on_emulator(*evenly_pruned(make, sparsity))
            label = f"{name} at {sparsity:.0%}"
            note = f"{truth.instructions:,}; {truth.flash_bytes:,} bytes of flash, {truth.stack_bytes} of stack"
            if not sparsity:
                figure(f"{label}, instructions / CMSIS-NN's", truth.instructions / cmsis, at_most=1.3, note=note)
                continue
            gain = cmsis / truth.instructions
            figure(f"{label}, fewer instructions than CMSIS-NN", gain, "x", at_least=gains.get(sparsity), note=note)
            if sparsity == 0.9:
                figure(f"{label}, flash", truth.flash_bytes / 1000, "kB", at_most=flash / 1000)
                figure(f"{label}, arena", truth.arena_bytes / 1000, "kB", at_most=arena and arena / 1000)


def _errors(case: int | tuple) -> tuple[float, float, float, float]:
    network, x = random_network(case, size=1 + case % 3) if isinstance(case, int) else evenly_pruned(*case)
    footprint = network.footprint()
    quantized = network.quantize(x)
    with tempfile.TemporaryDirectory() as folder:
        flash, ram = np.max([taken(quantized, Path(folder), **it) for it in BUILDS], axis=0)
        off = footprint["instructions"] / measured(quantized, Path(folder)).instructions - 1
    over = footprint["flash_bytes"] - flash
    return over, 100 * (over - 500) / flash, footprint["ram_bytes"] - ram, 100 * abs(off)


def run_footprint(quick: bool) -> None:
    makers = {name: it.make for name, it in YARDSTICKS.items()} | OTHERS
    known = [(make, sparsity) for make in makers.values() for sparsity in (0, 0.7, 0.9, 0.98)]
    for label, cases in (("well-known models", known), ("random graphs", range(100))):
        with ProcessPoolExecutor() as pool:
            over, excess, ram, off = np.transpose(list(pool.map(_errors, cases := cases[: 2 if quick else None])))
        label = f"{len(cases)} {label}"
        figure(f"{label}: flash over the truth, least", int(over.min()), "bytes", at_least=0)
        figure(f"{label}: flash over the truth + 500 B, most", excess.max(), "%", at_most=10)
        figure(f"{label}: RAM over the truth, least", int(ram.min()), "bytes", at_least=0, note=f"most {ram.max():.0f}")
        figure(f"{label}: instructions off, most", off.max(), "%", at_most=15, note=f"median {np.median(off):.1f}%")
    for name, make in makers.items():
        seconds = max(median_seconds(evenly_pruned(make, it)[0].footprint, 0.01 if quick else 0.3) for it in (0, 0.9))
        figure(f"{name}: footprint(), the slower of dense and 90%", 1000 * seconds, "ms", at_most=25)

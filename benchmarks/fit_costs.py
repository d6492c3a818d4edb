"""`python -m benchmarks.fit_costs`: measure the C's functions, and write the table behind `footprint`.

Run it after any change to a kernel, or to the work that a rule counts for one. With `--sizes` it measures only bytes
and stack, which is quicker.
"""

import json
import re
import sys
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
from scipy.optimize import nnls

from tests.device.building import BUILDS, HARD, emulator_for, measured
from tests.device.cortex_m4 import CortexM4
from tests.device.random_models import random_network
from tests.device.variants import with_softmax, with_tables
from workbench import nn
from workbench._device.footprint import COSTS
from workbench._device.library import FILES
from workbench._device.program import Program

SEEDS = range(10_000, 10_300)
"""The tests and the benchmark check the result on others."""
SHAPES = [(2, 2), (301, 7), (4099, 41)]
"""Inputs and outputs: the code of NAME_predict and of the self test depends on how their constants are encoded."""


def _measure_sizes(costs: dict, folder: Path) -> None:
    """A kernel's code does not depend on the model, so all are built at once."""
    most = defaultdict(Counter)

    def note(key: str, core: CortexM4, function: str, build: dict) -> None:
        most[key] |= {"stack": core.frame_bytes[function]}
        # An FPU saves 150 bytes in the routines for floats, which is more than it adds to the functions around them.
        if "instructions" in costs[key] or HARD[0] not in build["options"]:
            most[key] |= {"bytes": -(-core.function_bytes[function] // 4) * 4}

    library = "\n".join(COSTS.with_name("kernels").joinpath(it).read_text(encoding="utf-8") for it in FILES)
    functions = re.findall(r"^(?:KERNEL|static SMALL) \w+ \*?(\w+)", library, re.MULTILINE)
    uses = "".join(f'    __asm__("" : : "r"({it}));\n' for it in functions)
    (source := folder / "all.c").write_text(f"#include <stdint.h>\n{library}\nvoid all_run(void) {{\n{uses}}}\n")
    for build in BUILDS:
        core = CortexM4(source, **build)
        for function in functions:
            note(function, core, function, build)
    for inputs, outputs in SHAPES:
        network = nn.Sequential([nn.Dense(2), nn.Dense(outputs)]).build((inputs,))
        quantized = network.quantize(np.random.default_rng(0).normal(1, size=(64, inputs)))
        # The other builds give the same code for these functions.
        for tables, build in product(product((False, True), repeat=3), BUILDS[:6]):
            variant = with_tables(quantized, **dict(zip(("inputs", "outputs", "targets"), tables, strict=True)))
            core, _ = emulator_for(variant, folder, whole=True, **build)
            note("self_test", core, "model_self_test", build)
            for count in range(sum(tables), 4):  # A table that is reserved may not be used.
                note(f"predict_with_{count}_tables", core, "model_predict", build)
    for key, sizes in most.items():
        costs[key] |= {"bytes": sizes["bytes"], "stack": sizes["stack"]}


def _observed(seed: int) -> tuple[Counter, Counter]:
    network, x = random_network(seed, size=1 + seed % 3, blocks=5)
    if seed % 10 == 0:
        network = with_softmax(network, log=seed % 20 == 0)
    quantized, work = network.quantize(x[:4]), Counter()
    for step in Program(quantized._model).steps.values():
        for call in step.calls:
            for kernel, counts in call.work.items():
                work[kernel] = work[kernel] + np.array(counts, float)
    with tempfile.TemporaryDirectory() as folder:
        return work, measured(quantized, Path(folder)).function_instructions


def _fit_instructions(costs: dict) -> None:
    rows = defaultdict(list)
    with ProcessPoolExecutor() as pool:
        for work, executed in pool.map(_observed, SEEDS):
            for kernel, counts in work.items():
                if executed[kernel]:
                    rows[kernel].append(counts / executed[kernel])
    for kernel in sorted(rows):
        prices, _ = nnls(relative := np.array(rows[kernel]), np.ones(len(relative)))
        print(f"{kernel:<20} {len(relative):>4} models, off by at most {abs(relative @ prices - 1).max():.1%}")
        costs[kernel]["instructions"] = prices.round(2).tolist()


def main() -> None:
    """Writing a model's C reads the table, so a new function first needs an entry with any numbers."""
    costs = json.loads(COSTS.read_text(encoding="utf-8"))
    with tempfile.TemporaryDirectory() as folder:
        _measure_sizes(costs, Path(folder))
    if "--sizes" not in sys.argv:
        _fit_instructions(costs)
    lines = [f' "{name}": {json.dumps(entry)}' for name, entry in sorted(costs.items())]
    COSTS.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()

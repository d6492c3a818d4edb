"""`python -m benchmarks.fit_costs`: measure the C kernels on the emulator, and write the table behind `footprint`.

Run it after any change to a kernel, or to the work that a rule counts for one.
"""

import json
import tempfile
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
from scipy.optimize import nnls

from tests.deploy.building import Measured, measured
from tests.deploy.random_models import random_network
from workbench._deploy.c.footprint import COSTS
from workbench._deploy.c.program import Program

SEEDS = range(10_000, 10_300)
"""The tests and the benchmark check the result on others."""


def _observed(seed: int) -> tuple[dict[str, np.ndarray], Measured]:
    network, x = random_network(seed, size=1 + seed % 3, blocks=5)
    quantized, work = network.quantize(x[:4]), Counter()
    for step in Program(quantized._model).steps.values():
        for call in step.calls:
            for kernel, counts in call.work.items():
                work[kernel] = work[kernel] + np.array(counts, float)
    # The header quotes the footprint, of which the old table may know too little.
    with tempfile.TemporaryDirectory() as folder, mock.patch("workbench._deploy.c.header.totals", return_value=[0] * 3):
        return work, measured(quantized, Path(folder))


def main() -> None:
    rows, sizes = defaultdict(list), Counter()
    with ProcessPoolExecutor() as pool:
        for work, truth in pool.map(_observed, SEEDS):
            for kernel, counts in work.items():
                if executed := truth.function_instructions[kernel]:
                    rows[kernel].append(counts / executed)
                sizes[kernel] = max(sizes[kernel], truth.function_bytes[kernel])
    lines = []
    for kernel in sorted(rows):
        prices, _ = nnls(relative := np.array(rows[kernel]), np.ones(len(relative)))
        print(f"{kernel:<20} {len(relative):>4} models, off by at most {abs(relative @ prices - 1).max():.1%}")
        lines.append(f' "{kernel}": {json.dumps({"bytes": sizes[kernel], "instructions": prices.round(2).tolist()})}')
    COSTS.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()

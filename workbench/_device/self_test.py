"""NAME_self_test: it runs the model on noise that it generates, and compares a checksum of the answers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._device.program import Program

Runner = Callable[[NDArray[np.int8]], NDArray[Any]]
"""NAME_run in Python: it takes one sample, and gives the output's integers in any dtype."""

_MULTIPLIER = 0x915F77F5
_MOST_PASSES = 16
_MOST_INSTRUCTIONS = 1_000_000


def _powers(count: int) -> NDArray[np.uint32]:
    """The multiplier's powers from the first, modulo 2^32."""
    return np.cumprod(np.full(count, _MULTIPLIER, np.uint32), dtype=np.uint32)


def _checksum(program: Program, passes: int, run: Runner) -> int:
    graph = program.model.graph
    zero = program.model.grids[graph.input.name].zero
    noise = (_powers(passes * math.prod(graph.input_shape)) >> 24).astype(np.int16).reshape(passes, *graph.input_shape)
    samples = (zero + ((it - 128 - zero) >> (passes - n) % 4) for n, it in enumerate(noise))
    answers = np.concatenate([run(it.astype(np.int8)).ravel() for it in samples]).astype(np.int32).view(np.uint32)
    return int((answers[::-1] * _powers(len(answers))).sum(dtype=np.uint32))


def self_test(name: str, program: Program, instructions: int, run: Runner) -> str:
    """A quick model runs several times, since one input leaves many neurons at 0, where damage does not show."""
    prefix = name.upper()
    passes = min(max(_MOST_INSTRUCTIONS // instructions, 1), _MOST_PASSES)
    return f"""\
/* Each pass runs the model on noise of another strength around the input's zero point. */
SMALL int {name}_self_test(void *arena) {{
    {program.sample_and_answers()}
    const uint32_t multiplier = {_MULTIPLIER:#x}u;
    uint32_t noise = 1, checksum = 0;
    ROLLED for (int32_t pass = {passes}; pass; pass--) {{
        ROLLED for (int32_t n = 0; n < {prefix}_INPUT_SIZE; n++) {{
            const int32_t steps = (int32_t)((noise *= multiplier) >> 24) - 128 - {prefix}_INPUT_ZERO_POINT;
            sample[n] = (int8_t)({prefix}_INPUT_ZERO_POINT + (steps >> (pass & 3)));
        }}
        {name}_run(sample, answers, arena);
        ROLLED for (int32_t n = 0; n < {prefix}_OUTPUT_SIZE; n++) {{
            checksum = (checksum + (uint32_t)answers[n]) * multiplier;
        }}
    }}
    return checksum != {_checksum(program, passes, run):#x}u;
}}"""

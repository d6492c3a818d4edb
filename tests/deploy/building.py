"""Builds a model's C and runs it, on this machine and on the emulator."""

import math
import re
import shutil
import subprocess
from typing import NamedTuple

import numpy as np
import pytest

STRICT = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

# Each buffer is a heap block of its own, of exactly its size, so that the sanitizer sees the first byte past it.
_MAIN = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include "model.h"

int main(void) {
    float *input = malloc(MODEL_INPUT_SIZE * sizeof(float)), *output = malloc(MODEL_OUTPUT_SIZE * sizeof(float));
    void *arena = malloc(MODEL_ARENA_BYTES);
    const int wrong = model_self_test(arena);
    while (fread(input, sizeof(float), MODEL_INPUT_SIZE, stdin)) {
        memset(arena, rand(), MODEL_ARENA_BYTES);
        model_predict(input, output, arena);
        fwrite(output, sizeof(float), MODEL_OUTPUT_SIZE, stdout);
    }
    free(input), free(output), free(arena);
    return wrong != 0;
}
"""


def need(program):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    return program


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, (done.returncode, done.stderr.decode(errors="replace"))
    return done.stdout


def build(folder, main, *sources, compiler="gcc", options=SANITIZERS):
    (folder / "main.c").write_text(main.strip() + "\n", encoding="utf-8")
    call(need(compiler), *STRICT, *options, folder / "main.c", *sources, "-o", folder / "program")
    return folder / "program"


def on_host(quantized, x, folder, **options):
    """What NAME_predict gives, after the self test has passed."""
    program = build(folder, _MAIN, quantized.to_c(folder)[1], **options)
    outputs = np.frombuffer(call(program, input=np.asarray(x, np.float32).tobytes()), np.float32)
    return outputs.reshape(len(x), *quantized._graph.output_shape)


def defined(header):
    """The header's numbers, by their names less the prefix."""
    found = re.findall(r"#define MODEL_(\w+) \(?(-?\d[\d.e+-]*)", header.read_text())
    return {name: np.float32(text) if "." in text else int(text) for name, text in found}


def emulator_for(quantized, folder, **options):
    pytest.importorskip("unicorn")
    pytest.importorskip("elftools")
    need("arm-none-eabi-gcc")
    from tests.deploy.cortex_m4 import CortexM4

    header, source = quantized.to_c(folder)
    return CortexM4(source, **options), defined(header)


def on_core(quantized, x, folder, **options):
    """What NAME_run gives, with its input and output scaled as the header says."""
    core, numbers = emulator_for(quantized, folder, **options)
    steps = np.clip(np.asarray(x, np.float32) / numbers["INPUT_SCALE"], -999, 999)
    samples = np.clip(np.rint(steps) + numbers["INPUT_ZERO_POINT"], -128, 127)
    outputs = [core.run(sample, numbers["OUTPUT_SIZE"], numbers["ARENA_BYTES"]) for sample in samples]
    return (np.array(outputs) * numbers["OUTPUT_SCALE"]).reshape(len(x), *quantized._graph.output_shape)


class Measured(NamedTuple):
    flash_bytes: int
    ram_bytes: int
    instructions: int
    stack_bytes: int
    function_bytes: dict
    function_instructions: dict


def measured(quantized, folder, **options):
    """What NAME_run takes on the emulator."""
    core, numbers = emulator_for(quantized, folder, **options)
    sample = np.random.default_rng(0).integers(-128, 128, math.prod(quantized._graph.input_shape))
    counts = core.instructions(sample, numbers["OUTPUT_SIZE"], arena := numbers["ARENA_BYTES"])
    return Measured(core.flash_bytes, arena, counts.total(), core.stack_bytes, core.function_bytes, counts)

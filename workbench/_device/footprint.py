"""What a model's C takes on a Cortex-M4, from the calls that it makes and each function's measured costs."""

import json
import math
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench._data.task_spec import TaskSpec
from workbench._device.calls import Call, Constant, Output, Scratch
from workbench._device.encoding import Encoding
from workbench._device.program import Program
from workbench._device.text import string_bytes
from workbench._graph.shapes import round_up
from workbench._notices import free_name

COSTS = Path(__file__).with_name("costs.json")
"""Each function's most `bytes` and `stack` in any build, and a kernel's `instructions` for each count in its work.

`benchmarks.fit_costs` writes it.
"""
COLUMNS = ["flash_bytes", "ram_bytes", "instructions"]
"""What tables of runs show of a footprint."""

_RUN_BYTES = 24
"""The start and end of NAME_run, and Clang's index of functions."""
_VARIATION_BYTES = 12
"""The code of NAME_predict and of the self test varies with their constants, and only some are measured."""
_ENCODE_BYTES = 8
_CLEARING_BYTES = 20
_ENCODING_CALL_BYTES = 30
_NEAR = 4096
"""Below this, one instruction adds an offset to a pointer. Each further one takes 4 bytes more."""
_ENCODE_STACK_BYTES = 48
_SAVED_REGISTER_BYTES = 40
_ARGUMENT_REGISTERS = 4
_CALLEES = {"locate": "locate_at_border", "encode_floats": "dequantized", "encode_wide": "dequantized"}
"""The calls between functions, beside those that a layer's kernel makes."""


class Row(NamedTuple):
    flash_bytes: int = 0
    ram_bytes: int = 0
    instructions: int = 0
    arena_bytes: int = 0


@cache
def _costs() -> dict[str, Any]:
    return dict(json.loads(COSTS.read_text(encoding="utf-8")))


def _code_bytes(*functions: str) -> int:
    return sum(_costs()[it]["bytes"] for it in functions)


def _stack_bytes(functions: Iterable[str]) -> int:
    """The most that any of them takes, with what it calls."""
    return max(
        (_costs()[it]["stack"] + _stack_bytes([_CALLEES[it]] if it in _CALLEES else []) for it in functions), default=0
    )


def _calling_bytes(call: Call, arena_bytes: int) -> int:
    """At most: two halves for an address, a sum for a place in the arena, and a store from the fifth argument on."""
    place = 4 if arena_bytes < _NEAR else 8
    sizes = (
        8
        if isinstance(it, Constant | str)
        else place
        if isinstance(it, Output | Scratch)
        else 4 + 4 * (abs(it) >= 2**16)
        for it in call.arguments
    )
    return 4 + sum(sizes) + 2 * max(0, len(call.arguments) - _ARGUMENT_REGISTERS)


def _instructions(call: Call) -> float:
    return 2 * len(call.arguments) + sum(
        float(np.dot(counts, _costs()[kernel]["instructions"])) for kernel, counts in call.work.items()
    )


def _layer_rows(program: Program) -> dict[str, Row]:
    """A kernel's code, like a shared constant, counts toward the first layer that needs it."""
    rows = {}
    counted = set[object]()
    for position, (name, step) in enumerate(program.steps.items()):
        flash = 0
        for call in step.calls:
            sizes: dict[object, int] = {it.key: it.size for it in call.arguments if isinstance(it, Constant)}
            sizes |= {kernel: _code_bytes(kernel) for kernel in call.work}
            flash += _calling_bytes(call, program.arena_bytes)
            flash += sum(size for key, size in sizes.items() if key not in counted)
            counted |= sizes.keys()
        in_use = program.bytes_in_use(position)
        rows[name] = Row(flash, in_use, round(sum(map(_instructions, step.calls))), in_use)
    return rows


def _run_stack_bytes(program: Program) -> int:
    """NAME_run may keep each address in the arena on the stack, beside the arguments that it passes there."""
    calls = [call for step in program.steps.values() for call in step.calls]
    passed = max(0, *(len(it.arguments) - _ARGUMENT_REGISTERS for it in calls))
    kernels = max(_stack_bytes([it.kernel]) + _stack_bytes(it.work.keys() - {it.kernel}) for it in calls)
    return _SAVED_REGISTER_BYTES + round_up(4 * (passed + program.place_count), 8) + kernels


class Footprint:
    """`layers` has a row for each node, and `others` one for each part that belongs to none."""

    def __init__(self, program: Program, spec: TaskSpec, encoding: Encoding | None) -> None:
        graph = program.model.graph
        targets = len(spec.scaling.mean) if spec.scaling else 0
        tables = [count for count in (*program.model.reserved, targets) if count]
        predict = f"predict_with_{len(tables)}_tables"
        helpers = [
            "steps_of",
            "dequantized",
            *["added"] * any(program.model.reserved),
            *["in_own_units"] * bool(targets),
        ]
        stack = _stack_bytes([predict, "self_test"]) + max(_run_stack_bytes(program), _stack_bytes(helpers))
        flash = {
            "run": _RUN_BYTES,
            "predict": _code_bytes(predict, *helpers) + _VARIATION_BYTES,
            "self test": _code_bytes("self_test") + _VARIATION_BYTES,
            # The targets' tables are macros, so a program that uses them has a copy of its own.
            "scales": 8 * (sum(tables) + targets),
            "class names": 0 if spec.classes is None else _names_bytes(spec.classes.tolist()),
        }
        if encoding is not None:
            kernels = {it.kernel for it in encoding.calls}
            calling = _ENCODING_CALL_BYTES + 4 * (8 * math.prod(graph.input_shape) >= _NEAR)
            calls = sum(calling + it.constant_bytes for it in encoding.calls)
            flash["encode"] = _ENCODE_BYTES + _CLEARING_BYTES * encoding.clears_input + _code_bytes(*kernels) + calls
            stack = max(stack, _ENCODE_STACK_BYTES + _stack_bytes(kernels))
        ram = {"stack": stack, "input and output": math.prod(graph.input_shape) + 2 * math.prod(graph.output_shape)}
        others = {name: Row(flash_bytes=size) for name, size in flash.items() if size}
        others |= {name: Row(ram_bytes=size) for name, size in ram.items()}
        self.layers = _layer_rows(program)
        self.others = {free_name(f"({name})", self.layers.__contains__): row for name, row in others.items()}
        self.total = Row(
            sum(flash.values()) + sum(it.flash_bytes for it in self.layers.values()),
            program.arena_bytes + sum(ram.values()),
            sum(it.instructions for it in self.layers.values()),
            program.arena_bytes,
        )


def _names_bytes(labels: list[Any]) -> int:
    """A pointer to each name, and its text, which GCC aligns."""
    return sum(4 + round_up(string_bytes(str(label)), 4) for label in labels)

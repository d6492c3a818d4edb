"""NAME.c: the kernels that a model uses, its numbers, and the functions of its header."""

from typing import Any

import numpy as np

from workbench._data.task_spec import TaskSpec
from workbench._device import text
from workbench._device.calls import Argument, Constant, Output, Scratch
from workbench._device.encoding import Encoding
from workbench._device.library import pieces_for, words_of
from workbench._device.program import Program
from workbench._device.rules import ZEROS
from workbench._graph.node import Node
from workbench._notices import free_name
from workbench._quant.folding import last_writer
from workbench._values import stock_class


def source(name: str, program: Program, spec: TaskSpec, encoding: Encoding | None, self_test: str) -> str:
    run = _Run(program)
    functions = [*_scale_tables(name, program), _predict(name, program, spec), self_test]
    if encoding is not None:
        functions += encoding.definitions(name)
    sections = [
        f'#include "{name}.h"',
        "/* ---- Kernels ---- */",
        *pieces_for(run.needed | words_of("\n".join(functions))),
        "/* ---- Layers ---- */",
        *run.definitions,
        "/* ---- The model ---- */",
        f"SMALL void {name}_run(const int8_t *input, int16_t *output, void *arena) {{\n{run.body}\n}}",
        *functions,
    ]
    return "\n\n".join(sections) + "\n"


class _Run:
    """The body of NAME_run, the constants that it uses, and what it needs of the library."""

    def __init__(self, program: Program) -> None:
        self._program = program
        graph = program.model.graph
        self._names: dict[object, str] = {}
        self._taken: set[str] = set()
        self.definitions: list[str] = []
        self.needed: set[str] = set()
        lines = []
        for number, node in enumerate((node for node in graph.nodes if program.steps[node.name].calls), 1):
            step = program.steps[node.name]
            about = f"/* {number}. {self._about(node)} */"
            self.definitions.append(about)
            lines += ["", about]
            for call in step.calls:
                self.needed.add(call.kernel)
                arguments = [self._argument(argument, number, node) for argument in call.arguments]
                lines += text.call(call.kernel, arguments)
        uses_arena = any("memory" in line for line in lines if not line.startswith("/*"))
        lines.insert(0, "int8_t *memory = (int8_t *)arena;" if uses_arena else "(void)arena;")
        self.body = "\n".join(f"    {line}".rstrip() for line in lines)

    def _about(self, node: Node) -> str:
        step = self._program.steps[node.name]
        numbers = self._program.model.numbers
        shapes = " to ".join(" x ".join(map(str, it)) for it in (node.input_shape, (step.fused or node).output_shape))
        parts = [
            f"{text.in_comment(node.name)}: {stock_class(node.op).__name__}{' and max pool' * bool(step.fused)}",
            shapes,
        ]
        if node.weight_count:
            parts.append(
                f"{np.count_nonzero(numbers[node.name].weights):,} of {node.weight_count:,} weights, {step.form}"
            )
        return ", ".join(parts)

    def _argument(self, argument: Argument, number: int, node: Node) -> str:
        program = self._program
        graph = self._program.model.graph
        if isinstance(argument, Constant):
            if argument.key not in self._names:
                self._names[argument.key] = name = free_name(f"layer{number}_{argument.role}", self._taken.__contains__)
                self._taken.add(name)
                self.definitions[-1] += "\n" + _definition(name, argument)
                self.needed |= {argument.type, *(["ROW"] if argument.type == "Entry" else [])}
            return "&" * argument.is_struct + self._names[argument.key]
        if isinstance(argument, Scratch):
            place = f"memory + {program.scratch_offset(node.name)}"
            return place if argument.type == "void" else f"({argument.type} *)(void *)({place})"
        if isinstance(argument, Output):
            own = {graph.input: "input", last_writer(graph): "output"}.get(program.owner(argument.name))
            return own or f"memory + {program.offset(argument.name) + argument.offset}"
        self.needed.add(str(argument))
        return str(argument)


def _nested(values: Any) -> str:
    return f"{{{', '.join(map(_nested, values))}}}" if isinstance(values, list) else str(values)


def _definition(name: str, constant: Constant) -> str:
    if constant.is_struct:
        fields = [_nested(field) for field in constant.values]
        line = f"static const {constant.type} {name} = {{{', '.join(fields)}}};"
        return line if len(line) <= 120 else "\n".join([line[: line.index("{") + 1], *text.wrapped(fields), "};"])
    values = constant.values.tolist()
    grouping = constant.grouping
    if isinstance(grouping, str):
        items = [grouping % tuple(fields) for fields in values]
        grouping = None
    else:
        items = ["ZEROS" if it == ZEROS else _nested(it) for it in values]
    lines = []
    start = 0
    for length in [len(items)] if grouping is None else grouping.tolist():
        row = items[start : start + length]
        start = start + length
        lines += text.wrapped([f"ROW({length - 1})", *row[1:]] if constant.type == "Entry" else row)
    return "\n".join([f"static const {constant.type} {name}[{len(items)}] = {{", *lines, "};"])


def _scale_tables(name: str, program: Program) -> list[str]:
    return [
        "\n".join([f"const float {name}_{side}_{label}[{len(values)}] = {{", *text.floats(values), "};"])
        for side, table in (("input", program.model.input_scales), ("output", program.model.output_scales))
        if table is not None
        for label, values in (("scales", table.scale), ("offsets", table.offset))
    ]


def _predict(name: str, program: Program, spec: TaskSpec) -> str:
    prefix = name.upper()
    if program.model.input_scales is None:
        reading = [
            f"sample[n] = (int8_t)to_int8(steps_of(input[n], {prefix}_INPUT_SCALE) + {prefix}_INPUT_ZERO_POINT);"
        ]
    else:
        reading = [
            f"const uint32_t entry = n % {prefix}_INPUT_SCALE_COUNT;",
            f"const float value = added(input[n], -{name}_input_offsets[entry]);",
            f"sample[n] = (int8_t)to_int8(steps_of(value, {name}_input_scales[entry]) + {prefix}_INPUT_ZERO_POINT);",
        ]
    if program.model.output_scales is None:
        writing = [f"output[n] = dequantized(answers[n], {prefix}_OUTPUT_SCALE);"]
    else:
        writing = [
            f"const uint32_t entry = n % {prefix}_OUTPUT_SCALE_COUNT;",
            f"output[n] = added(dequantized(answers[n], {name}_output_scales[entry]), {name}_output_offsets[entry]);",
        ]
    if spec.scaling is not None:
        writing += [
            f"static const float scales[] = {prefix}_TARGET_SCALES, means[] = {prefix}_TARGET_MEANS;",
            f"const uint32_t target = n % {len(spec.scaling.mean)};",
            "output[n] = in_own_units(output[n], scales[target], means[target]);",
        ]
    indented = "\n        ".join
    return f"""\
SMALL void {name}_predict(const float *input, float *output, void *arena) {{
    {program.sample_and_answers()}
    ROLLED for (uint32_t n = 0; n < {prefix}_INPUT_SIZE; n++) {{
        {indented(reading)}
    }}
    {name}_run(sample, answers, arena);
    ROLLED for (uint32_t n = 0; n < {prefix}_OUTPUT_SIZE; n++) {{
        {indented(writing)}
    }}
}}"""

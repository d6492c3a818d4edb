"""NAME.c: the kernels that a model uses, its numbers, and the functions of its header."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench._data.goal import Goal, Scaling
from workbench._data.tables.encoder import Encoder, NumberColumn, columns_of
from workbench._deploy.c import text
from workbench._deploy.c.calls import Argument, Constant, Output, Scratch
from workbench._deploy.c.header import row_fields
from workbench._deploy.c.library import pieces_for
from workbench._deploy.c.program import Program
from workbench._deploy.c.rules import ZEROS
from workbench._deploy.folding import last_writer
from workbench._graph.node import Node
from workbench._notices import free_name
from workbench._values import stock_class


def source(
    name: str, program: Program, goal: Goal, encoder: Encoder | None, test: tuple[NDArray[Any], NDArray[Any]]
) -> str:
    """`test` is an input and the output that it must give."""
    run = _Run(program)
    needed = run.needed | {"quantized"}
    if encoder is not None:
        needed |= {"standardised" if isinstance(it, NumberColumn) else "is_text" for it in columns_of(encoder)}
    stored = [("test_input", "int8_t", test[0]), ("test_output", "int16_t", test[1])]
    sections = [
        f'/* Written by pruning-workbench. To change it, export the network again. */\n#include "{name}.h"',
        "/* ---- Kernels ---- */",
        *pieces_for(needed),
        "/* ---- Layers ---- */",
        *run.definitions,
        "/* ---- The model ---- */",
        f"void {name}_run(const int8_t *input, int16_t *output, void *arena) {{\n{run.body}\n}}",
        _predict(name, program, goal.scaling),
        *(_definition(label, Constant(label, kind, values.ravel())) for label, kind, values in stored),
        _self_test(name, program),
        *([] if encoder is None else [_encode(name, encoder)]),
    ]
    return "\n\n".join(sections) + "\n"


class _Run:
    """The body of NAME_run, the constants that it uses, and what it needs of the library."""

    def __init__(self, program: Program) -> None:
        self._program, graph = program, program.model.graph
        self._names: dict[object, str] = {}
        self._taken: set[str] = set()
        self.definitions: list[str] = []
        self.needed: set[str] = set()
        lines = []
        for number, node in enumerate((node for node in graph.nodes if program.steps[node.name].calls), 1):
            step, about = program.steps[node.name], f"/* {number}. {self._about(node)} */"
            self.definitions.append(about)
            lines += ["", about]
            for call in step.calls:
                self.needed.add(call.kernel)
                arguments = [self._argument(argument, number, node) for argument in call.arguments]
                first, *rest = text.wrapped([f"{call.kernel}({arguments[0]}", *arguments[1:]])
                lines += [first.strip(), *rest]
                lines[-1] = lines[-1].removesuffix(",") + ");"
        uses_arena = any("memory" in line for line in lines if not line.startswith("/*"))
        lines.insert(0, "int8_t *memory = (int8_t *)arena;" if uses_arena else "(void)arena;")
        self.body = "\n".join(f"    {line}".rstrip() for line in lines)

    def _about(self, node: Node) -> str:
        step, numbers = self._program.steps[node.name], self._program.model.numbers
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
        program, graph = self._program, self._program.model.graph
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
    values, grouping = constant.values.tolist(), constant.grouping
    if isinstance(grouping, str):
        items, grouping = [grouping % tuple(fields) for fields in values], None
    else:
        items = ["ZEROS" if it == ZEROS else _nested(it) for it in values]
    lines, start = [], 0
    for length in [len(items)] if grouping is None else grouping.tolist():
        row, start = items[start : start + length], start + length
        lines += text.wrapped([f"ROW({length - 1})", *row[1:]] if constant.type == "Entry" else row)
    return "\n".join([f"static const {constant.type} {name}[{len(items)}] = {{", *lines, "};"])


def _answers(program: Program) -> str:
    return (
        f"int16_t *answers = (int16_t *)(void *)((int8_t *)arena + {program.offset(program.model.graph.output.name)});"
    )


def _as_floats(prefix: str, scaling: Scaling | None) -> str:
    loop, value = f"for (int32_t n = 0; n < {prefix}_OUTPUT_SIZE; n++)", f"(float)answers[n] * {prefix}_OUTPUT_SCALE"
    if scaling is None:
        return f"{loop} output[n] = {value};"
    count = len(scaling.mean)
    return f"""\
{loop} {{
        static const float scales[] = {prefix}_TARGET_SCALES, means[] = {prefix}_TARGET_MEANS;
        const float value = {value};
        /* A product of two floats is exact in a double, so a fused multiply and add gives the same bits. */
        output[n] = (float)((double)value * (double)scales[n % {count}] + (double)means[n % {count}]);
    }}"""


def _predict(name: str, program: Program, scaling: Scaling | None) -> str:
    prefix = name.upper()
    return f"""\
void {name}_predict(const float *input, float *output, void *arena) {{
    int8_t *sample = (int8_t *)arena + {program.offset(program.model.graph.input.name)};
    {_answers(program)}
    for (int32_t n = 0; n < {prefix}_INPUT_SIZE; n++) {{
        sample[n] = quantized(input[n], {prefix}_INPUT_SCALE, {prefix}_INPUT_ZERO_POINT);
    }}
    {name}_run(sample, answers, arena);
    {_as_floats(prefix, scaling)}
}}"""


def _self_test(name: str, program: Program) -> str:
    return f"""\
int {name}_self_test(void *arena) {{
    {_answers(program)}
    int wrong = 0;
    {name}_run(test_input, answers, arena);
    for (int32_t n = 0; n < {name.upper()}_OUTPUT_SIZE; n++) wrong += answers[n] != test_output[n];
    return wrong;
}}"""


def _encode(name: str, encoder: Encoder) -> str:
    lines, start = [], 0
    for column, field in zip(columns_of(encoder), row_fields(encoder), strict=True):
        if isinstance(column, NumberColumn):
            numbers = ", ".join(repr(float(it)) for it in (column.mean, column.scale, column.fill))
            lines.append(f"input[{start}] = standardised(row->{field}, {numbers});")
        else:
            lines += [
                "{",
                f"    const char *text = row->{field} && *row->{field} ? row->{field} : {text.string(column.fill)};",
            ]
            lines += [
                f"    input[{n}] = (float)is_text(text, {text.string(it)});"
                for n, it in enumerate(column.categories, start)
            ]
            lines.append("}")
        start += len(column.inputs())
    return "\n    ".join([f"void {name}_encode(const {name}_row *row, float *input) {{", *lines]) + "\n}"

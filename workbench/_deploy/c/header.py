"""NAME.h: all that a caller needs to know."""

import math

import numpy as np

from workbench._data.goal import Goal
from workbench._data.tables.encoder import Encoder, NumberColumn, columns_of
from workbench._deploy.c import text
from workbench._deploy.c.footprint import totals
from workbench._deploy.c.program import Program
from workbench._deploy.meaning import meaning_of_outputs
from workbench._graph.graph import Graph
from workbench._graph.shapes import Shape


def _shape(shape: Shape) -> str:
    return " x ".join(map(str, shape)) + (", channels last" if len(shape) > 1 else "")


def header(name: str, program: Program, goal: Goal, encoder: Encoder | None) -> str:
    model, prefix = program.model, name.upper()
    graph, source, target = model.graph, model.grids[model.graph.input.name], model.grids[model.graph.output.name]
    flash, ram, instructions = totals(program)
    output_is = "standardised" if goal.scaling else "its value"
    return f"""\
/* Written by pruning-workbench. To change it, export the network again.

   On a Cortex-M4, {name}_run takes about {flash:,} bytes of flash, {ram:,} of RAM and {instructions:,} instructions. */
#ifndef {prefix}_H_INCLUDED
#define {prefix}_H_INCLUDED

#include <stdint.h>

#define {prefix}_INPUT_SIZE {math.prod(graph.input_shape)} /* {_shape(graph.input_shape)} */
#define {prefix}_OUTPUT_SIZE {math.prod(graph.output_shape)} /* {_shape(graph.output_shape)} */
#define {prefix}_ARENA_BYTES {program.arena_bytes}

/* An input is value / SCALE + ZERO_POINT, rounded and held to -128..127. An output times its SCALE is {output_is}. */
#define {prefix}_INPUT_SCALE {text.float32(source.scale)}
#define {prefix}_INPUT_ZERO_POINT ({source.zero})
#define {prefix}_OUTPUT_SCALE {text.float32(target.scale)}
{_targets(prefix, goal) if goal.classes is None else _classes(prefix, graph, goal)}
#ifdef __cplusplus
extern "C" {{
#endif

/* The arena is {prefix}_ARENA_BYTES of scratch memory, 8-byte aligned. Nothing stays in it from call to call. */

/* Integers only. */
void {name}_run(const int8_t *input, int16_t *output, void *arena);

/* What predict gives in Python for that float array. If you trained on bytes, divide them by 255. */
void {name}_predict(const float *input, float *output, void *arena);

/* 0 if a stored sample gives its answer, and otherwise the number of outputs that differ. */
int {name}_self_test(void *arena);
{"" if encoder is None else _row(name, encoder)}
#ifdef __cplusplus
}}
#endif

#endif
"""


def _classes(prefix: str, graph: Graph, goal: Goal) -> str:
    classes = np.asarray(goal.classes)
    names = " \\\n".join(text.wrapped(text.string(str(label)) for label in classes.tolist()))
    return f"""
/* Outputs: {meaning_of_outputs(graph, goal)}
   For the names, in UTF-8: static const char *const names[] = {prefix}_CLASS_NAMES; */
#define {prefix}_CLASS_COUNT {len(classes)}
#define {prefix}_CLASS_NAMES {{ \\
{names} \\
}}
"""


def _targets(prefix: str, goal: Goal) -> str:
    lines = []
    if goal.columns:
        lines += ["/* Outputs, in order:", *text.wrapped(map(text.in_comment, goal.columns)), "*/"]
    if goal.scaling:
        lines.append("/* Target t, in its own units, is its standardised value * SCALES[t] + MEANS[t]. */")
        for label, values in (("SCALES", goal.scaling.scale), ("MEANS", goal.scaling.mean)):
            listed = (f"{line} \\" for line in text.wrapped(map(text.float32, values)))
            lines += [f"#define {prefix}_TARGET_{label} {{ \\", *listed, "}"]
    return "\n".join(["", *lines, ""]) if lines else ""


def _row(name: str, encoder: Encoder) -> str:
    lines, start = [], 0
    for column, field in zip(columns_of(encoder), row_fields(encoder), strict=True):
        if isinstance(column, NumberColumn):
            about = f"input {start} is (value - {column.mean:.9g}) / {column.scale:.9g}; if missing, {column.fill:.9g}"
            lines += [f"    /* {text.in_comment(column.name)}: {about} */", f"    double {field};"]
        else:
            about = f"if missing, {text.in_comment(column.fill)}. From input {start} on, a 1 stands for"
            categories = [f"   {line}" for line in text.wrapped(map(text.in_comment, column.categories))]
            lines += [
                f"    /* {text.in_comment(column.name)}: {about}",
                *categories,
                "       and any other text sets none. */",
            ]
            lines.append(f"    const char *{field};")
        start += len(column.inputs())
    fields = "\n".join(lines)
    return f"""
/* A row of the table, in its own units. A missing number is NaN, and a missing text NULL or "". Text is UTF-8. */
typedef struct {{
{fields}
}} {name}_row;

/* Fills the {name.upper()}_INPUT_SIZE floats that {name}_predict takes. */
void {name}_encode(const {name}_row *row, float *input);
"""


def row_fields(encoder: Encoder) -> list[str]:
    return text.field_names(column.name for column in columns_of(encoder))

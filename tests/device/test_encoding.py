"""NAME_row and NAME_encode against the encoder in Python."""

import re

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.device.building import build, call
from tests.device.test_c_files import HOSTILE
from tests.device.variants import mixed_frame, network_for, table_network
from workbench._data.tables.encoder import without_unused

pytestmark = pytest.mark.filterwarnings("ignore:Filled", "ignore:Column")

_MAIN = """#include <errno.h>
    #include <math.h>
    #include <stdio.h>
    #include "model.h"
    int main(void) {
        static const model_row rows[] = {ROWS};
        for (unsigned n = 0; n < sizeof rows / sizeof *rows; n++) {
            float input[MODEL_INPUT_SIZE];
            for (int k = 0; k < MODEL_INPUT_SIZE; k++) input[k] = 99;
            model_encode(rows + n, input);
            fwrite(input, sizeof input, 1, stdout);
        }
        return 0;
    }"""


def _literal(cell):
    if isinstance(cell, str):
        return '"' + "".join(f"\\x{byte:x}" for byte in cell.encode()) + '"'
    return "0" if cell is None else repr(float(cell)).replace("nan", "NAN")


def encoded_in_c(quantized, rows, folder):
    values = ", ".join(f"{{{', '.join(map(_literal, row))}}}" for row in rows.itertuples(index=False))
    program = build(folder, _MAIN.replace("ROWS", values), quantized.to_c(folder)[1])
    return np.frombuffer(call(program), np.float32).reshape(len(rows), -1)


@pytest.mark.slow
def test_any_names_and_texts_and_missing_values(tmp_path):
    rng, numbers = np.random.default_rng(0), ["int", "Size (cm)", "size cm", "2nd */", "猫", "errno", "fill"]
    means = [5, 1e9, -1.7e15, 0, -40, 1e5, 1]
    frame = pd.DataFrame({name: rng.normal(mean, 3, 200) for name, mean in zip(numbers, means, strict=True)})
    frame["class"], frame["y"] = rng.choice(HOSTILE[:7], 200), rng.integers(2, size=200)
    model = network_for(data := wb.Dataset.from_frame(frame, target="y")).quantize(data)
    texts = [*HOSTILE[:7], "never seen", "", None]
    rows = frame[: len(texts)].drop(columns="y").assign(**{"class": pd.Series(texts, dtype=object)})
    rows.loc[0, numbers], rows.loc[1, numbers[:-2]] = np.nan, [1e7, 2e9, -1e15, -1e5, 0]
    np.testing.assert_allclose(encoded_in_c(model, rows, tmp_path), model.encoder(rows), rtol=1e-6, atol=1e-5)
    assert re.findall(
        r"^    (float |double |const char \*)(\w+);", (tmp_path / "model.h").read_text(), re.MULTILINE
    ) == [
        *[("float ", "int_"), ("double ", "size_cm"), ("double ", "size_cm_2"), ("float ", "column_2nd")],
        *[("float ", "column"), ("double ", "errno_"), ("float ", "fill"), ("const char *", "class_")],
    ]


@pytest.mark.slow
@pytest.mark.parametrize("share", [1, 0.4, 0])
def test_inputs_that_the_network_does_not_use_are_0(share, tmp_path):
    network, data = table_network(columns=90, used=share)
    rows, used = mixed_frame(columns=90)[:8].drop(columns="y"), network.params["dense_1"][wb.Buffer.MASK].any(axis=0)
    got = encoded_in_c(network.quantize(data), rows, tmp_path)
    np.testing.assert_allclose(got, network.encoder(rows) * used, atol=1e-5)


def test_more_categories_than_one_c_string_holds(tmp_path):
    texts = [f"{n} {'long ' * 40}text" for n in range(45)]
    frame = pd.DataFrame({"text": pd.Categorical([*texts * 8, *texts[30:31] * 50])}).assign(y=lambda it: it.index % 2)
    model = network_for(data := wb.Dataset.from_frame(frame, "y")).quantize(data)
    rows = pd.DataFrame({"text": pd.Series([*texts, None], dtype=object)})
    np.testing.assert_array_equal(encoded_in_c(model, rows, tmp_path), model.encoder(rows))


@pytest.mark.slow
@pytest.mark.parametrize("withheld", [False, True])
def test_unused_categories_and_numbers_are_in_neither_file(withheld, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"patient": rng.choice(["Alma", "Boris"], 200), "salary": rng.normal(54321.5, 0.1, 200)})
    frame["ward"], frame["y"] = rng.choice(["East", "North", "North", "West"], 200), rng.integers(2, size=200)
    network = network_for(data := wb.Dataset.from_frame(frame, "y"))
    network.params["dense_1"][wb.Buffer.MASK][...] = used = np.array([0, 0, 0, 1, 0, 1], bool)
    model = network.quantize(data)
    if withheld:
        model.encoder = without_unused(model.encoder, used)
    rows = pd.DataFrame([["Alma", 1, it] for it in ("East", "North", "West", "")])
    np.testing.assert_array_equal(encoded_in_c(model, rows, tmp_path), np.eye(6)[[3, 4, 5, 4]] * used)
    code = (tmp_path / "model.h").read_text() + (tmp_path / "model.c").read_text()
    assert set(re.findall(r"Alma|Boris|54321|East|North|West", code)) == {"East", "West"}

"""The header and the source, as a firmware engineer meets them."""

import os
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.deploy.building import STRICT, build, call, need
from tests.deploy.random_models import random_network
from workbench import nn

HOSTILE = ['"};/*', "*/ #error", "back\\", "??/", "two\nlines", "%s%n", "Größe 猫 🐈", "\x7f1", "a\\\nb", "NULL"]


def quantized(*layers, shape=(6,), seed=0):
    x = np.random.default_rng(0).normal(size=(32, *shape))
    return nn.Sequential(layers or [nn.Dense(3)]).build(shape, seed=seed).quantize(x)


def test_it_writes_two_files_and_always_the_same(tmp_path):
    paths = quantized().to_c(folder := tmp_path / "new" / "firmware", "keywords")
    assert paths == (folder / "keywords.h", folder / "keywords.c")
    assert sorted(folder.iterdir()) == sorted(paths)
    first = [path.read_bytes() for path in paths]
    assert [path.read_bytes() for path in quantized().to_c(str(folder), "keywords")] == first


def test_it_has_only_the_kernels_that_the_model_uses(tmp_path):
    header, source = (path.read_text() for path in quantized(nn.Dense(4), nn.ReLU(), nn.Dense(2)).to_c(tmp_path))
    assert re.findall(r"^KERNEL \w+ \*?(\w+)", source, re.MULTILINE) == ["dense_product"]
    assert re.findall("#include (.*)", header + source) == ["<stdint.h>", '"model.h"']
    assert max(map(len, (header + source).splitlines())) <= 120


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
@pytest.mark.parametrize("level", ["-O0", "-Os", "-O3"])
def test_it_compiles_without_a_warning(compiler, level, tmp_path):
    network, x = random_network(7, blocks=16)
    source = network.quantize(x).to_c(tmp_path)[1]
    call(need(compiler), *STRICT, "-Wshadow", level, "-c", source, "-o", tmp_path / "model.o")
    assert (tmp_path / "model.o").stat().st_size


def test_two_models_link_into_one_cpp_program(tmp_path):
    models = {"first": quantized(), "second": quantized(nn.Conv(2, 3), nn.Tanh(), shape=(6, 1))}
    for name, model in models.items():
        call(need("gcc"), *STRICT, "-c", model.to_c(tmp_path, name)[1], "-o", tmp_path / f"{name}.o")
    (tmp_path / "sketch.cpp").write_text("""
        #include <cstdio>
        #include "first.h"
        #include "second.h"
        #include "first.h"
        alignas(8) static char arena[FIRST_ARENA_BYTES + SECOND_ARENA_BYTES];
        int main() {
            float input[] = {1, -1, 0.5f, 0, 2, -2}, output[FIRST_OUTPUT_SIZE + SECOND_OUTPUT_SIZE];
            first_predict(input, output, arena);
            second_predict(input, output + FIRST_OUTPUT_SIZE, arena);
            std::fwrite(output, sizeof output, 1, stdout);
            return first_self_test(arena) + second_self_test(arena);
        }""")
    call(need("g++"), "-std=c++11", *STRICT[1:], "sketch.cpp", "first.o", "second.o", "-o", "sketch", cwd=tmp_path)
    x = np.array([[1, -1, 0.5, 0, 2, -2]])
    expected = np.append(models["first"].predict(x), models["second"].predict(x[..., None]))
    np.testing.assert_array_equal(np.frombuffer(call(tmp_path / "sketch"), np.float32), expected)


def test_the_self_test_notices_a_damaged_weight(tmp_path):
    source = quantized().to_c(tmp_path)[1]
    main = """#include <stdio.h>
        #include "model.h"
        static uint64_t arena[MODEL_ARENA_BYTES / 8];
        int main(void) { return printf("%d", model_self_test(arena)) < 0; }
        """
    assert call(build(tmp_path, main, source)) == b"0"
    source.write_text(re.sub(r"(weights\[18\] = \{\s+)(-?\d+)", r"\1-(\2)", source.read_text()))
    assert call(build(tmp_path, main, source)) == b"1"


def test_the_self_test_gives_none_of_the_users_samples_away():
    x = np.random.default_rng(0).normal(size=(32, 200))
    model = nn.Sequential([nn.Dense(2)]).build((200,)).quantize(x)
    assert (model._model.grids[""].quantized(x) == model._saved.sample).mean(axis=1).max() < 0.2


def test_class_and_layer_names_stay_text(tmp_path):
    model = quantized(*(nn.Dense(len(HOSTILE), name=name) for name in [*HOSTILE, "x" * 5000]))
    model.classes = np.array(HOSTILE)
    main = """#include <stdio.h>
        #include "model.h"
        static const char *const names[] = MODEL_CLASS_NAMES;
        int main(void) { for (int n = 0; n < MODEL_CLASS_COUNT; n++) printf("%s%c", names[n], 0); return 0; }
        """
    for compiler in ("gcc", "clang"):
        printed = call(build(tmp_path, main, model.to_c(tmp_path)[1], compiler=compiler))
        assert printed.decode().split("\0")[:-1] == HOSTILE


@pytest.mark.parametrize("label", ["a\0b", "é" * 3000], ids=["zero", "long"])
def test_a_class_name_that_c_cannot_hold_is_refused(label, tmp_path):
    model = quantized()
    model.classes = np.array(["a", "b", label])
    with pytest.raises(ValueError, match="must fit a C string"):
        model.to_c(tmp_path / "firmware")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("ignore:Filled", "ignore:Column")
def test_a_tables_rows_are_encoded_as_in_python(tmp_path):
    rng, numbers = np.random.default_rng(0), ["int", "Size (cm)", "size cm", "2nd */", "猫", "errno"]
    frame = pd.DataFrame({name: rng.normal(1e9, 3, 200) for name in numbers})
    frame["class"], frame["y"] = rng.choice(HOSTILE[:7], 200), rng.integers(2, size=200)
    data = wb.Dataset.from_frame(frame, target="y")
    experiment = wb.Experiment(nn.Sequential([nn.Dense(2)]), data, steps=wb.Steps(1, batch_size=32))
    header, source = (model := experiment.run(progress=False).network.quantize(data)).to_c(tmp_path)
    fields = re.findall(r"(?:double |char \*)(\w+);", header.read_text())
    assert fields == ["int_", "size_cm", "size_cm_2", "column_2nd", "column", "errno_", "class_"]

    texts = [*HOSTILE[:7], "never seen", "", None]
    rows = frame[: len(texts)].assign(**{"class": texts, "int": [np.nan, *frame["int"][1 : len(texts)]]})
    strings = ["0" if it is None else '"' + "".join(f"\\x{byte:x}" for byte in it.encode()) + '"' for it in texts]
    values = [", ".join(map(repr, row)).replace("nan", "NAN") for row in rows[numbers].to_numpy().tolist()]
    main = """#include <errno.h>
        #include <math.h>
        #include <stdio.h>
        #include "model.h"
        int main(void) {
            static uint64_t arena[MODEL_ARENA_BYTES / 8];
            const model_row rows[] = {ROWS};
            for (unsigned n = 0; n < sizeof rows / sizeof *rows; n++) {
                float both[MODEL_INPUT_SIZE + MODEL_OUTPUT_SIZE];
                model_encode(rows + n, both);
                model_predict(both, both + MODEL_INPUT_SIZE, arena);
                fwrite(both, sizeof both, 1, stdout);
            }
            return 0;
        }
        """.replace("ROWS", ", ".join(f"{{{a}, {b}}}" for a, b in zip(values, strings, strict=True)))
    both = np.frombuffer(call(build(tmp_path, main, source)), np.float32).reshape(len(rows), -1)
    np.testing.assert_array_equal(both, np.hstack([model.encoder(rows), model.predict(rows)]))


@pytest.mark.parametrize(
    "name", ["", "2fast", "my-model", "../up", "a b", "é", "a\n", "int", "class", "stdint", "a" * 101]
)
def test_a_name_that_is_no_identifier_is_refused(name, tmp_path):
    with pytest.raises(ValueError, match=r"name \(.*must be a C identifier"):
        quantized().to_c(tmp_path / "firmware", name)
    assert list(tmp_path.iterdir()) == []


def test_other_bad_arguments(tmp_path):
    (file := tmp_path / "file").write_text("mine")
    with pytest.raises(ValueError, match="must be a folder, but is a file"):
        quantized().to_c(file)
    with pytest.raises(TypeError, match=r"name \(3\) must be a string"):
        quantized().to_c(tmp_path, 3)
    with pytest.raises(TypeError, match=r"directory \(None\)"):
        quantized().to_c(None)
    assert (list(tmp_path.iterdir()), file.read_text()) == ([file], "mine")


def test_a_full_disk_leaves_the_earlier_pair(tmp_path, monkeypatch):
    before, room = {path: path.read_bytes() for path in quantized().to_c(tmp_path)}, [1]

    def sync(descriptor):
        if not room:
            raise OSError(28, "No space left on device")
        room.pop()

    other = quantized(nn.Dense(5))
    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(OSError, match="No space left on device; nothing was saved"):
        other.to_c(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_manuals_program_and_sketch(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "device.md").read_text(encoding="utf-8")
    main, sketch = (re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)[0] for language in ("c", "cpp"))
    (model := quantized()).classes = np.array(["shirt", "bag", "boot"])
    source, x = model.to_c(tmp_path, "clothes")[1], np.random.default_rng(1).random((20, 6), np.float32)
    assert call(build(tmp_path, main, source), input=x.tobytes()).decode().split() == model.predict_labels(x).tolist()

    arduino = (
        "#include <iostream>\nstruct { void begin(int) {} void println(const char *s) { std::cout << s; } } Serial;"
    )
    (tmp_path / "sketch.cpp").write_text(f"{arduino}\n{sketch}\nint main() {{ setup(), loop(); }}\n")
    call("gcc", "-c", source, cwd=tmp_path)
    call(need("g++"), "-std=c++11", *STRICT[1:], "sketch.cpp", "clothes.o", "-o", "sketch", cwd=tmp_path)
    assert call(tmp_path / "sketch").decode() == model.predict_labels(np.zeros((1, 6)))[0]

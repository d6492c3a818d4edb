"""`workbench export`."""

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.training import tasks
from workbench._cli import main

FRAME = pd.DataFrame(tasks.X[:, :4], columns=[*"abcd"]).assign(line=np.where(tasks.X[:, 4] > 0, "Nord", "Süd"))


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = tasks.trained("classes", data=wb.Dataset.from_frame(FRAME.assign(y=tasks.LABELS["classes"]), "y"))
    x = run.network.encoder(FRAME)
    for name, saved in {"run": run, "network": run.network, "quantized": run.network.quantize(x)}.items():
        saved.save(name)
    np.save("x.npy", x)
    np.savez("x.npz", x=x)
    FRAME.iloc[:, ::-1].astype(dict.fromkeys("abcd", float)).to_csv(
        "x.csv", sep=";", decimal=",", index=False, encoding="utf-16"
    )
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", ["quantized", "network --samples x.npy", "run --samples x.npz", "run --samples x.csv"]
)
def test_it_writes_the_c_that_python_would(run, words, tmp_path, capsys):
    flash = run.network.footprint()["flash_bytes"]
    assert main(["export", *words.split(), "-o", "new/c", "--name", "pump", "--flash-bytes", str(flash)]) == 0
    for expected in run.network.quantize(FRAME).to_c("expected", "pump"):
        assert (tmp_path / "new/c" / expected.name).read_bytes() == expected.read_bytes()
    assert f"takes {flash:,} of {flash:,} bytes of flash" in capsys.readouterr().out


@pytest.mark.parametrize(("words", "kind"), [("network", "float32"), ("network --samples x.npy", "int8")])
def test_a_name_that_ends_in_onnx_gives_onnx(run, words, kind, capsys):
    onnx = pytest.importorskip("onnx")
    assert main(["export", *words.split(), "--output", "out/model.onnx"]) == 0
    operators = {node.op_type for node in onnx.load("out/model.onnx").graph.node}
    assert ("DequantizeLinear" in operators) == (kind == "int8")
    assert capsys.readouterr().out.endswith(f"in {kind}.\n")


def test_a_model_that_does_not_fit_fails_the_build_and_writes_nothing(run, tmp_path, capsys):
    ram = run.network.footprint()["ram_bytes"]
    assert main(["export", "quantized", "-o", "c", "--ram-bytes", str(ram - 3), "--instructions", "1_000_000"]) == 3
    assert capsys.readouterr().err == "workbench export: the model is over its budget by 3 bytes of RAM\n"
    assert not (tmp_path / "c").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("network", "holds a float network; to quantize it, give --samples FILE"),
        ("missing", "missing"),
        ("x.npy", "is not a pruning-workbench file"),
        ("network --samples none.npy", "none.npy"),
        ("network --samples wrong.npy", "must have shape (batch, 6)"),
        ("network --samples text.npy", "must be a .npy file of numbers"),
        ("network --samples lacking.csv", "the input 'line' is not among the columns"),
        ("quantized --name 2fast", "must be a C identifier"),
        ("quantized --flash-bytes 0", "must be at least 1"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(run, words, message, tmp_path, capsys):
    np.save("wrong.npy", np.zeros((5, 4)))
    (tmp_path / "text.npy").write_text("1, 2, 3")
    FRAME.drop(columns="line").to_csv("lacking.csv", index=False)
    assert main(["export", *words.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.glob("*.[ch]"))


def test_an_unfinished_run_does_not_replace_finished_firmware(run, capsys, tmp_path):
    run.save("finished")
    assert main(["export", "finished", "--samples", "x.npy"]) == 0
    firmware = (tmp_path / "model.c").read_bytes()
    run.experiment.run(progress=False, until_step=7, checkpoint="run")
    assert main(["export", "run", "--samples", "x.npy"]) == 1
    assert "a run that stopped at step 7 of 80" in capsys.readouterr().err
    assert (tmp_path / "model.c").read_bytes() == firmware
    wb.load_run("run").network.save("as-it-stands")
    assert main(["export", "as-it-stands", "--samples", "x.npy"]) == 0
    assert (tmp_path / "model.c").read_bytes() != firmware


@pytest.mark.filterwarnings("default::UserWarning")
def test_an_unknown_category_in_the_samples_gets_a_plain_warning(run, capsys):
    FRAME.replace("Süd", "Ost").to_csv("other.csv", index=False)
    assert main(["export", "run", "--samples", "other.csv"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Warning: Column 'line'")
    assert "Ost" in line

"""Containers, Windows and Arm, as far as each can be played on any machine."""

import os
import sys
import tempfile
import time
from importlib import metadata
from pathlib import Path

import pytest
from llvmlite import binding, ir

import workbench as wb
from tests.training import cases
from workbench import _extras, _memory, nn
from workbench._kernels.runtime import cache, memory


@pytest.mark.parametrize(
    ("name", "limit", "is_limited"),
    [
        ("memory.max", 2**28, True),
        ("memory.max", "max", False),
        ("memory/memory.limit_in_bytes", 2**28, True),
        ("memory/memory.limit_in_bytes", 2**63 - 4096, False),
    ],
)
def test_a_containers_memory_limit(tmp_path, monkeypatch, name, limit, is_limited):
    monkeypatch.setattr(_memory, "_CGROUPS", tmp_path)
    machine = _memory.total_bytes()
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text(f"{limit}\n")
    assert _memory.total_bytes() == (limit if is_limited else machine)


@pytest.mark.slow
@pytest.mark.parametrize(("asked", "threads"), [({}, 1), ({"NUMBA_NUM_THREADS": "333"}, 333)])
def test_a_cpu_quota_caps_the_threads_unless_the_user_asks_for_more(asked, threads):
    quota = {"LOKY_MAX_CPU_COUNT": "1"}  # joblib takes the least of this, the affinity and the cgroup's quota
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_NUM_THREADS"} | quota | asked
    script = "from workbench._kernels.runtime.threads import thread_count; print(thread_count())"
    assert int(cases.output_of(script, env=environment)) == threads


@pytest.mark.parametrize("busy_for", [3, 1000])
def test_saving_waits_a_moment_for_a_file_that_is_open_elsewhere(tmp_path, monkeypatch, busy_for):
    def replace(source, target):
        if len(pauses) < busy_for:
            raise PermissionError(13, "Access is denied")
        os.replace(source, target)

    pauses, network = [], nn.Sequential([nn.ReLU()]).build((3,))
    nn.Sequential([nn.Tanh()]).build((3,)).save(tmp_path / "network")
    earlier = (tmp_path / "network").read_bytes()
    monkeypatch.setattr(time, "sleep", pauses.append)
    monkeypatch.setattr(Path, "replace", replace)
    if busy_for == 3:
        network.save(tmp_path / "network")
        assert list(wb.load_network(tmp_path / "network").params) == ["relu_1"]
    else:
        with pytest.raises(PermissionError, match="any earlier file is as it was"):
            network.save(tmp_path / "network")
        assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]
    assert 0 < sum(pauses) < 2


@pytest.fixture
def no_folder_takes_files(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Access is denied")

    monkeypatch.setattr(Path, "touch", refuse)
    for name in ("TemporaryFile", "NamedTemporaryFile"):
        monkeypatch.setattr(tempfile, name, lambda **_: pytest.fail("on Windows this would try names for hours"))


def test_a_folder_that_cannot_be_written_to_is_tried_once(tmp_path, no_folder_takes_files):
    with pytest.raises(ValueError, match="must be a folder that can be written to"):
        wb.sweep(cases.experiment(), {"dense": None}, directory=tmp_path)
    with pytest.raises(OSError, match="Access is denied"):
        wb.datasets.fashion_mnist(full=True, directory=tmp_path)
    with pytest.raises(RuntimeError, match="no locator"):
        cache.KernelCache(cases.scrambled)


@pytest.mark.parametrize(("is_arm", "call"), [(True, '"llvm.aarch64.isb"(i32 15)'), (False, '"llvm.x86.sse2.pause"()')])
def test_a_waiting_loop_tells_the_processor_so(monkeypatch, is_arm, call):
    monkeypatch.setattr(memory, "IS_ARM64", is_arm)
    monkeypatch.setattr(memory, "IS_X86", not is_arm)
    module = ir.Module()
    builder = ir.IRBuilder(ir.Function(module, ir.FunctionType(ir.VoidType(), []), "wait").append_basic_block())
    memory.emit_pause(builder)
    builder.ret_void()
    binding.parse_assembly(str(module)).verify()
    assert call in str(module)


@pytest.mark.parametrize(
    ("shell", "pip", "command"),
    [
        (object(), True, "%pip install"),
        (None, True, f'"{sys.executable}" -m pip install'),
        (object(), False, f'!uv pip install --python "{sys.executable}"'),
    ],
    ids=["notebook", "script", "no pip"],
)
def test_the_advice_for_a_missing_extra_needs_no_checkout(monkeypatch, shell, pip, command):
    monkeypatch.setattr(_extras, "running_shell", lambda: shell)
    installed = {"pip": [object()] * pip, "pruning-workbench": [metadata.distribution("pruning-workbench")]}
    monkeypatch.setattr(metadata, "distributions", lambda name: installed[name])
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ImportError) as caught:
        _extras.require("distributed", "dask")
    assert str(caught.value).partition("run: ")[2].startswith(f'{command} "dask[distributed]>=')
    assert str(caught.value).count(">=") == 1


def test_the_advice_for_pytorch_gives_its_cpu_build(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r'install its CPU build, run: .*"torch>=\S+" --index-url https://\S+/cpu$'):
        _extras.require("torch", "torch")

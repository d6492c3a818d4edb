import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

from workbench import _cli

COMMAND = [sys.executable, "-m", "workbench"]
FIRST = "01-tune-a-schedule.ipynb"


@pytest.mark.slow
def test_the_demo_trains_and_prunes(tmp_path):
    output = subprocess.check_output([*COMMAND, "demo"], cwd=tmp_path, text=True)
    assert re.findall(r"^ +(\d+)/10 ", output, re.MULTILINE) == [str(number) for number in range(1, 11)]
    assert "13,310 of 266,200 weights are left." in output
    assert 80 < float(re.search(r"Validation accuracy: ([\d.]+)%", output)[1]) < 90
    assert "\x1b" not in output
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("words", [[], ["train"], ["demo", "--fast"]])
def test_a_wrong_command_gets_the_usage(words, capsys):
    with pytest.raises(SystemExit, match="2"):
        _cli.main(words)
    assert "usage: workbench" in capsys.readouterr().err


@pytest.mark.slow
def test_a_file_in_place_of_the_folder_is_refused(tmp_path, capsys):
    pytest.importorskip("jupyterlab")
    (tmp_path / "notes").write_text("mine")
    assert _cli.main(["lab", str(tmp_path / "notes")]) == 1
    assert "must be a folder" in capsys.readouterr().err


def test_without_jupyterlab_it_says_how_to_install_it(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "jupyterlab.labapp", None)
    assert _cli.main(["lab", str(tmp_path / "folder")]) == 1
    assert re.search(r'pip install .*"jupyterlab>=', capsys.readouterr().err)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("line", "directory", "options"),
    [
        ("", "workbench-notebooks", ""),
        ("here --port 9000", "here", "--port 9000"),
        ("--port 9000", "workbench-notebooks", "--port 9000"),
        ("--port 9000 here", "here", "--port 9000"),
        ("--port=9000 here", "here", "--port=9000"),
        ("--no-browser here", "here", "--no-browser"),
    ],
)
def test_an_options_value_is_not_taken_for_the_folder(line, directory, options):
    assert _cli.split_directory(line.split(), {"no-browser"}) == (Path(directory), options.split())


@pytest.mark.parametrize("given", [["--ip", "::1"], ["--ip=::1"], ["--ServerApp.ip=::1"]])
def test_the_users_option_replaces_ours(given):
    assert "--ip=127.0.0.1" in _cli.lab_options(Path(FIRST), [])
    options = _cli.lab_options(Path(FIRST), given)
    assert "--ip=127.0.0.1" not in options
    assert options[-len(given) :] == given


@pytest.mark.slow
def test_lab_serves_the_first_notebook_on_loopback_behind_a_token_and_warms_up_until_ctrl_c(tmp_path):
    pytest.importorskip("jupyterlab")
    env = {name: value for name, value in os.environ.items() if not name.startswith("JUPYTER")}
    env |= {f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "DATA", "RUNTIME")}
    env["NUMBA_CACHE_DIR"] = str(tmp_path / "kernels")  # So the warm-up has far more to do than this test waits for.
    command = [*COMMAND, "lab", "--no-browser", "my notebooks", "--port", "0", "-y"]
    log = tmp_path / "log"
    with log.open("w") as file, subprocess.Popen(command, cwd=tmp_path, env=env, stdout=file, stderr=file) as server:
        try:
            address, page, token = wait_for_link(log, server)
            assert page == f"/lab/tree/{FIRST}"
            fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
            with fetch(f"{address}/api/contents/{FIRST}?content=0&token={token}", timeout=60) as answer:
                assert json.load(answer)["type"] == "notebook"
            with pytest.raises(urllib.error.HTTPError, match="403") as refusal:
                fetch(f"{address}/api/contents/{FIRST}", timeout=60)
            refusal.value.close()
            (warm_up,) = (it for it in psutil.Process(server.pid).children() if "workbench._warm_up" in it.cmdline())
            assert warm_up.nice() == 19
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 0
        finally:
            server.terminate()
    assert not warm_up.is_running()
    assert (tmp_path / "my notebooks" / FIRST).is_file()


def is_listening(port):
    """Jupyter prints its link a moment before it opens the port."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def wait_for_link(log, server):
    for _ in range(1200):
        link = re.search(r"(http://127\.0\.0\.1:\d+)(/\S*)\?token=(\w+)\s", log.read_text())
        if link and is_listening(int(link[1].rpartition(":")[2])):
            return link.groups()
        assert server.poll() is None, log.read_text()
        time.sleep(0.1)
    pytest.fail(f"JupyterLab printed no link:\n{log.read_text()}")

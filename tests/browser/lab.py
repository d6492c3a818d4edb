"""A real JupyterLab and Notebook 7 on loopback and a real Chromium, for tests and benchmarks.

with jupyter_lab(folder) as lab:
    notebook = lab.open(["import workbench as wb", ...])
    notebook.run_all()
    notebook.page.get_by_text(...)
"""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time

TIMEOUT_SECONDS = 240  # A first run compiles kernels, perhaps on a busy machine.

_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}
_PANEL = "window.jupyterapp.shell.currentWidget"
_EVALUATE = f"""async expression => {{
    const kernel = {_PANEL}.sessionContext.session.kernel;
    const reply = await kernel.requestExecute({{code: "", silent: true, user_expressions: {{expression}}}}).done;
    return reply.content.user_expressions.expression;
}}"""
_AWAIT_LAST_DRAWING = """
while tuner._state.queue.busy:
    __import__("time").sleep(0.01)
with tuner._state.lock:
    pass
"""
# One drawing is many messages, and the page shows each half-drawn state between them. The kernel's reply follows the
# last of them. bqplot then lays a chart out 300 ms after its size has changed.
SETTLE = f"""async () => {{
    const kernel = {_PANEL}.sessionContext.session.kernel;
    const reply = await kernel.requestExecute({{code: {json.dumps(_AWAIT_LAST_DRAWING)}, silent: true}}).done;
    if (reply.content.status != "ok") throw new Error(reply.content.evalue);
    const frame = () => new Promise(done => requestAnimationFrame(() => setTimeout(done)));
    let changed = true;
    const observer = new MutationObserver(() => changed = true);
    for (const panel of document.querySelectorAll(".wb-panel"))
        observer.observe(panel, {{subtree: true, childList: true, attributes: true, characterData: true}});
    while (changed) {{
        changed = false;
        await frame();
        await new Promise(done => setTimeout(done, 400));
        await frame();
    }}
    observer.disconnect();
}}"""


def find_chromium():
    """The path of Chromium or Chrome, or None."""
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


class Notebook:
    """One notebook with its own kernel, alone in a browser page."""

    def __init__(self, page, path, on_close):
        self.page, self._path, self._on_close = page, path, on_close
        self.script_errors = []
        page.on("pageerror", lambda error: self.script_errors.append(str(error)))

    def command(self, name, **arguments):
        self.page.evaluate("async ([n, a]) => { await window.jupyterapp.commands.execute(n, a) }", [name, arguments])

    def run_all(self):
        """Run every cell, and fail with the traceback if one raises."""
        self.command("notebook:run-all-cells")
        errors = self.page.evaluate(
            f"{_PANEL}.model.toJSON().cells.flatMap(c => c.outputs ?? []).filter(o => o.output_type == 'error')"
        )
        assert not errors, "\n".join(errors[0]["traceback"])

    def start(self, code):
        """Run code in the kernel, and return without waiting for it to end."""
        self.page.evaluate(f"code => {{ {_PANEL}.sessionContext.session.kernel.requestExecute({{code}}) }}", code)

    def evaluate(self, expression):
        """The value of a Python expression in the notebook's kernel, by way of JSON."""
        reply = self.page.evaluate(_EVALUATE, f"__import__('json').dumps({expression}).encode().hex()")
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return json.loads(bytes.fromhex(reply["data"]["text/plain"].strip("'")))

    def wait_until(self, expression):
        """Wait until a Python expression is true in the kernel."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self.evaluate(f"bool({expression})"):
            assert time.monotonic() < deadline, f"never became true: {expression}"
            self.page.wait_for_timeout(100)

    def settle(self):
        """Wait until the notebook's `tuner` has nothing left to do, and the page has drawn all of it."""
        self.page.evaluate(SETTLE)

    def save(self):
        """Save the notebook, and give it as nbformat reads it."""
        import nbformat

        self.page.evaluate(f"{_PANEL}.context.save()")
        return nbformat.read(self._path, as_version=4)

    def export(self):
        """Save the notebook, and give what File > Save and Export > HTML makes of it, with Sanitize ticked."""
        self.save()
        address = f"/nbconvert/html/{self._path.name}?sanitize_html=true"
        return self.page.evaluate("async address => (await fetch(address)).text()", address)

    def reload(self):
        """Reload the page, and drop whatever is not saved."""
        self.page.evaluate(f"{_PANEL}.model.dirty = false")
        self.page.reload()

    def restart(self):
        """Restart the kernel, as its menu does once the user has confirmed."""
        self.page.evaluate(f"{_PANEL}.sessionContext.restartKernel()")

    def set_theme(self, name):
        """Switch to the "Light" or the "Dark" theme."""
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.wait_for_selector(f"body[data-jp-theme-name='JupyterLab {name}']", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")

    def drag(self, locator, right=0, down=0, steps=6):
        """Drag an element by so many pixels, and let go."""
        locator.scroll_into_view_if_needed()
        box = locator.bounding_box()
        x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
        self.page.mouse.move(x, y)
        self.page.mouse.down()
        self.page.mouse.move(x + right, y + down, steps=steps)
        self.page.mouse.up()

    def shut_down(self):
        self.page.evaluate(f"{_PANEL}.sessionContext.shutdown()")

    def close(self):
        self.shut_down()
        self.page.evaluate(f"{_PANEL}.dispose()")
        self._on_close(self.page)


class Lab:
    """A running JupyterLab, and a browser to open notebooks in."""

    def __init__(self, folder, url, token, browser):
        self.folder, self._url, self._token, self._browser = folder, url, token, browser
        self._numbers = itertools.count(1)
        self._free_pages = []  # Loading JupyterLab takes longer than most tests.

    def write(self, cells):
        """Make a new notebook of these cells, each code or as nbformat has it, and give its name."""
        import nbformat

        name = f"notebook-{next(self._numbers)}"
        cells = [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]
        document = nbformat.v4.new_notebook(cells=cells)
        document.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(document, self.folder / f"{name}.ipynb")
        return name

    @contextlib.contextmanager
    def showing(self, html):
        """A browser page with this content. It fetches nothing that the content links to."""
        with contextlib.closing(self._browser.new_page()) as page:
            page.route("**/*", lambda route: route.abort())
            page.set_content(html)
            yield page

    def in_notebook_7(self, cells):
        """The address of a new notebook in that front end."""
        return f"{self._url}notebooks/{self.write(cells)}.ipynb?token={self._token}"

    def open(self, cells, *, width=1280, height=1400):
        """Open a new notebook in JupyterLab, and wait for its fresh kernel."""
        name = self.write(cells)
        page = self._free_pages.pop() if self._free_pages else self._browser.new_page()
        page.set_viewport_size({"width": width, "height": height})
        page.set_default_timeout(TIMEOUT_SECONDS * 1000)
        notebook = Notebook(page, self.folder / f"{name}.ipynb", self._free_pages.append)
        if page.url.startswith(self._url):
            page.evaluate("path => { window.jupyterapp.commands.execute('docmanager:open', {path}) }", f"{name}.ipynb")
        else:
            page.goto(f"{self._url}lab/workspaces/{name}/tree/{name}.ipynb?token={self._token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'", polling=100
        )
        page.wait_for_selector("#jupyterlab-splash", state="detached")
        page.evaluate("window.jupyterapp.shell.collapseLeft()")
        return notebook


@contextlib.contextmanager
def jupyter_lab(folder, variables=()):
    """Start JupyterLab and Chromium with all their files in `folder`, and end both afterwards."""
    from playwright.sync_api import sync_playwright

    notebooks, token = folder / "notebooks", secrets.token_hex(16)
    notebooks.mkdir()
    for plugin, settings in _SETTINGS.items():
        path = folder / "settings" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    environment = os.environ | {
        **dict(variables),
        "JUPYTER_TOKEN": token,
        "JUPYTER_CONFIG_DIR": str(folder / "config"),
        "JUPYTER_DATA_DIR": str(folder / "data"),
        "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
        "JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
        "IPYTHONDIR": str(folder / "ipython"),
    }
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    command += ["--expose-app-in-browser", "--LabApp.extension_manager=readonly", "--ServerApp.terminals_enabled=False"]
    command += ["--JupyterNotebookApp.expose_app_in_browser=True"]
    log = folder / "server.log"
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=notebooks, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        url = _wait_for_url(server, folder / "runtime", log)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=find_chromium())
            yield Lab(notebooks, url, token, browser)
            browser.close()
    finally:
        server.terminate()
        try:
            server.wait(30)
        except subprocess.TimeoutExpired:
            server.kill()
            server.wait()


def _wait_for_url(server, runtime, log):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        for path in runtime.glob("jpserver-*.json"):
            # The file is written a moment before the port opens.
            with contextlib.suppress(json.JSONDecodeError, ConnectionRefusedError):
                about = json.loads(path.read_text())
                socket.create_connection(("127.0.0.1", about["port"])).close()
                return about["url"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")

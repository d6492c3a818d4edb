"""The system's Firefox, by Mozilla's own driver. Playwright can drive only a build of its own."""

import contextlib
import json
import shutil
import socket
import time
import warnings

import pytest

from tests.browser.lab import SETTLE, TIMEOUT_SECONDS


class Firefox:
    def __init__(self, driver):
        self._driver = driver

    def evaluate(self, expression):
        return self._driver.execute_script(f"return {expression}", sandbox=None)

    def wait_until(self, expression):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not self.evaluate(f"Boolean({expression})"):
            assert time.monotonic() < deadline, f"never became true: {expression}"
            time.sleep(0.1)

    def wait_for(self, selector, pattern=""):
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        self.wait_until(f"{found}.some(it => new RegExp({json.dumps(pattern)}).test(it.textContent))")

    def settle(self):
        self.evaluate(f"({SETTLE})()")

    def open(self, url):
        self._driver.navigate(url)
        self.wait_until("window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'")

    def run_all(self):
        self.evaluate("window.jupyterapp.commands.execute('notebook:run-all-cells') && null")

    def _find(self, selector):
        self.wait_for(selector)
        return self._driver.find_element("css selector", selector)

    def click(self, selector):
        self._find(selector).click()

    def type_into(self, selector, text):
        control, enter, field = "\ue009", "\ue007", self._find(selector)  # WebDriver's codes for these keys
        field.send_keys(f"{control}a")
        field.send_keys(f"{text}{enter}")


@contextlib.contextmanager
def firefox(folder):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The driver uses what Python has deprecated, and leaves files open.
        marionette = pytest.importorskip("marionette_driver.marionette")
        if (program := shutil.which("firefox") or shutil.which("firefox-esr")) is None:
            pytest.skip("needs firefox on PATH")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        options = {"headless": True, "workspace": str(folder), "gecko_log": str(folder / "firefox.log")}
        driver = marionette.Marionette(bin=program, port=port, app="fxdesktop", **options)
        try:
            driver.start_session()
            driver.timeout.script = TIMEOUT_SECONDS
            driver.set_window_rect(width=1280, height=1400)
            yield Firefox(driver)
        finally:
            profiles = driver.instance.profile, driver.instance.runner.profile
            driver.cleanup()
            for profile in profiles:
                profile.restore = False  # Or it is cleaned up again while Python shuts down, and fails.

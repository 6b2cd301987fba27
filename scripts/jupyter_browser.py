"""A real Jupyter server and Chromium, for the browser tests and the screenshot."""

from __future__ import annotations

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Locator, Page, sync_playwright

PATIENCE_SECONDS = 120
_SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/apputils-extension/themes": {"adaptive-theme": True},
}


def find_chromium() -> str | None:
    """The browser named by `CHROMIUM`, or else the first one on the path."""
    names = (os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome")
    return next(filter(None, (shutil.which(name) for name in names if name)), None)


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium())
        try:
            yield browser
        finally:
            browser.close()


@dataclass(frozen=True)
class Server:
    root: Path
    url: str
    token: str


@contextmanager
def jupyter_server(root: Path) -> Iterator[Server]:
    """Serves JupyterLab and Notebook on loopback, apart from the user's own settings."""
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        for name, values in _SETTINGS.items():
            path = home / "JUPYTERLAB_SETTINGS_DIR" / f"{name}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(values))
        names = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
        names += ["JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
        token = secrets.token_hex()
        environment = {name: str(home / name) for name in names} | {"JUPYTER_TOKEN": token}
        command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"]
        command += ["--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
        command += ["--JupyterNotebookApp.expose_app_in_browser=True"]
        log = home / "server.log"
        with log.open("w") as stream:
            process = subprocess.Popen(
                command, cwd=root, env=os.environ | environment, stdout=stream, stderr=stream
            )
        try:
            yield Server(root, _url_once_up(process, home / "JUPYTER_RUNTIME_DIR", log), token)
        finally:
            process.terminate()
            process.wait(PATIENCE_SECONDS)


def _url_once_up(process: subprocess.Popen[bytes], runtime: Path, log: Path) -> str:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if "is running at" in log.read_text():
            return json.loads(next(runtime.glob("jpserver-*.json")).read_text())["url"]
        time.sleep(0.1)
    raise RuntimeError(f"The Jupyter server did not start:\n{log.read_text()}")


class Notebook:
    """A notebook that is open in a page of its own."""

    def __init__(
        self, browser: Browser, server: Server, name: str, app: str = "lab", **options: Any
    ) -> None:
        options.setdefault("viewport", {"width": 1200, "height": 1400})
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        context.set_default_timeout(PATIENCE_SECONDS * 1000)
        self.page: Page = context.new_page()
        self.requests: list[str] = []
        self.page.on("request", lambda request: self.requests.append(request.url))
        route = f"lab/workspaces/{secrets.token_hex(4)}/tree" if app == "lab" else "notebooks"
        self._url = f"{server.url}{route}/{name}?token={server.token}"
        self._app = app
        self.load()

    def load(self) -> None:
        """Opens or reloads the page, and waits for the kernel."""
        self.page.goto(self._url)
        self.wait_until_idle()
        if self._app == "lab":
            self.page.evaluate("jupyterapp.shell.collapseLeft()")

    def wait_until_idle(self) -> None:
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
        )

    def command(self, name: str) -> None:
        """Runs a JupyterLab command, such as `notebook:run-all-cells`, to its end."""
        self.page.evaluate("async name => { await jupyterapp.commands.execute(name) }", name)

    def run(self, index: int) -> None:
        """Runs one cell. After a click on it, a late focus event could make another one active."""
        script = """async index => {
            const notebook = jupyterapp.shell.currentWidget.content;
            notebook.deselectAll();
            notebook.activeCellIndex = index;
            await jupyterapp.commands.execute("notebook:run-cell");
        }"""
        self.page.evaluate(script, index)

    def restart(self) -> None:
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self.wait_until_idle()

    def cell(self, index: int) -> Locator:
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def close(self) -> None:
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
        self.page.context.close()

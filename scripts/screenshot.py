"""Runs the tour in JupyterLab and takes the README's picture of its failing cell.

Usage: python -m scripts.screenshot [--theme dark] [--width 700] [--applied] [FILE]
"""

from __future__ import annotations

import argparse
import shutil
import tempfile
from pathlib import Path

from scripts.jupyter_browser import Notebook, chromium, jupyter_server

REPOSITORY = Path(__file__).resolve().parents[1]
FAILING_CELL = 2
"""Among the code cells, from 0."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=REPOSITORY / "docs/report.png")
    parser.add_argument("--theme", choices=["light", "dark"], default="light")
    parser.add_argument("--width", type=int, default=1150, help="of the window, in pixels")
    parser.add_argument("--applied", action="store_true", help="after a click on Apply")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # A copy, because JupyterLab saves what it runs.
        shutil.copy(REPOSITORY / "notebooks/tour.ipynb", folder)
        with jupyter_server(Path(folder)) as server, chromium() as browser:
            notebook = Notebook(
                browser,
                server,
                "tour.ipynb",
                viewport={"width": arguments.width, "height": 1600},
                color_scheme=arguments.theme,
                device_scale_factor=1.5,
            )
            cell = notebook.page.locator(".jp-Cell.jp-CodeCell").nth(FAILING_CELL)
            notebook.command("notebook:clear-all-cell-outputs")
            cell.locator(".cm-content").click()
            notebook.command("notebook:run-all-above")
            notebook.command("notebook:run-cell")
            cell.locator(".ipi-trace").wait_for()
            if arguments.applied:
                cell.get_by_role("button", name="Apply").first.click()
                cell.get_by_role("button", name="Undo").wait_for()
            cell.screenshot(path=arguments.file)
            notebook.close()


if __name__ == "__main__":
    main()

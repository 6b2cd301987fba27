import os
import shutil
from pathlib import Path

import nbformat
import pytest

REPOSITORY = Path(__file__).parents[2]


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def jupyter():
    try:
        from scripts import jupyter_browser
    except ImportError as error:
        unavailable(f"The browser tests need Playwright: {error}")
    if not jupyter_browser.find_chromium():
        unavailable("The browser tests need Chromium on PATH, or its path in CHROMIUM.")
    return jupyter_browser


@pytest.fixture(scope="session")
def server(jupyter, tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    shutil.copytree(REPOSITORY / "notebooks", root, dirs_exist_ok=True)
    shutil.copy(REPOSITORY / "tests/display/sample_reports.py", root)
    with jupyter.jupyter_server(root) as server:
        yield server


@pytest.fixture(scope="module")
def open_notebook(jupyter, server):
    """Opens a stored notebook, or a new one with the given cells."""
    opened = []
    # Per module, because Playwright keeps an event loop running, which other tests would meet.
    with jupyter.chromium() as browser:

        def open_notebook(name, cells=None, **options):
            if cells:
                kernel = {"name": "python3", "display_name": "Python 3"}
                notebook = nbformat.v4.new_notebook(
                    cells=[nbformat.v4.new_code_cell(source) for source in cells],
                    metadata={"kernelspec": kernel},
                )
                nbformat.write(notebook, server.root / name)
            opened.append(jupyter.Notebook(browser, server, name, **options))
            return opened[-1]

        yield open_notebook
        for notebook in opened:
            notebook.close()


@pytest.fixture(scope="session")
def expect(jupyter):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect

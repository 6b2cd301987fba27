"""Runs the demo notebooks and stores them with outputs that suit a static viewer.

Usage: python scripts/refresh_notebooks.py [NOTEBOOK ...]
"""

from __future__ import annotations

import json
import sys
import sysconfig
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).resolve().parents[1] / "notebooks"
SHORT_PATHS = {sysconfig.get_path("purelib"): "…/site-packages", NOTEBOOKS.parent: "…/ipy_inplace"}
WIDGET = "application/vnd.jupyter.widget-view+json"


def refresh(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(
        notebook,
        resources={"metadata": {"path": path.parent}},
        record_timing=False,
        store_widget_state=False,
    ).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            # With its model gone, a widget would show an error instead of its plain rows.
            output.get("data", {}).pop(WIDGET, None)
    text = nbformat.writes(notebook)
    for folder, short in SHORT_PATHS.items():
        text = text.replace(json.dumps(str(folder), ensure_ascii=False)[1:-1], short)
    path.write_text(f"{text}\n", encoding="utf-8")


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(map(str, NOTEBOOKS.glob("*.ipynb"))):
        print(name)
        refresh(Path(name).resolve())

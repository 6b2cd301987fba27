"""What a report leaves in a saved notebook holds no line that it does not show."""

import base64
import json
import zlib

import pytest

from ipy_inplace.core.records import Edit
from ipy_inplace.display.diff import printable_diff
from ipy_inplace.display.html import render_html
from ipy_inplace.display.payload import pack

KEY = "API_KEY = 'made-up-key'\n"
NET = """class Net(nn.Module):
    def forward(self, x):
        h = x.sigmoid()
        h += 1
        return h
"""
MAKE = "model, x = Net(), torch.randn(4, requires_grad=True)"
STEP = "model(x).sum().backward()"


def saved(report):
    table = zlib.decompress(pack(report, report.events)).decode()
    pages = render_html(report), render_html(report, widget="rich", report_id="r")
    return "\n".join([table, *pages, report.to_markdown(), str(report)])


@pytest.mark.parametrize("where", ["file", "cell"])
def test_a_line_far_from_every_site_is_left_out(shell, tmp_path, where):
    text = f"from torch import nn\n{KEY}" + "pass\n" * 40 + f"near = 1\n{NET}"
    (tmp_path / "net.py").write_text(text)
    shell.run("from net import Net" if where == "file" else text, MAKE, STEP)
    assert shell.report.fixes
    assert "near = 1" in saved(shell.report)
    assert "made-up-key" not in saved(shell.report)


def test_a_line_that_was_deleted_from_its_cell_is_left_out(shell):
    for text, cell_id in [(KEY + NET, "net"), (MAKE, "make"), (NET, "net"), (STEP, "step")]:
        shell.ipython.run_cell(text, store_history=True, cell_id=cell_id)
    assert shell.report.fixes[0].edits[0].older
    everything = saved(shell.report) + json.dumps(shell.report.to_dict())
    assert "h = x.sigmoid()" in everything
    assert "made-up-key" not in everything


def test_the_binary_form_of_a_diff_holds_only_the_change():
    original = KEY + "pass\n" * 40 + "x += 1  # größer\n"
    source = original.replace("x += 1", "x = x + 1")
    edit = Edit(file="a.py", original=original, source=source, encoding="latin-1")
    rows = printable_diff(edit, "a.py").partition("GIT binary patch\n")[2].splitlines()[1:]
    content = zlib.decompress(b"".join(base64.b85decode(row[1:]) for row in rows if row))
    assert b"x = x + 1" in content
    assert b"made-up-key" not in content

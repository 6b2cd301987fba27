"""Run a cell in which `# culprit` marks the line to blame."""

import textwrap

from shells import place

MODEL = """
import numpy as np
import torch.nn.functional as F
body, head = nn.Linear(4, 6), nn.Linear(6, 1)
opt = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.05)
x, y = torch.randn(8, 4), torch.randn(8, 1)
def train(loss_of, steps=3):
    for _ in range(steps):
        opt.zero_grad()
        loss_of().backward()
        opt.step()
"""


def run(shell, code, header="%%gradcheck\n"):
    """The marked places. `body`, `head`, `opt`, `x`, `y` and `train` are there."""
    text = header + textwrap.dedent(code).removeprefix("\n")
    shell.run(MODEL)
    cell = shell.ipython.execution_count
    shell.result = shell.run(text)
    return [(cell, n) for n, line in enumerate(text.splitlines(), 1) if "# culprit" in line]


def blamed(shell):
    return [place(finding.culprit) for finding in shell.report.findings]


def added_lines(fix):
    (edit,) = fix.edits
    old = edit.original.splitlines()
    new = (line for line in edit.source.splitlines() if line not in old)
    return [line.partition("  #")[0].strip() for line in new]

"""Reports built by hand, so that the renderers are tested without torch."""

import math
import random
from dataclasses import replace

from ipy_inplace.core.causes import Cut, CutBy, IndexAssignment
from ipy_inplace.core.places import Frame, Site
from ipy_inplace.core.records import (
    Edit,
    Event,
    Finding,
    Fix,
    GradientHistory,
    Link,
    ParameterStep,
    TensorInfo,
)
from ipy_inplace.report import Report

MODEL = """\
class Decoder(nn.Module):
    def forward(self, token, hidden):
        embedded = self.embedding(token)
        return self.head(embedded + hidden)
"""
SAMPLE = """\
def sample(hidden):
    tokens = torch.zeros(4, 9, dtype=torch.long)
    for i in range(8):
        last = tokens[:, i]
        logits = decoder(last, hidden)
        tokens[:, i + 1] = logits.argmax(-1)
    return logits
"""
TRAIN = "loss = sample(hidden).mean()\nloss.backward()\n"
CELLS = {1: MODEL, 2: SAMPLE, 3: TRAIN}
LIBRARY = Frame(
    file="/lib/torch/nn/modules/sparse.py",
    line=192,
    code="return F.embedding(input, self.weight)",
    column=7,
    end_line=192,
    end_column=38,
    function="forward",
    library=True,
)


def numbered(source):
    return dict(enumerate(source.splitlines(), 1))


def site(cell, span, callers=(), inner=(), function=None, source=None, file=None):
    """The site of the first occurrence of `span` in a cell or in `source`."""
    source = source or CELLS[cell]
    start = source.index(span)
    end = start + len(span)
    first, last = source.rfind("\n", 0, start) + 1, source.rfind("\n", 0, end) + 1
    lines = source[first : end + len(source[end:].partition("\n")[0])].split("\n")
    indent = len(lines[0]) - len(lines[0].lstrip())
    fields = {
        "cell": cell,
        "file": file,
        "cell_id": cell and f"cell-{cell}",
        "line": source.count("\n", 0, start) + 1,
        "end_line": source.count("\n", 0, end) + 1,
        "column": start - first,
        "end_column": end - last,
        "indent": indent,
        "code": "\n".join(line[indent:] for line in lines),
        "function": function,
    }
    return Site(**fields, stack=(*callers, Frame(**fields), *inner))


def decoder_report(iterations=8):
    """A token buffer that is written column by column, with four events an iteration."""
    call = site(3, "sample(hidden)").stack
    step = site(2, "decoder(last, hidden)", call, function="sample")
    made = site(2, "torch.zeros(4, 9, dtype=torch.long)", call, function="sample")
    view = site(2, "tokens[:, i]", call, function="sample")
    saved = site(1, "self.embedding(token)", step.stack, [LIBRARY], function="forward")
    head = site(1, "self.head(embedded + hidden)", step.stack, function="forward")
    written = site(2, "tokens[:, i + 1]", call, function="sample")
    needed = site(3, "loss.backward()")
    rows = [("made", "zeros", made, "tokens", 1, None, 0, False)]
    for i in range(iterations):
        rows += [
            ("view", "select", view, "last", 1, i, i, False),
            ("saved", "embedding", saved, "last", 1, i, i, True),
            ("saved", "linear", head, "decoder.head.weight", 2, 0, 0, False),
            ("written", "__setitem__", written, "tokens", 1, i, i + 1, True),
        ]
    rows += [
        ("backward", "backward", needed, "loss", 3, None, None, False),
        ("needed", "EmbeddingBackward0", needed, "last", 1, iterations - 1, iterations, True),
    ]
    finding = Finding(
        cause=IndexAssignment(),
        evidence="reproduced",
        tensor=TensorInfo("tokens", (4, 9), "int64", "cpu"),
        written=written,
        saved=saved,
        needed=needed,
        headline="`tokens[:, i + 1] = …` modifies a tensor that `self.embedding` saved",
        why="`last` is a view of `tokens`. The write goes to another column, but a tensor and its "
        "views share one version counter.",
        page="docs/causes/reused-buffer.md",
        count=iterations,
        links=(Link(view, "select", "last"),),
        node="EmbeddingBackward0",
        write_operation="__setitem__",
        saved_version=iterations - 1,
        found_version=iterations,
        storage=1,
    )
    fixed = SAMPLE.replace("tokens[:, i]\n", "tokens[:, i].clone()\n")
    fix = Fix(
        verdict="verified",
        title="Clone the column that is saved.",
        edits=(Edit(cell=2, source=fixed, original=SAMPLE, cell_id="cell-2"),),
        check="The loss is unchanged, and all 3 gradients equal the reference.",
        rerun=(2, 3),
    )
    return Report(
        findings=(finding,),
        fixes=(fix,),
        notes=("In[3] was re-run on a copy.",),
        events=tuple(Event(step, *row) for step, row in enumerate(rows, 1)),
        sources={f"In[{cell}]": numbered(source) for cell, source in CELLS.items()},
    )


def with_finding(report, **changes):
    return replace(report, findings=(replace(report.findings[0], **changes),))


def history(layers=2, steps=range(1, 21)):
    """Layers that train, and then a parameter in each of the other states."""
    noise = random.Random(0).uniform

    def trained(size):
        return tuple(
            ParameterStep("trains", size * noise(1, 2) / step**0.5, size * noise(1, 2) / 1000)
            for step in steps
        )

    def always(*entry):
        return (ParameterStep(*entry),) * len(steps)

    parameters = {
        f"model.encoder.{layer}.{name}": trained(10 ** (3 * layer / layers - 3))
        for layer in range(layers)
        for name in ("weight", "bias")
    }
    blown = list(trained(1))
    blown[len(steps) // 2] = ParameterStep("non-finite", math.nan, math.inf)
    parameters |= {
        "model.embedding.weight": always("frozen"),
        "model.gate.weight": always("no gradient"),
        "model.gate.bias": always("not moving", 0.0, 0.0),
        "model.head.weight": always("not stepped", 0.123456, None),
        "model.head.bias": tuple(blown),
        "w": (None, ParameterStep("trains", 0.0, math.inf), *trained(1)[2:]),
    }
    return GradientHistory(tuple(steps), steps[-1], parameters)


def cut_report(gradients, lines=40):
    """A cut in an earlier cell, after a trace with the rows of this cell and of an earlier run."""
    where = site(3, "loss.backward()")
    events = [
        Event(step, "written", f"op{step}", where, "w", 1, 999 + step, 1000 + step, False, step < 3)
        for step in range(1, lines + 1)
    ]
    finding = Finding(
        cause=Cut(CutBy.DETACH),
        evidence="observed",
        tensor=TensorInfo("model.gate.weight"),
        culprit=replace(site(1, "self.embedding(token)"), cell=1024, line=120),
        headline="`model.gate.weight` gets no gradient",
    )
    return Report(findings=(finding,), events=tuple(events), gradient_history=gradients)


MARKUP = "<script>window.hacked = 1</script><img src=x onerror='window.hacked = 1'>"


def markup_report():
    """Markup, and a spreadsheet formula, in every place that holds the user's text."""
    source = f"=x; x += 1  # {MARKUP} ``` $a$\n"
    file = "/project/<img src=x onerror=window.hacked=1>.py"
    where = site(None, "x += 1", source=source, file=file, function=MARKUP)
    where = replace(where, stack=where.stack * 2)
    prose = f"`{MARKUP}` and {MARKUP} *plain*"
    report = with_finding(
        decoder_report(),
        headline=prose,
        why=prose,
        unknown=prose,
        saved=where,
        written=where,
        needed=replace(where, cell_id=f'">{MARKUP}'),
        node=MARKUP,
        write_operation=MARKUP,
        tensor=TensorInfo(MARKUP),
    )
    edit = Edit(file=file, original=source, source=source.replace("x += 1", "x = x + 1"))
    return replace(
        report,
        fixes=(Fix(verdict="runs", title=prose, edits=(edit,), check=prose, changes=prose),),
        notes=(prose,),
        advice=prose,
        events=(Event(1, "written", MARKUP, where, "@SUM(1)", 1, 0, 1, True),),
        sources={file: numbered(source)},
    )

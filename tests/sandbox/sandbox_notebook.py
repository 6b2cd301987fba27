"""A namespace whose cells run either for real or on a copy."""

import contextlib
import re
from textwrap import dedent

import pytest

from ipy_inplace.display.wording.endings import because
from ipy_inplace.display.wording.notes import deviation
from ipy_inplace.sandbox.outcomes import RefusedError
from ipy_inplace.sandbox.run import Sandbox

PRELUDE = "import os, sys, time, threading, numpy as np, torch; from torch import nn"


class Notebook:
    def __init__(self, *cells):
        self.namespace = {"__name__": "__main__"}
        self.passes = 0
        self.notes = []
        self._sandbox = None
        for cell in (PRELUDE, *cells):
            self.run(cell)

    def __getitem__(self, expression):
        return eval(expression, self.namespace)

    def run(self, cell):
        self._sandbox = None
        exec(dedent(cell), self.namespace)

    def rerun(self, cell, then="None", seconds=60, allowed=(), **options):
        """Run `cell` on a copy, and return the value that `then` has there."""
        code = compile(f"{dedent(cell)}\nresult = {then}", "<cell>", "exec")
        self.passes = 0

        def job(stage):
            self.passes += 1
            self.namespace["stop"] = stage.control.stop
            if error := stage.attempt(lambda: exec(code, self.namespace)):
                raise error
            self.notes = [*map(deviation, stage.control.deviations)]
            return self.namespace.get("result", "stopped")

        if self._sandbox is None or allowed:
            self._sandbox = Sandbox(self.namespace, allowed)
        return self._sandbox.run(job, seconds=seconds, **options)


@contextlib.contextmanager
def refused(words):
    """Expect a refusal whose sentence in a report has these words."""
    with pytest.raises(RefusedError) as caught:
        yield caught
    assert re.search(words, because(caught.value.reason))

"""Make runs that ask the system for a seed comparable."""

from __future__ import annotations

import contextlib
import os
import random

from ipy_inplace.core.journal import replaced
from ipy_inplace.observe.observer import LiveRun, Observer
from ipy_inplace.sandbox.membership import current


class SameEntropy(Observer[None]):
    """In each run that it watches, `np.random.default_rng()` and its like get the same seeds."""

    def __init__(self) -> None:
        self._seed = os.urandom(16)

    def watch(self, live: LiveRun) -> contextlib.AbstractContextManager[object]:
        stream = random.Random(self._seed)
        return replaced(
            random, "_urandom", lambda n: (stream.randbytes if current() else os.urandom)(n)
        )

"""Switch tracking on for a block of code."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ipy_inplace.observe import hooks
from ipy_inplace.observe.mode import TrackingMode
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.torch_api.modes import push_mode, remove_mode
from ipy_inplace.torch_api.private import MissingInternal


@contextlib.contextmanager
def track(
    tracker: Tracker,
    cell: int | None = None,
    *,
    values: bool = False,
    strict: bool = False,
) -> Iterator[None]:
    """With `values`, also notice changes that torch misses; with `strict`, raise at them."""
    tracker.begin(cell, values, strict)
    tracker.mode = TrackingMode(tracker)
    with contextlib.ExitStack() as undo:
        undo.enter_context(tracker.anomaly.on())
        for hook, feature in (hooks.HOOKS | (hooks.VALUE_HOOKS if values else {})).items():
            try:
                undo.enter_context(hook(tracker))
            except MissingInternal as missing:
                tracker.missing[feature] = str(missing)
        undo.callback(tracker.poller.stop)
        undo.callback(remove_mode, tracker.mode)
        undo.callback(setattr, tracker, "running", False)
        push_mode(tracker.mode)
        tracker.running = True
        yield

"""Make the kernel's other threads pause before they enter whatever a re-run has swapped.

A thread waits before its next step in the user's code, in IPython's shell (as a subshell would) or
in a library. So it never sees a copy, and nothing that it assigns or sets is lost.
"""

from __future__ import annotations

import _imp
import threading
import traceback
from types import FrameType

from ipy_inplace.core.journal import Journal
from ipy_inplace.sandbox.control import WATCHDOG
from ipy_inplace.sandbox.effects.following import Follower
from ipy_inplace.sandbox.membership import current
from ipy_inplace.sandbox.packages import package_of, runs_as_it_is
from ipy_inplace.source.ownership import is_library

_SHELL = "IPython.core.interactiveshell"


def hold_other_threads(journal: Journal, swapped_packages: set[str]) -> None:
    """Hold them until the journal is undone."""
    threads, opened = threading.enumerate(), threading.Lock()
    passing = {threading.get_ident(), *(t.ident for t in threads if t.name == WATCHDOG)}
    kernels = {t.ident for t in threads if hasattr(t, "is_pydev_daemon_thread")}
    kernels.add(threading.main_thread().ident)

    def must_wait(frame: FrameType) -> bool:
        module = frame.f_globals.get("__name__")
        if module == _SHELL or not is_library(frame.f_code.co_filename):
            return True
        # The kernel's threads show the progress, and an import has locks that the re-run may need.
        callers = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
        if threading.get_ident() in kernels or "<frozen importlib._bootstrap>" in callers:
            return package_of(module) in swapped_packages and not _imp.lock_held()
        return True

    def pause(frame: FrameType) -> bool:
        if threading.get_ident() in passing or current() or not _may_be_held(frame):
            return False
        if not must_wait(frame):
            return True
        with opened:
            return False

    journal.enter(opened)
    Follower(passing, _may_be_held, pause, journal).start()


def _may_be_held(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == _SHELL or not runs_as_it_is(frame)

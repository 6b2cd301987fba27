"""Silence what the re-run prints, logs and displays. Other threads are heard as usual."""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import warnings
from typing import Any

from ipy_inplace.core.outcomes import Refusal
from ipy_inplace.sandbox.control import Control

_RUNNERS = ("run_cell", "run_cell_async", "run_line_magic", "run_cell_magic", "system", "getoutput")
# The ways from a widget to the front end.
_CHANNELS = {"comm.base_comm": "BaseComm", "ipykernel.comm.comm": "Comm"}


def mute_output(control: Control) -> None:
    # The streams are patched and not replaced, since handlers and progress bars hold on to them.
    streams = [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]
    streams += [getattr(stream, "buffer", None) for stream in streams]
    for stream in {id(stream): stream for stream in streams if stream is not None}.values():
        with contextlib.suppress(AttributeError):
            control.divert(stream, "write", lambda original, text: len(text))
            control.mute(stream, "writelines", "flush", "close")
    control.mute(logging.Logger, "callHandlers")
    control.mute(logging.Handler, "close")  # `basicConfig(force=True)` closes the real handlers
    control.mute(logging.FileHandler, "close")
    control.mute(logging.StreamHandler, "emit", "flush", "setStream")
    control.mute(warnings, "showwarning")
    control.divert(sys.modules.get("tqdm.utils"), "_screen_shape_windows", lambda *_: (None, None))
    control.mute(sys, "unraisablehook", "displayhook")
    control.mute(threading, "excepthook")
    for module, name in _CHANNELS.items():
        channel = getattr(sys.modules.get(module), name, None)
        control.mute(channel, "open", "send", "close", "on_msg", "on_close")
    # Colab's `drive.mount` and `userdata.get` would wait minutes for the answer to a muted request.
    session = getattr(sys.modules.get("jupyter_client.session"), "Session", None)
    control.forbid(session, "send", refusal=Refusal.FRONT_END)
    ipython: Any = sys.modules.get("IPython")
    if ipython and (shell := ipython.get_ipython()):
        control.mute(shell.display_pub, "publish", "clear_output")
        control.mute(shell, "set_next_input", "showtraceback")
        control.forbid(shell, *_RUNNERS, refusal=Refusal.OTHER_CELL)
        control.forbid(shell.events, "register", "unregister", refusal=Refusal.CHANGE_IPYTHON)
        control.forbid(shell, "enable_gui", "set_custom_exc", refusal=Refusal.CHANGE_IPYTHON)
        control.divert(shell, "ask_exit", lambda original: sys.exit())

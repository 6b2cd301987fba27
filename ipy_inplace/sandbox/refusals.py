"""Decline at effects that cannot be diverted: processes, the network and input."""

from __future__ import annotations

import _thread
import asyncio
import atexit
import builtins
import contextlib
import functools
import getpass
import os
import signal
import socket
import sys
from typing import Any

from ipy_inplace.records import quoted
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.membership import excused
from ipy_inplace.sandbox.owners import is_users

_PROCESS = "it would start another process"
_NETWORK = "it would use the network"
_INPUT = "it would ask for input"

_REFUSED_EVENTS = {
    **dict.fromkeys(("os.fork", "os.forkpty", "_winapi.CreateProcess", "pty.spawn"), _PROCESS),
    **dict.fromkeys(("socket.connect", "socket.bind", "socket.sendto", "socket.sendmsg"), _NETWORK),
    **dict.fromkeys(("socket.getaddrinfo", "socket.gethostbyname"), _NETWORK),
    **dict.fromkeys(("builtins.input", "builtins.breakpoint", "pdb.Pdb"), _INPUT),
    **dict.fromkeys(("os.kill", "os.killpg"), "it would send a signal to a process"),
    "resource.setrlimit": "it would change the limits of this process",
    "webbrowser.open": "it would open a web browser",
}
# The position of the command among the arguments of each event.
_COMMAND_EVENTS = {
    "subprocess.Popen": 1,
    "os.system": 0,
    "os.exec": 1,
    "os.posix_spawn": 1,
    "os.spawn": 2,
    "os.startfile": 0,
}


def refuse_outside_effects(control: Control) -> None:
    for event, reason in _REFUSED_EVENTS.items():
        control.listen(event, functools.partial(_refuse, control, reason))
    for event, position in _COMMAND_EVENTS.items():
        control.listen(event, functools.partial(_refuse_command, control, position))
    control.refuse(builtins, "input", reason=_INPUT)
    control.refuse(getpass, "getpass", reason=_INPUT)
    with contextlib.suppress(AttributeError):
        control.refuse(sys.stdin, "read", "readline", "readlines", reason=_INPUT)
    control.refuse(os, "_exit", "abort", reason="it would end this process")
    control.refuse(_thread, "start_new_thread", reason="it would start a thread with `_thread`")
    control.divert(signal, "signal", lambda original, number, handler: signal.getsignal(number))
    control.divert(signal, "alarm", lambda original, seconds: 0)
    control.divert(signal, "setitimer", lambda original, *args: (0.0, 0.0))
    control.divert(atexit, "register", _register_for_libraries_only)
    control.mute(atexit, "unregister")
    _refuse_open_sockets(control)
    _refuse_running_loops(control)


def refuse_new_processes(control: Control, module: Any) -> None:
    """The `spawn` and `forkserver` methods of multiprocessing raise no audit event."""
    control.refuse(module.BaseProcess, "start", reason=_PROCESS)


def refuse_tls(control: Control, module: Any) -> None:
    control.refuse(module.SSLSocket, "send", "sendall", "write", "read", reason=_NETWORK)


def refuse_zeromq(control: Control, module: Any) -> None:
    control.refuse(module.Socket, "send", reason=_NETWORK)


def _refuse(control: Control, reason: str, *details: object) -> None:
    control.decline(reason)


def _refuse_command(control: Control, position: int, *details: Any) -> None:
    command = details[position]
    text = " ".join(map(os.fsdecode, command if isinstance(command, (list, tuple)) else [command]))
    control.decline(f"it would run {quoted(text if len(text) <= 80 else text[:79] + '…')}")


def _register_for_libraries_only(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A library that the re-run imports stays imported, and needs its exit handler."""
    is_import = sys._getframe(2).f_code.co_name == "<module>"
    is_own = is_users(function) or not sys._getframe(2).f_globals.get("__spec__")
    return original(function, *args, **kwargs) if is_import and not is_own else function


def _refuse_open_sockets(control: Control) -> None:
    """A library may hold a connection open. Only a pair made here, as asyncio does, may be used."""
    pairs: list[socket.socket] = []

    def make_pair(original: Any, *args: Any, **kwargs: Any) -> Any:
        with excused():  # on Windows a pair is connected through the loopback interface
            pair = original(*args, **kwargs)
        pairs.extend(pair)
        return pair

    def use(original: Any, connection: socket.socket, *args: Any, **kwargs: Any) -> Any:
        if connection not in pairs:
            control.decline(_NETWORK)
        return original(connection, *args, **kwargs)

    control.divert(socket, "socketpair", make_pair)
    for method in ("send", "sendall", "sendfile", "recv", "recv_into", "accept"):
        control.divert(socket.socket, method, use)


def _refuse_running_loops(control: Control) -> None:
    """What is scheduled on the kernel's loop would run after the re-run, on the real state."""
    loops: list[asyncio.AbstractEventLoop] = []

    def make(original: Any, loop: Any, *args: Any, **kwargs: Any) -> None:
        loops.append(loop)
        original(loop, *args, **kwargs)

    def schedule(original: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
        if loop not in loops:
            control.decline("it would schedule work on an event loop that outlives it")
        return original(loop, *args, **kwargs)

    control.divert(asyncio.BaseEventLoop, "__init__", make)
    for method in ("call_soon", "call_soon_threadsafe", "call_at"):
        control.divert(asyncio.BaseEventLoop, method, schedule)

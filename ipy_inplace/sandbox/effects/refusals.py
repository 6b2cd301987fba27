"""Stop a re-run before it reaches outside this process.

Python announces each such step with an audit event. Only those named as harmless are let through.
"""

from __future__ import annotations

import _thread
import asyncio
import atexit
import builtins
import contextlib
import functools
import getpass
import mmap
import multiprocessing.process
import operator
import os
import pkgutil
import signal
import socket
import sys
from typing import Any

import torch

from ipy_inplace.core.outcomes import Reason, Refusal
from ipy_inplace.sandbox.adapters import distributed
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.effects.switches import refuse_native_switches
from ipy_inplace.sandbox.membership import excused, install_audit_hook
from ipy_inplace.sandbox.packages import Trust
from ipy_inplace.torch_api import parts

_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
# They read, or change what is put back, or lead to a further event that is judged by itself.
_HARMLESS = (
    *("builtins.id", "object.", "sys.", "gc.", "code.", "function.", "cpython.", "_thread."),
    *("compile", "exec", "import", "marshal.", "pickle.", "array.", "ctypes.", "time."),
    *("os.listdir", "os.scandir", "os.walk", "os.fwalk", "os.getxattr", "os.listxattr", "glob."),
    *("os.putenv", "os.unsetenv", "os.chdir", "pathlib.", "shutil.", "tempfile.", "numpy."),
    *("socket.__new__", "socket.gethostname", "sqlite3.connect/handle", "_asyncio.", "setopen"),
)
_PROCESSES = ("subprocess.", "os.system", "os.exec", "os.fork", "os.posix_spawn", "os.spawn")
_REFUSALS = {
    _PROCESSES: Refusal.START_PROCESS,
    ("socket.", "http.", "urllib.", "ftplib.", "smtplib."): Refusal.NETWORK,
    ("builtins.input", "builtins.breakpoint", "pdb."): Refusal.INPUT,
}
# Where the native code of a listed package takes a path to write to.
_NATIVE_WRITERS = {
    **parts.FILE_WRITERS,
    **dict.fromkeys(["safetensors", "safetensors.torch", "safetensors.numpy"], ("serialize_file",)),
    "tokenizers": ("Tokenizer.save", "models.Model.save"),
    "torchvision.io": ("write_file", "write_png", "write_jpeg"),
}


def refuse_outside_effects(control: Control) -> None:
    install_audit_hook()
    control.on_audit_event = functools.partial(_judge, control)
    control.journal.set(sys, "dont_write_bytecode", True)
    # These raise no audit event.
    control.forbid(builtins, "input", refusal=Refusal.INPUT)
    control.forbid(getpass, "getpass", refusal=Refusal.INPUT)
    with contextlib.suppress(AttributeError):
        control.forbid(sys.stdin, "read", "readline", "readlines", refusal=Refusal.INPUT)
    control.forbid(multiprocessing.process.BaseProcess, "start", refusal=Refusal.START_PROCESS)
    control.forbid(_thread, "start_new_thread", refusal=Refusal.RAW_THREAD)
    control.divert(signal, "signal", lambda original, number, handler: signal.getsignal(number))
    control.divert(signal, "alarm", lambda original, seconds: 0)
    control.divert(signal, "setitimer", lambda original, *args: (0.0, 0.0))
    control.divert(atexit, "register", lambda original, function, *args, **kwargs: function)
    control.mute(atexit, "unregister")
    control.mute(signal, "set_wakeup_fd")
    # asyncio needs a pair, and on Windows that goes through the loopback interface.
    control.divert(socket, "socketpair", excused()(operator.call))
    refuse_native_switches(control, *sys.modules)
    _refuse_native_writers(control)
    _refuse_old_descriptors(control)
    _refuse_running_loops(control)


def _judge(control: Control, event: str, details: tuple[Any, ...]) -> None:
    if event.startswith(_HARMLESS):
        return
    if event == "open":
        path, _, flags = details
        if isinstance(path, int):  # even to read would move it on, and close it in the end
            control.refuse(Reason(Refusal.DESCRIPTOR))
        elif flags & _WRITE_FLAGS and path != os.devnull:
            control.refuse(_changing(path))
    elif event == "mmap.__new__":
        if details[0] != -1 and details[2] not in (mmap.ACCESS_READ, mmap.ACCESS_COPY):
            control.refuse(Reason(Refusal.DESCRIPTOR))
    elif event == "fcntl.ioctl" and details[1] == sys.modules["termios"].TIOCGWINSZ:
        return  # the width of the screen
    elif event == "os.mkdir":
        if not os.path.lexists(details[0]):
            control.refuse(_changing(details[0]))
    elif event == "sqlite3.connect":
        if details[0] not in ("", ":memory:"):
            control.refuse(Reason(Refusal.DATABASE, os.fsdecode(details[0])))
    elif known := [refusal for names, refusal in _REFUSALS.items() if event.startswith(names)]:
        control.refuse(Reason(known[0]))
    else:
        control.refuse(Reason(Refusal.OTHER_CALL, event))


def _changing(path: Any) -> Reason:
    return Reason(Refusal.WRITE_FILE, os.fsdecode(path))


def _refuse_native_writers(control: Control) -> None:
    for module, paths in _NATIVE_WRITERS.items():
        for path in paths if module in sys.modules else ():
            owner, _, name = path.rpartition(".")
            with contextlib.suppress(AttributeError):  # another release
                owner = pkgutil.resolve_name(f"{module}:{owner}")
                control.forbid(owner, name, refusal=Refusal.WRITE_FILE)

    def open_archive(original: Any, writer: Any, target: Any, *args: Any) -> None:
        if isinstance(target, str):  # `torch.save` may also write to a buffer
            control.refuse(_changing(target))
        original(writer, target, *args)

    def operate(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if distributed.is_collective(function):
            control.refuse(Reason(Refusal.COLLECTIVE))
        for name in parts.native_namespaces(function):
            if control.packages.trust(name) is Trust.OTHER and not control.is_vouched_for(name):
                control.refuse(Reason(Refusal.NATIVE_CODE, name), name)
        return original(function, *args, **kwargs)

    def map_file(original: Any, filename: Any, shared: Any = False, *args: Any, **kw: Any) -> Any:
        if shared:
            control.refuse(_changing(filename))
        return original(filename, shared, *args, **kw)

    for kind in (*parts.operator_classes(), torch.ScriptFunction, torch.ScriptMethod):
        control.divert(kind, "__call__", operate)
    control.divert(torch.PyTorchFileWriter, "__init__", open_archive)
    control.divert(torch, "from_file", map_file)
    control.divert(torch.UntypedStorage, "from_file", map_file)


def _refuse_old_descriptors(control: Control) -> None:
    """A descriptor is a plain number, so no copy can keep it from the re-run."""
    own: set[int] = set()

    def use(original: Any, descriptor: int, *args: Any) -> Any:
        if descriptor in (1, 2) and original.__name__ == "write":
            return len(args[0])
        if descriptor not in own:
            control.refuse(Reason(Refusal.DESCRIPTOR))
        return original(descriptor, *args)

    def make_pipe(original: Any) -> Any:
        own.update(ends := original())
        return ends

    control.divert(os, "pipe", make_pipe)
    for name in ("write", "read", "close"):
        control.divert(os, name, use)


def _refuse_running_loops(control: Control) -> None:
    """What is scheduled on the kernel's loop would run after the re-run, on the real state."""
    loops: list[asyncio.AbstractEventLoop] = []

    def make(original: Any, loop: Any, *args: Any, **kwargs: Any) -> None:
        loops.append(loop)
        original(loop, *args, **kwargs)

    def schedule(original: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
        if loop not in loops:
            control.refuse(Reason(Refusal.OLD_EVENT_LOOP))
        return original(loop, *args, **kwargs)

    control.divert(asyncio.BaseEventLoop, "__init__", make)
    for method in ("call_soon", "call_soon_threadsafe", "call_at"):
        control.divert(asyncio.BaseEventLoop, method, schedule)

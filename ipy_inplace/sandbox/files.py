"""Send the re-run's file operations through the overlay."""

from __future__ import annotations

import builtins
import functools
import glob
import io
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ipy_inplace.records import quoted
from ipy_inplace.sandbox.captured import divert_captured
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.membership import excused
from ipy_inplace.sandbox.outcomes import Restart
from ipy_inplace.sandbox.overlay import WRITE_FLAGS, Overlay, is_scratch
from ipy_inplace.sandbox.scanning import Entry, Scan
from ipy_inplace.source.ownership import is_library

_PATH_TESTS = ("exists", "lexists", "isfile", "isdir", "islink")  # native on Windows
_METADATA = ("chmod", "chown", "lchown", "chflags", "utime", "setxattr", "removexattr")

# The overlay steps outside the guards, so these audit events come only from calls that went
# around it. Each has its paths first.
_STRAY_EVENTS = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.mkdir", "os.truncate", "sqlite3.connect"), 1),
    **dict.fromkeys(("os.chmod", "os.chown", "os.chflags", "os.utime"), 1),
    **dict.fromkeys(("os.setxattr", "os.removexattr"), 1),
    **dict.fromkeys(("os.rename", "os.link", "os.symlink", "_winapi.CopyFile2"), 2),
}
_OLD_DESCRIPTOR = "it would use a file descriptor that was opened before"


@dataclass
class Strays:
    seen: bool = False
    """Whether an earlier pass reached a file without going through the overlay."""


class Files:
    def __init__(self, control: Control, strays: Strays) -> None:
        self._control = control
        self._strays = strays
        self._overlay = Overlay(control.decline)
        self._pipes: set[int] = set()
        control.journal.on_undo(self._overlay.close)

    def install(self) -> None:
        self._control.journal.set(sys, "dont_write_bytecode", True)
        table: list[tuple[Any, Iterable[str], Callable[..., Any]]] = [
            (builtins, ["open"], self._open),
            (io, ["open"], self._open),
            (os, ["open"], self._open_descriptor),
            (os, ["stat", "access", "listxattr", "getxattr"], self._inspect),
            (os, ["lstat", "readlink"], functools.partial(self._inspect, follow=False)),
            (os, ["listdir"], self._listdir),
            (os, ["scandir"], self._scandir),
            (os, ["mkdir", "mkfifo", "mknod"], self._create),
            (os, ["remove", "unlink"], functools.partial(self._remove, is_folder=False)),
            (os, ["rmdir"], functools.partial(self._remove, is_folder=True)),
            (os, ["rename", "replace"], self._rename),
            (os, ["symlink"], self._symlink),
            (os, ["link"], self._link),
            (os, ["truncate"], self._truncate),
            (os, ["chdir"], self._chdir),
            (os, ["getcwd"], lambda original: self._overlay.folder or original()),
            (os, ["pipe"], self._pipe),
            (os, ["write", "writev", "pwrite"], self._write),
            (os, _METADATA, self._change_metadata),
            (tempfile, ["gettempdir"], self._temporary_folder),
        ]
        if os.name == "nt":
            table.append((os.path, _PATH_TESTS, self._test))
        originals = [vars(module).get(name) for module, names, _ in table for name in names]
        for module, names, replacement in table:
            for name in names:
                self._divert(module, name, replacement)
        control = self._control
        globber = getattr(glob, "_StringGlobber", None)  # behind `Path.glob` from Python 3.13
        for name in ("scandir", "lstat"):
            if id(getattr(globber, name, None)) in control.replacements:
                control.journal.set(globber, name, staticmethod(getattr(os, name)))
        if self._strays.seen:
            divert_captured(control, list(filter(None, originals)))
        for name in ("close", "read", "lseek", "ftruncate", "fchmod"):
            control.divert(os, name, self._use_descriptor)
        control.refuse(os, "dup2", reason="it would redirect a file descriptor")
        control.listen("open", self._on_stray_open)
        control.listen("os.scandir", self._on_stray_read)
        for event, count in _STRAY_EVENTS.items():
            control.listen(event, functools.partial(self._on_stray_change, count))

    def _divert(self, target: Any, name: str, replacement: Callable[..., Any]) -> None:
        def outside_the_guards(*args: Any, **kwargs: Any) -> Any:
            with excused():
                return replacement(*args, **kwargs)

        self._control.divert(target, name, outside_the_guards)

    def real_path(self, path: Any, flags: int) -> Any:
        """What to hand to native code in place of `path`. Anything else is passed on."""
        if not isinstance(path, (str, os.PathLike)):
            return path
        with excused():
            name = self._overlay.name(path)
            if flags & WRITE_FLAGS:
                return self._overlay.to_write(name, flags)
            return self._overlay.to_read(name)

    def summary(self) -> str | None:
        if count := len(self._overlay.written):
            return f"Writes to {count} file{'s' * (count > 1)} went to a scratch folder."
        return (
            "Changes to files and folders were not carried out." if self._overlay.entries else None
        )

    def _on_stray_open(self, path: Any, mode: object, flags: int) -> None:
        if flags & WRITE_FLAGS and path != os.devnull:
            self._on_stray_change(1, path)
        else:
            self._on_stray_read(path)

    def _on_stray_read(self, path: Any) -> None:
        if self._strays.seen or not self._overlay.entries or isinstance(path, int):
            return
        with excused():
            is_changed = self._overlay.has_changed(self._overlay.name(path or "."))
        if is_changed:
            self._restart()

    def _on_stray_change(self, count: int, *details: Any) -> None:
        for path in details[:count]:
            if not isinstance(path, int) and path not in ("", ":memory:") and not is_scratch(path):
                if not self._strays.seen:
                    self._restart()
                name = quoted(os.fsdecode(path))
                self._control.decline(f"it would change {name} in a way that cannot be diverted")

    def _restart(self) -> None:
        self._control.end(Restart(functools.partial(setattr, self._strays, "seen", True)))

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, int):
            if not set(mode).isdisjoint("wax+") and not self._is_own(file):
                if file not in (1, 2):
                    self._control.decline(_OLD_DESCRIPTOR)
                return original(os.devnull, mode)
            return original(file, mode, *args, **kwargs)
        opener = kwargs.pop("opener", None)

        # Through an opener, the file object keeps the name that the user gave.
        def open_descriptor(path: Any, flags: int) -> int:
            with excused(False):
                return opener(path, flags) if opener else os.open(path, flags, 0o666)

        return original(file, mode, *args, **kwargs, opener=open_descriptor)

    def _open_descriptor(
        self, original: Any, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> int:
        overlay = self._overlay
        name = overlay.name(path, dir_fd)
        if flags & WRITE_FLAGS:
            descriptor = original(overlay.to_write(name, flags), flags, mode)
        elif overlay.entries:
            descriptor = original(overlay.to_read(name), flags, mode)
        else:
            descriptor = original(path, flags, mode, dir_fd=dir_fd)
        overlay.descriptors[descriptor] = name
        return descriptor

    def _is_own(self, descriptor: int) -> bool:
        return descriptor in self._overlay.descriptors or descriptor in self._pipes

    def _pipe(self, original: Any) -> tuple[int, int]:
        ends = original()
        self._pipes.update(ends)
        return ends

    def _write(self, original: Any, descriptor: int, data: Any, *args: Any) -> int:
        if self._is_own(descriptor):
            return original(descriptor, data, *args)
        if descriptor not in (1, 2):
            self._control.decline(_OLD_DESCRIPTOR)
        return len(data)

    def _use_descriptor(self, original: Any, descriptor: int, *args: Any) -> Any:
        # Libraries also come by descriptors in ways that are not seen here.
        if not self._is_own(descriptor) and not is_library(sys._getframe(2).f_code.co_filename):
            self._control.decline(_OLD_DESCRIPTOR)
        return original(descriptor, *args)

    def _change_metadata(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        name = self._overlay.name(path, kwargs.pop("dir_fd", None))
        real = self._overlay.to_read(name)
        if is_scratch(real):
            original(real, *args, **kwargs)
        else:
            os.stat(real)  # `Path.touch` relies on the error

    def _inspect(self, original: Any, path: Any, *args: Any, follow: bool = True, **kw: Any) -> Any:
        if isinstance(path, int) or not self._overlay.entries:
            return original(path, *args, **kw)
        follow &= kw.get("follow_symlinks", True)
        name = self._overlay.name(path, kw.pop("dir_fd", None), follow)
        try:
            real = self._overlay.to_read(name)
        except FileNotFoundError:
            if original.__name__ == "access":
                return False
            raise
        return original(real, *args, **kw)

    def _test(self, original: Any, path: Any) -> bool:
        try:
            return self._inspect(original, path, follow=False)
        except OSError:
            return False

    def _listdir(self, original: Any, path: Any = None) -> list[Any]:
        if not self._overlay.entries:
            return original(path)
        names = self._overlay.listing(self._overlay.name("." if path is None else path))
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def _scandir(self, original: Any, path: Any = None) -> Any:
        if not self._overlay.entries:
            return original(path)
        path = "." if path is None else path
        folder = self._overlay.name(path)
        prefix = "" if isinstance(path, int) else os.fspath(path)
        return Scan(
            Entry(name, os.path.join(prefix, name), os.path.join(folder, os.fsdecode(name)))
            for name in self._listdir(original, path)
        )

    def _create(self, original: Any, path: Any, *args: Any, dir_fd: Any = None, **kw: Any) -> None:
        original(self._overlay.create(self._overlay.name(path, dir_fd, False)), *args, **kw)

    def _remove(self, original: Any, path: Any, *, dir_fd: Any = None, is_folder: bool) -> None:
        self._overlay.remove(self._overlay.name(path, dir_fd, follow=False), is_folder)

    def _rename(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self._overlay.name(src, kwargs.get("src_dir_fd"), follow=False)
        target = self._overlay.name(dst, kwargs.get("dst_dir_fd"), follow=False)
        self._overlay.rename(source, target)

    def _symlink(self, original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> None:
        name = self._overlay.name(dst, kwargs.pop("dir_fd", None), follow=False)
        original(src, self._overlay.create(name), *args, **kwargs)

    def _link(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self._overlay.to_write(self._overlay.name(src, kwargs.get("src_dir_fd")), 0)
        original(source, self._overlay.create(self._overlay.name(dst, kwargs.get("dst_dir_fd"))))

    def _truncate(self, original: Any, path: Any, length: int) -> None:
        original(self._overlay.to_write(self._overlay.name(path), 0), length)

    def _chdir(self, original: Any, path: Any) -> None:
        name = self._overlay.name(path)
        original(self._overlay.to_read(name))
        self._overlay.folder = name

    def _temporary_folder(self, original: Any) -> str:
        # Real files, so that native code can use them too.
        return os.path.join(self._overlay.scratch(), "tmp")

"""Send the re-run's file operations through the overlay."""

from __future__ import annotations

import builtins
import functools
import io
import os
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ipy_inplace.replay.sandbox.control import Control, acting_for
from ipy_inplace.replay.sandbox.overlay import WRITE_FLAGS, Overlay, is_scratch

_PATH_TESTS = ("exists", "lexists", "isfile", "isdir", "islink")  # native on Windows
_METADATA = ("chmod", "lchmod", "chown", "lchown", "chflags", "utime", "setxattr", "removexattr")


class Files:
    def __init__(self, control: Control) -> None:
        self._control = control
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
            (tempfile, ["gettempdir"], self._temporary_folder),
        ]
        if os.name == "nt":
            table.append((os.path, _PATH_TESTS, self._test))
        for module, names, replacement in table:
            for name in names:
                self.divert(module, name, replacement)
        self._control.mute(os, *_METADATA)
        self._control.refuse(os, "dup2", reason="it would redirect a file descriptor")

    def divert(self, target: Any, name: str, replacement: Callable[..., Any]) -> None:
        def outside_the_guards(*args: Any, **kwargs: Any) -> Any:
            with acting_for(None):
                return replacement(*args, **kwargs)

        self._control.divert(target, name, outside_the_guards)

    def real_path(self, path: Any, flags: int) -> Any:
        """What to hand to native code in place of `path`. Anything else is passed on."""
        if not isinstance(path, (str, os.PathLike)):
            return path
        with acting_for(None):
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

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, int):
            if not set(mode).isdisjoint("wax+") and not self._is_own(file):
                if file not in (1, 2):
                    self._control.decline("it would write to a descriptor that was opened before")
                return original(os.devnull, mode)
            return original(file, mode, *args, **kwargs)
        opener = kwargs.pop("opener", None)

        # Through an opener, the file object keeps the name that the user gave.
        def open_descriptor(path: Any, flags: int) -> int:
            with acting_for(self._control):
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
            self._control.decline("it would write to a descriptor that was opened before")
        return len(data)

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
        return _Scan(
            _Entry(name, os.path.join(prefix, name), os.path.join(folder, os.fsdecode(name)))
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
        folder = os.path.join(self._overlay.scratch(), "tmp")
        return folder if is_scratch(folder) else original()


class _Entry:
    """An `os.DirEntry` that asks the overlay."""

    def __init__(self, name: Any, path: Any, absolute: str) -> None:
        self.name, self.path, self._absolute = name, path, absolute

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._absolute, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, follow_symlinks=False)

    def is_junction(self) -> bool:
        return False

    def _is(self, test: Callable[[int], bool], follow_symlinks: bool) -> bool:
        try:
            return test(self.stat(follow_symlinks=follow_symlinks).st_mode)
        except FileNotFoundError:
            return False


class _Scan:
    """What `os.scandir` returns: an iterator that is also a context manager."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> _Scan:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def __enter__(self) -> _Scan:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())

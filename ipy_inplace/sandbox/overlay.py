"""The file system as the re-run sees it: the real one, plus changes kept in a scratch folder.

Every method here runs outside the guards, and changes nothing but the scratch folder.
"""

from __future__ import annotations

import errno
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable
from typing import Any, NoReturn

from ipy_inplace.records import quoted

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
LARGEST_COPY = 2**30
"""A file is copied before its first change, unless it is emptied anyway."""

_TERMINALS = ("/dev/stdout", "/dev/stderr", "/dev/tty")
_scratch_folders: set[str] = set()


def is_scratch(path: Any) -> bool:
    """Whether `path` is one that a re-run may really change."""
    return os.path.normpath(os.fsdecode(path)).startswith(tuple(_scratch_folders))


class Overlay:
    def __init__(self, decline: Callable[[str], NoReturn]) -> None:
        self.entries: dict[str, str | None] = {}
        """For each changed path, where its content really is, or None if it was removed."""
        self.written: set[str] = set()
        self.folder: str | None = None
        """The working folder, once the re-run has changed it."""
        self.descriptors: dict[int, str] = {}
        self._decline = decline
        self._scratch: str | None = None
        self._numbers = itertools.count()
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        if self._scratch:
            _scratch_folders.discard(self._scratch + os.sep)
            shutil.rmtree(self._scratch, ignore_errors=True)

    def scratch(self) -> str:
        if self._is_closed:
            self._decline("it went on writing files after its end")
        if self._scratch is None:
            self._scratch = os.path.realpath(tempfile.mkdtemp(prefix="ipy_inplace-"))
            _scratch_folders.add(self._scratch + os.sep)
            os.mkdir(os.path.join(self._scratch, "tmp"))
        return self._scratch

    def name(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> str:
        """The one absolute spelling of `path`, with links resolved."""
        if isinstance(path, int):
            return self._opened(path)
        start = (self.folder or "") if dir_fd is None else self._opened(dir_fd)
        if not (text := os.fsdecode(path)):
            _fail(errno.ENOENT, text)
        if text in _TERMINALS or text == os.devnull:
            return os.devnull
        parent, last = os.path.split(os.path.abspath(os.path.join(start, text)))
        if self.entries and last:
            name = os.path.join(self.name(parent), last)
        else:
            name = os.path.join(os.path.realpath(parent), last)
        for _ in range(40 if follow else 0):
            real = self._lookup(name)
            if real is None or not os.path.islink(real):
                break
            name = self.name(os.path.join(os.path.dirname(name), os.readlink(real)), follow=False)
        return name

    def has_changed(self, name: str) -> bool:
        return self._lookup(name) != name or name in map(os.path.dirname, list(self.entries))

    def to_read(self, name: str) -> str:
        return self._lookup(name) or _fail(errno.ENOENT, name)

    def to_write(self, name: str, flags: int = os.O_CREAT | os.O_TRUNC) -> str:
        """The scratch file that takes the writes to `name`."""
        real = self._lookup(name)
        if real is not None and (real == os.devnull or is_scratch(real)):
            return real
        if real is None or not os.path.lexists(real):
            if not flags & os.O_CREAT:
                _fail(errno.ENOENT, name)
            self.written.add(name)
            return self.create(name)
        if flags & os.O_EXCL:
            _fail(errno.EEXIST, name)
        if os.path.isdir(real):
            _fail(errno.EISDIR, name)
        if not os.path.isfile(real):
            self._decline(f"it would write to {quoted(name)}, which is not a regular file")
        is_kept = not flags & os.O_TRUNC
        if is_kept and os.path.getsize(real) > LARGEST_COPY:
            self._decline(f"it would change {quoted(name)}, which is too large to copy")
        copy = self._fresh(name)
        shutil.copyfile(real if is_kept else os.devnull, copy)
        self.entries[name] = copy
        self.written.add(name)
        return copy

    def create(self, name: str) -> str:
        """A free place in the scratch folder for a path that must not exist yet."""
        if self._is_direct(name):
            return name
        if self._exists(name):
            _fail(errno.EEXIST, name)
        self._require_parent(name)
        self._forget_children(name)
        place = self.entries[name] = self._fresh(name)
        return place

    def listing(self, name: str) -> list[str]:
        names = dict.fromkeys(os.listdir(self.to_read(name)))
        for path, real in list(self.entries.items()):
            parent, last = os.path.split(path)
            if parent == name and real is not None and os.path.lexists(real):
                names[last] = None
            elif parent == name:
                names.pop(last, None)
        return list(names)

    def remove(self, name: str, is_folder: bool) -> None:
        real = self.to_read(name)
        os.lstat(real)
        if (os.path.isdir(real) and not os.path.islink(real)) != is_folder:
            _fail(errno.ENOTDIR if is_folder else errno.EISDIR, name)
        if is_folder and self.listing(name):
            _fail(errno.ENOTEMPTY, name)
        if is_scratch(real):
            (os.rmdir if is_folder else os.remove)(real)
        self._forget_children(name)
        if not self._is_direct(name):
            self.entries[name] = None

    def rename(self, source: str, target: str) -> None:
        real = self.to_read(source)
        os.lstat(real)
        if source == target:
            return
        self._require_parent(target)
        if self._exists(target):
            self.remove(target, is_folder=os.path.isdir(real) and not os.path.islink(real))
        if self._is_direct(source) and self._is_direct(target):
            os.rename(source, target)
            return
        for child, place in self._forget_children(source).items():
            self.entries[target + child.removeprefix(source)] = place
        if self._is_direct(source):  # its name there must become free
            real = shutil.move(real, self._fresh(target))
        else:
            self.entries[source] = None
        self.entries[target] = real
        if source in self.written or is_scratch(source):
            self.written.discard(source)
            self.written.add(target)

    def _lookup(self, name: str) -> str | None:
        head, tail = name, []
        while head not in self.entries:
            head, last = os.path.split(head)
            if not last:
                return name
            tail.append(last)
        real = self.entries[head]
        return real and os.path.join(real, *reversed(tail))

    def _is_direct(self, name: str) -> bool:
        """Temporary files lie in the scratch folder under their own names."""
        return is_scratch(name) and self._lookup(name) == name

    def _exists(self, name: str) -> bool:
        real = self._lookup(name)
        return real is not None and os.path.lexists(real)

    def _require_parent(self, name: str) -> None:
        parent = self._lookup(os.path.dirname(name))
        if parent is None or not os.path.isdir(parent):
            _fail(errno.ENOENT, name)

    def _forget_children(self, name: str) -> dict[str, str | None]:
        children = [path for path in self.entries if path.startswith(name + os.sep)]
        return {path: self.entries.pop(path) for path in children}

    def _fresh(self, name: str) -> str:
        folder = os.path.join(self.scratch(), str(next(self._numbers)))
        os.mkdir(folder)
        return os.path.join(folder, os.path.basename(name))

    def _opened(self, descriptor: int) -> str:
        if descriptor not in self.descriptors:
            self._decline("it would use a file descriptor that was opened before")
        return self.descriptors[descriptor]


def _fail(code: int, name: str) -> NoReturn:
    raise OSError(code, os.strerror(code), name)

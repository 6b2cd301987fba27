"""Write an edit to the user's file, whole or not at all."""

from __future__ import annotations

import contextlib
import errno
import importlib.util
import linecache
import os
import shutil
import tempfile
from pathlib import Path

from ipy_inplace.core.outcomes import HalfWritten
from ipy_inplace.core.records import Edit


def holds(edit: Edit, text: str) -> bool:
    """Whether the edit's file has just this text."""
    try:
        return Path(edit.file or "").read_bytes() == text.encode(edit.encoding)
    except (OSError, UnicodeError):
        return False


def write(edit: Edit, text: str) -> None:
    """Replace a file's text. After any error but `HalfWritten`, the file is as it was."""
    content = text.encode(edit.encoding)
    path = Path(edit.file or "").resolve()  # a link stays a link
    if not os.access(path, os.W_OK):  # renaming would get around that
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), edit.file)
    # A new file would lose the other links, and outside Linux the extended attributes.
    if path.stat().st_nlink > 1 or not hasattr(os, "listxattr"):
        _overwrite(path, content)
    else:
        _replace(path, content)
    linecache.cache.pop(edit.file or "", None)
    # Python tells by the size and the second, both of which moving a line can leave as they were.
    with contextlib.suppress(OSError):
        os.remove(importlib.util.cache_from_source(edit.file or ""))


def _draft(path: Path, content: bytes) -> Path:
    """Put the content safely on the disk, in a hidden file beside `path`."""
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    os.close(handle)
    try:
        _fill(Path(name), content)
    except BaseException:
        os.remove(name)
        raise
    return Path(name)


def _replace(path: Path, content: bytes) -> None:
    draft, status = _draft(path, content), path.stat()
    try:
        with contextlib.suppress(OSError):
            os.chown(draft, status.st_uid, status.st_gid)
        shutil.copystat(path, draft)
        os.utime(draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _overwrite(path: Path, content: bytes) -> None:
    """Write in place. Until the file is whole again, the old text stays beside it."""
    before = path.read_bytes()
    backup = _draft(path, before)
    try:
        _fill(path, content)
    except BaseException:
        try:
            _fill(path, before)  # into the room that it had
        except OSError as error:
            raise HalfWritten(error.errno, error.strerror, str(backup)) from error
        backup.unlink()
        raise
    backup.unlink()


def _fill(path: Path, content: bytes) -> None:
    with open(path, "r+b") as file:
        file.write(content)
        file.truncate()
        os.fsync(file.fileno())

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

from ipy_inplace.core.records import Edit


def holds(edit: Edit, text: str) -> bool:
    """Whether the edit's file has just this text."""
    try:
        return Path(edit.file or "").read_bytes() == text.encode(edit.encoding)
    except (OSError, UnicodeError):
        return False


def write(edit: Edit, text: str) -> None:
    """Replace a file's text. After an `OSError` or `UnicodeError`, the file is as it was."""
    content = text.encode(edit.encoding)
    path = Path(edit.file or "").resolve()  # a link stays a link
    if not os.access(path, os.W_OK):  # renaming would get around that
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), edit.file)
    handle, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(handle, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(handle)
        with contextlib.suppress(OSError, AttributeError):
            os.chown(draft, path.stat().st_uid, path.stat().st_gid)
        shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)
    linecache.cache.pop(edit.file or "", None)
    # Python tells by the size and the second, both of which moving a line can leave as they were.
    with contextlib.suppress(OSError):
        os.remove(importlib.util.cache_from_source(edit.file or ""))

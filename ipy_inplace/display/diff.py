"""An edit as changed lines, for reading and for `git apply`."""

from __future__ import annotations

import base64
import difflib
import hashlib
import os
import re
import string
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from ipy_inplace.core.records import Edit, Fix
from ipy_inplace.source.line_changes import line_changes, shared_start

Span = tuple[int, int]
Sign = Literal["-", "+", " "]


@dataclass(frozen=True)
class ChangedLine:
    sign: Sign
    label: str
    """Where the change is in the original; empty after the first line of a change."""
    text: str
    span: Span
    """The characters that differ from the line on the other side."""

    def split(self) -> tuple[str, str, str]:
        start, end = self.span
        return self.text[:start], self.text[start:end], self.text[end:]


def unified_diff(edit: Edit, path: str) -> str:
    """The diff that `git apply` takes in the folder that `path` is relative to."""
    # Git ends a name with spaces at a tab.
    name = path.replace("\\", "/") + ("\t" if " " in path else "")
    lines = difflib.unified_diff(
        _git_lines(edit.original), _git_lines(edit.source), f"a/{name}", f"b/{name}"
    )
    return "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )


def diff_of_files(fix: Fix, root: str | os.PathLike[str]) -> bytes:
    """What `git apply` takes in the folder `root`. Each file's lines are in its own encoding."""
    parts = []
    for edit in fix.edits:
        if edit.file:
            lines = _git_lines(unified_diff(edit, _path_from(root, edit.file)))
            parts += [os.fsencode("".join(lines[:2])), "".join(lines[2:]).encode(edit.encoding)]
    return b"".join(parts)


def text_to_copy(edit: Edit) -> str:
    """A cell to paste, or a diff to apply in the file's folder."""
    return printable_diff(edit, os.path.basename(edit.file)) if edit.file else edit.source


def printable_diff(edit: Edit, path: str) -> str:
    """A diff that still applies once it has been shown, and saved as UTF-8."""
    diff = unified_diff(edit, path)
    hunks = "".join(_git_lines(diff)[2:])
    if hunks.encode(edit.encoding, "replace") == hunks.encode():
        return diff
    # Other bytes do not survive that, so they go in git's binary form. Git skips the comment.
    comment = "".join(f"# {line.rstrip()}\n" for line in _git_lines(hunks))
    return comment + _binary_diff(edit, path.replace("\\", "/"))


def _binary_diff(edit: Edit, path: str) -> str:
    old, new = (text.encode(edit.encoding) for text in (edit.original, edit.source))
    blobs = (b"blob %d\0%b" % (len(content), content) for content in (old, new))
    index = "..".join(hashlib.sha1(blob, usedforsecurity=False).hexdigest() for blob in blobs)
    delta = _git_delta(old, new)
    packed = zlib.compress(delta)
    rows = (packed[start : start + 52] for start in range(0, len(packed), 52))
    letters = string.ascii_uppercase + string.ascii_lowercase  # a row's length, from 1
    data = "".join(f"{letters[len(r) - 1]}{base64.b85encode(r, pad=True).decode()}\n" for r in rows)
    header = f"diff --git a/{path} b/{path}\nindex {index}\n"
    return f"{header}GIT binary patch\ndelta {len(delta)}\n{data}\n"


def _git_delta(old: bytes, new: bytes) -> bytes:
    """Git's recipe for making `new` from `old`. It holds no line that stays as it is."""
    before, after = old.splitlines(keepends=True), new.splitlines(keepends=True)
    parts = [_git_number(len(old)), _git_number(len(new))]
    for tag, start, end, new_start, new_end in line_changes(before, after):
        added = b"".join(after[new_start:new_end])
        if tag != "equal":  # a length below 128, and that many new bytes
            pieces = (added[n : n + 127] for n in range(0, len(added), 127))
            parts += (bytes([len(piece)]) + piece for piece in pieces)
        elif end > start:  # a mark, and the offset and the length of old bytes
            offset = sum(map(len, before[:start]))
            parts += b"\xff", offset.to_bytes(4, "little"), len(added).to_bytes(3, "little")
    return b"".join(parts)


def _git_number(number: int) -> bytes:
    """Seven bits in each byte, lowest first. The eighth says that more follow."""
    rest, low = divmod(number, 128)
    return bytes([low + 128]) + _git_number(rest) if rest else bytes([low])


def _path_from(root: str | os.PathLike[str], file: str) -> str:
    file = os.path.realpath(file)
    try:
        return os.path.relpath(file, os.path.realpath(root))
    except ValueError:  # on another drive, from whose top the diff then applies
        return file.replace("\\", "/").partition(":/")[2].lstrip("/") or file


def changed_lines(edit: Edit) -> list[ChangedLine]:
    """The removed and added lines, less the indentation that they share.

    Added lines that replace nothing come with an unchanged neighbour, which shows where they go.
    """
    if edit.source == edit.original and edit.older:  # the lines are gone from the cell's new text
        edit = edit.older[-1]
    old, new, label = _editor_lines(edit.original), _editor_lines(edit.source), edit.label
    result: list[ChangedLine] = []
    for tag, start, end, new_start, new_end in line_changes(old, new):
        if tag == "equal":
            continue
        removed, added = old[start:end], new[new_start:new_end]
        lines: list[tuple[Sign, str]] = [("-", text) for text in removed]
        lines += [("+", text) for text in added]
        if not removed and start < len(old) and old[start].strip():
            lines.append((" ", old[start]))
        elif not removed and start:
            start -= 1
            lines.insert(0, (" ", old[start]))
        counterparts = added + removed if len(added) == len(removed) else []
        result += _lines_of_change(f"{label}:{start + 1}", lines, counterparts)
    return result


def _editor_lines(text: str) -> list[str]:
    """Unlike `str.splitlines`, does not break at form feeds and Unicode separators."""
    lines = re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))
    return lines if lines[-1] else lines[:-1]


def _git_lines(text: str) -> list[str]:
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def _lines_of_change(
    label: str, lines: list[tuple[Sign, str]], counterparts: list[str]
) -> Iterator[ChangedLine]:
    indent = min((len(text) - len(text.lstrip()) for _, text in lines if text.strip()), default=0)
    for (sign, text), other in zip_longest(lines, counterparts):
        span = (0, 0) if other is None else _differing(text[indent:], other[indent:])
        yield ChangedLine(sign, label, text[indent:], span)
        label = ""


def _differing(text: str, other: str) -> Span:
    """The span between the words that both lines start and end with."""
    words, other_words = (re.findall(r"\w+|\W", line) for line in (text, other))
    head = shared_start(words, other_words)
    tail = shared_start(words[head:][::-1], other_words[head:][::-1])
    return len("".join(words[:head])), len("".join(words[: len(words) - tail]))

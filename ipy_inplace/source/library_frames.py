"""The frames of a stack that are not the user's own."""

from __future__ import annotations

import linecache
import os
from dataclasses import replace
from types import CodeType

from ipy_inplace.core.places import Frame
from ipy_inplace.source.bytecode import line_of, written_name
from ipy_inplace.source.ownership import is_ours
from ipy_inplace.source.text import Source


def is_plumbing(code: CodeType) -> bool:
    return (
        is_ours(code.co_filename)
        or f"{os.sep}IPython{os.sep}" in code.co_filename
        or code.co_name in ("_wrapped_call_impl", "_call_impl", "handle_torch_function")
    )


def library_frame(code: CodeType, lasti: int) -> Frame:
    line = line_of(code, lasti)
    text = Source(linecache.getline(code.co_filename, line) or "\n", file=code.co_filename)
    return replace(text.whole_line(1, written_name(code)), line=line, end_line=line, library=True)

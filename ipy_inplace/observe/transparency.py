"""Hooks that keep the tracking mode from showing in the user's warnings and compiled code."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from ipy_inplace.core.journal import replaced
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.source.ownership import is_ours
from ipy_inplace.torch_api.compiler import has_compiler, is_compiled_call
from ipy_inplace.torch_api.modes import push_mode, remove_mode
from ipy_inplace.torch_api.private import MissingInternal, private_function


def callers_warnings(tracker: Tracker) -> contextlib.AbstractContextManager[None]:
    """A warning names the line that called the operation, which under a mode is the mode's."""
    show = warnings._showwarnmsg  # type: ignore[attr-defined]

    def show_for_caller(warning: warnings.WarningMessage) -> None:
        frame: FrameType | None = sys._getframe(1)
        if not _is_dispatch(warning.filename):
            return show(warning)
        while frame and frame.f_code.co_filename != warning.filename:
            frame = frame.f_back
        if frame:  # or the next line to cause it would be taken for a repeat
            frame.f_globals.get("__warningregistry__", {}).clear()
        while frame and _is_dispatch(frame.f_code.co_filename):
            # A function of torch's that hands itself to the mode is on the stack twice.
            hands_on = frame.f_code.co_name == "handle_torch_function" and frame.f_back
            frame = hands_on.f_back if hands_on else frame.f_back
        if frame is None:
            return show(warning)
        scope = frame.f_globals
        place = frame.f_code.co_filename, frame.f_lineno, scope.get("__name__", "")
        registry = scope.setdefault("__warningregistry__", {})
        return warnings.warn_explicit(warning.message, warning.category, *place, registry)

    return replaced(warnings, "_showwarnmsg", show_for_caller)


def _is_dispatch(filename: str) -> bool:
    return filename == torch.overrides.__file__ or is_ours(filename)


@contextlib.contextmanager
def compiled_code(tracker: Tracker) -> Iterator[None]:
    """The mode steps aside for compiled code, which would otherwise be compiled again for it."""
    entered_from: list[FrameType] = []
    original_compile = torch.compile

    with contextlib.ExitStack() as undo:

        def install() -> None:
            owner, name = private_function("compiled call")
            original = getattr(owner, name)

            # It is called on the way in and on the way out, from the same frame.
            def switch(callback: Any) -> Any:
                if entered_from and entered_from[0] is sys._getframe(1):
                    entered_from.clear()
                    push_mode(tracker.mode)
                elif not entered_from and callback is not None:
                    is_entry = is_compiled_call(sys._getframe(1))
                    if is_entry and remove_mode(tracker.mode):
                        entered_from.append(sys._getframe(1))
                return original(callback)

            undo.enter_context(replaced(owner, name, switch))

        def compile_first_time(*args: Any, **kwargs: Any) -> Any:
            if tracker.running:
                with contextlib.suppress(MissingInternal):
                    install()
            return original_compile(*args, **kwargs)

        if has_compiler():  # importing it takes seconds
            install()
        else:
            undo.enter_context(replaced(torch, "compile", compile_first_time))
        yield

"""Make a running frame report each instruction, and not only each line.

Python 3.12 crashes if a frame has `f_trace_opcodes` set while its thread has no trace function and
another thread has one. So that release gets its instructions from `sys.monitoring`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

_TOOL = 4  # one of the two ids that Python reserves for no kind of tool
_NAME = "ipy_inplace"
_monitoring: Any = vars(sys)["monitoring"] if sys.version_info[:2] == (3, 12) else None
_stepped: list[CodeType] = []


def step_through(frame: FrameType, on_instruction: Callable[[FrameType], object]) -> None:
    """Other releases call the frame's trace function in place of `on_instruction`."""
    if _monitoring is None:
        frame.f_trace_opcodes = True
        return
    event = _monitoring.events.INSTRUCTION
    if _monitoring.get_tool(_TOOL) is None:
        _monitoring.use_tool_id(_TOOL, _NAME)
        _monitoring.register_callback(_TOOL, event, lambda *_: on_instruction(sys._getframe(1)))
    if _monitoring.get_tool(_TOOL) == _NAME:
        _stepped.append(frame.f_code)
        _monitoring.set_local_events(_TOOL, frame.f_code, event)


def stop_stepping() -> None:
    while _stepped:
        _monitoring.set_local_events(_TOOL, _stepped.pop(), 0)

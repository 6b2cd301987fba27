"""Whether two code objects do the same, wherever they stand and however they were compiled."""

from __future__ import annotations

import bisect
import dis
from types import CodeType

# These depend on the layout of the lines, or on what else the compiler saw: a method of an
# imported module is called in another way than that of any other object.
_FILLER = frozenset(
    {"NOP", "NOT_TAKEN", "PUSH_NULL", "PRECALL", "EXTENDED_ARG", "COPY_FREE_VARS", "RESUME"}
)
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _FILLER]


def does_the_same(first: CodeType, second: CodeType) -> bool:
    """Functions defined within them are not compared, since each is a code object of its own."""
    is_equal = first.co_code == second.co_code and first.co_names == second.co_names
    if is_equal and first.co_consts == second.co_consts and first.co_varnames == second.co_varnames:
        return True
    return _meaning(first) == _meaning(second)


def offset_in(twin: CodeType, code: CodeType, offset: int) -> int:
    """Return where an instruction of `code` stands in a twin that does the same."""
    if twin.co_code == code.co_code:
        return offset
    steps = list(dis.get_instructions(code))
    at = max(number for number, step in enumerate(steps) if step.offset <= max(offset, 0))
    before = sum(step.opname not in _FILLER for step in steps[:at])
    theirs = _steps(twin)
    return theirs[min(before, len(theirs) - 1)].offset


def _meaning(code: CodeType) -> list[tuple[str, object]]:
    steps = _steps(code)
    offsets = [step.offset for step in steps]
    meaning: list[tuple[str, object]] = []
    for step in steps:
        argument = step.argval
        if step.opcode in _JUMPS:
            argument = bisect.bisect_left(offsets, argument)
        elif isinstance(argument, CodeType):
            argument = argument.co_name
        elif isinstance(argument, str) and step.opcode in dis.hasconst:
            argument = argument.split()  # a docstring, or a cell's text, may be indented anew
        # The type tells `1` from `1.0`.
        meaning.append((step.opname.replace("METHOD", "ATTR"), (type(argument), argument)))
    return meaning

"""Read code objects: their lines, and whether two of them do the same."""

from __future__ import annotations

import bisect
import dis
from collections.abc import Iterator
from types import CodeType, TracebackType

# These depend on the layout of the lines, or on what else the compiler saw: a method of an
# imported module is called in another way than that of any other object.
_FILLER = frozenset(
    {"NOP", "NOT_TAKEN", "PUSH_NULL", "PRECALL", "EXTENDED_ARG", "COPY_FREE_VARS", "RESUME"}
)
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})

RESUME = "_ipy_inplace_resume"
"""Makes the function in which a re-run resumes some statements of another."""
RESUMED = " (resumed)"
"""The end of that function's name."""

Instruction = tuple[CodeType, int]
"""A frame's `f_code` and `f_lasti`."""


def written_name(code: CodeType) -> str:
    """Return a function's qualified name, without what a re-run has added to it."""
    return code.co_qualname.removeprefix(f"{RESUME}.<locals>.").replace(RESUMED, "")


def opname_at(code: CodeType, lasti: int) -> str:
    return dis.opname[code.co_code[lasti]]


def is_return(code: CodeType, lasti: int) -> bool:
    return opname_at(code, lasti) in ("RETURN_VALUE", "RETURN_CONST")


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _FILLER]


def does_the_same(first: CodeType, second: CodeType) -> bool:
    """Whether two code objects do the same, wherever they stand and however they were compiled.

    Functions defined within them are not compared, since each is a code object of its own.
    """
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


def twin_in(whole: CodeType, code: CodeType) -> CodeType | None:
    """Return the one code object within `whole` that does what `code` does, if there is one."""
    namesakes = [each for each in nested_code(whole) if each.co_name == code.co_name]
    if "@pytest_ar" in code.co_names:  # pytest adds instructions to assertions, but moves none
        return code if any(c.co_firstlineno == code.co_firstlineno for c in namesakes) else None
    same = [each for each in namesakes if does_the_same(each, code)]
    named = [each for each in same if each.co_qualname == code.co_qualname] or same
    in_place = [each for each in named if [*each.co_positions()] == [*code.co_positions()]]
    return next(iter(in_place), named[0] if len(named) == 1 else None)


def instructions_of(traceback: TracebackType | None) -> list[Instruction]:
    found = []
    while traceback:
        found.append((traceback.tb_frame.f_code, traceback.tb_lasti))
        traceback = traceback.tb_next
    return found


def is_top_level(code: CodeType) -> bool:
    """Whether code is that of a whole cell or file. Older IPython names a cell's after its line."""
    return code.co_name.startswith(("<module>", "<cell line"))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def line_of(code: CodeType, lasti: int) -> int:
    lines = (line for start, end, line in code.co_lines() if start <= lasti < end)
    return next(lines, None) or code.co_firstlineno

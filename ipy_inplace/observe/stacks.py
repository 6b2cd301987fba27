"""Call stacks, taken cheaply and stored once each."""

from __future__ import annotations

import contextlib
import functools
import itertools
import traceback
from collections.abc import Iterator, Sequence
from threading import get_ident
from types import CodeType, FrameType

from ipy_inplace.source.bytecode import Instruction, line_of
from ipy_inplace.source.ownership import is_ours

_MOST_STACKS = 50_000
_MOST_FRAMES = 4_096
_address = object.__hash__  # as `id`, but without the audit event that makes it slow in a re-run


class Stack:
    """Where something happened. It holds code objects, and no frame."""

    def __init__(
        self, instructions: Sequence[Instruction], cell: int | None, caller: Stack | None = None
    ) -> None:
        self.instructions: list[Instruction] = [
            *(caller.instructions if caller else ()),
            *instructions,
        ]
        self.cell = cell
        self.latest_node = 0
        """When the latest node was made here, by the log's clock."""

    @functools.cached_property
    def text(self) -> str:
        """As anomaly mode would print it."""
        return "".join(_entry_of(_Code(code), lasti) for code, lasti in self.instructions)


class _Code:
    """A key for a code object, which by itself hashes its whole content."""

    def __init__(self, code: CodeType) -> None:
        self.code = code

    def __hash__(self) -> int:
        return _address(self.code)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Code) and other.code is self.code


# Most frames are shared by many stacks, and come again in the next cell.
@functools.lru_cache(_MOST_FRAMES)
def _entry_of(key: _Code, lasti: int) -> str:
    code = key.code
    entry = code.co_filename, line_of(code, lasti), code.co_name, None
    return "" if is_ours(code.co_filename) else traceback.format_list([entry])[0]


@functools.lru_cache(_MOST_FRAMES)
def _span_of(key: _Code, lasti: int) -> object:
    return next(itertools.islice(key.code.co_positions(), max(lasti, 0) // 2, None))


class Stacks:
    """Takes stacks. One from another thread goes on from the call that gave that thread work."""

    def __init__(self, outermost: CodeType | None = None) -> None:
        self.callers: Sequence[Instruction] = ()
        """For a re-run of a step: the frames of the user's run that it stands beneath."""
        self.outermost = outermost
        """Stacks end below the function with this code, which runs the cell."""
        self.dispatch: CodeType | None = None
        """The code of the mode's method, which clears `latest_dispatch` whenever it is called."""
        self.latest_dispatch: tuple[int, int, Stack] | None = None
        """Its frame's address, its thread, and the stack of its caller."""
        self._cell: int | None = None
        self._known: dict[tuple[object, ...], Stack] = {}
        self._by_spans: dict[tuple[object, ...], Stack] = {}
        self._callers: dict[int, Stack | None] = {get_ident(): None}
        self._backward: Stack | None = None

    def enter_cell(self, cell: int | None) -> None:
        self._cell, self.latest_dispatch = cell, None
        self._forget()
        self._callers[get_ident()] = Stack(self.callers, cell) if self.callers else None

    @contextlib.contextmanager
    def called_from(self, caller: Stack | None) -> Iterator[None]:
        before = self._callers.get(get_ident())
        self._callers[get_ident()] = caller
        try:
            yield
        finally:
            self._callers[get_ident()] = before

    @contextlib.contextmanager
    def lent_to_engine(self, backward: Stack) -> Iterator[None]:
        """Autograd works on threads of its own for each device, which Python did not start."""
        before, self._backward = self._backward, backward
        try:
            yield
        finally:
            self._backward = before

    def take(self, innermost: FrameType | None) -> Stack:
        # Code objects hash their whole content, so ids stand in; the Stack keeps them alive.
        key: list[object] = []
        frame, outermost, dispatch = innermost, self.outermost, self.dispatch
        while frame is not None and (code := frame.f_code) is not outermost:
            if code is dispatch:
                # One operation may make many nodes, and the way to it is the same for all.
                known = self.latest_dispatch
                if known is None or known[0] != _address(frame) or known[1] != get_ident():
                    known = _address(frame), get_ident(), self.take(frame.f_back)
                    self.latest_dispatch = known
                if not key:
                    return known[2]
                key.append(known[2])
                break
            key += (_address(code), frame.f_lasti)
            frame = frame.f_back
        else:
            key.append(self._callers.get(get_ident(), self._backward))
        return self._known.get(frozen := tuple(key)) or self._new(frozen, innermost)

    def _new(self, key: tuple[object, ...], frame: FrameType | None) -> Stack:
        caller, frames = self._callers.get(get_ident(), self._backward), []
        while frame is not None and frame.f_code is not self.outermost:
            frames.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        if len(self._known) > _MOST_STACKS:  # recursion over trees makes endless new ones
            self._forget()
        spans = (caller, *self._spans_of(frames))
        stack = self._by_spans.setdefault(spans, Stack(frames[::-1], self._cell, caller))
        self._known[key] = stack
        return stack

    def _spans_of(self, instructions: Sequence[Instruction]) -> Iterator[object]:
        """Yield what makes two stacks the same place.

        Our own frames do not count, since the modes change their order. Nor does the very
        instruction, since a frame shows another one once Python has specialised a call.
        """
        for code, lasti in instructions:
            if not is_ours(code.co_filename):
                yield id(code), _span_of(_Code(code), lasti)

    def _forget(self) -> None:
        self._known, self._by_spans = {}, {}

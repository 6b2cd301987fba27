"""Programs made of a traceback's own frames, whether they are the user's or a library's.

Each goes on from the variables that the failure left, so it takes no longer than the failing step.
"""

from __future__ import annotations

import ast
import copy
import dis
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CellType, FrameType, FunctionType
from typing import Any

from ipy_inplace.core.outcomes import Extent, Part
from ipy_inplace.sandbox.packages import runs_as_it_is
from ipy_inplace.source.bytecode import RESUME, RESUMED, Instruction, is_top_level, line_of
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.ownership import is_library
from ipy_inplace.source.syntax.calls import is_draw
from ipy_inplace.source.text import LOOPS, Source

PASSES = "_ipy_inplace_passes"
"""The builtin that resumed statements loop over."""

_USUAL_PASSES = 4
_MOST_LOOPS = 3
_REBINDING = ("STORE_FAST", "DELETE_FAST", "STORE_DEREF", "DELETE_DEREF")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(frozen=True, eq=False)
class Call:
    """A frame's function, called again with the arguments that it has."""

    frame: FrameType
    callers: Sequence[Instruction] = ()
    """The traceback's way to the frame. The stacks of a re-run go on from it."""
    passes: int = _USUAL_PASSES
    """A graph that outlives its step fails only in a later pass."""
    bindings: Mapping[str, object] = field(default_factory=dict)
    """Globals that are to have other values than the failure has left."""

    @property
    def extent(self) -> Extent:
        return Extent(Part.CALL, (self.frame.f_code.co_qualname,))

    def parts(self) -> tuple[FunctionType, list[Any], dict[str, Any]]:
        """Return the function, and its positional and keyword arguments."""
        code, variables = self.frame.f_code, self.frame.f_locals
        names, rest, keywords, _ = inspect.getargvalues(self.frame)
        cells = tuple(
            CellType(variables[name]) if name in variables else CellType()
            for name in code.co_freevars
        )
        return (
            FunctionType(code, self.frame.f_globals, None, None, cells),
            [
                *(variables[name] for name in names[: code.co_argcount]),
                *variables.get(rest or "", ()),
            ],
            {name: variables[name] for name in names[code.co_argcount :]}
            | variables.get(keywords or "", {}),
        )


@dataclass(frozen=True, eq=False)
class Resumed:
    """One statement of a frame, or the body of one of its loops, inside its `with` blocks."""

    frame: FrameType
    source: Source
    node: Any
    """The statement, or the loop."""
    failed_line: int
    callers: Sequence[Instruction] = ()
    passes: int = _USUAL_PASSES
    pinned: bool = False
    """Keep the batch and the random numbers that the failed pass drew, and take random branches."""
    within: Any = None
    """The `with watch():` that it stands in, or is. Nothing outside that is run."""
    bindings: Mapping[str, object] = field(default_factory=dict)

    @property
    def is_loop(self) -> bool:
        return isinstance(self.node, LOOPS)

    @property
    def extent(self) -> Extent:
        part = Part.STATEMENT
        if self.node is self.within:
            part = Part.BLOCK
        elif self.is_loop:
            part = Part.PINNED_LOOP_BODY if self.pinned else Part.LOOP_BODY
        return Extent(part, (f"{self.source.label}:{self.node.lineno}",))

    @property
    def variables(self) -> dict[str, Any] | None:
        """The locals that the statements mention, or None at the top of a cell or file."""
        if is_top_level(self.frame.f_code):
            return None
        first = self.frame.f_code.co_varnames[:1]  # `super()` takes it for `self`
        around = [n for n in self.source.ancestors(self.node) if isinstance(n, ast.With)]
        parts = [self.node, *(item for block in around for item in block.items)]
        used = {n.id for part in parts for n in ast.walk(part) if isinstance(n, ast.Name)}
        # An edit of the user's code may bring in any other.
        names = {*first, *used} if is_library(self.frame.f_code.co_filename) else self.source.names
        found = dict(self.frame.f_locals)
        return {name: found[name] for name in (*first, *found) if name in found and name in names}

    def tree(self, version: Source, rewrite: Callable[[list[Any]], list[Any]]) -> ast.Module:
        """Return the step's syntax in a version of its source.

        `rewrite` may leave statements out.
        """
        node = self._node_in(version)
        statements = node.body if self.is_loop or self.node is self.within else [node]
        statements = [*map(_pinned, statements)] if self.pinned else statements
        passes = ast.Name(PASSES, ast.Load())
        loop = ast.For(ast.Name("_", ast.Store()), passes, statements, [], lineno=node.lineno)
        body: list[ast.stmt] = [*self._rewinds(), ast.copy_location(loop, node)]
        scope = version.scope(node)
        for outer in itertools.takewhile(lambda n: n is not scope, version.ancestors(node)):
            if isinstance(outer, ast.With) and outer.lineno > getattr(self.within, "lineno", 0):
                body = [ast.copy_location(ast.With(outer.items, body), outer)]
        body = rewrite(body)
        if (variables := self.variables) is not None:
            template = (
                f"def {RESUME}(__class__):\n def {scope.name}({', '.join(variables)}): pass\n"
                f" return {scope.name}"
            )
            maker: Any = ast.parse(template).body[0]
            for part in ast.walk(maker):
                ast.copy_location(part, node)
            maker.body[0].body = [n for n in scope.body if isinstance(n, ast.Global)] + body
            maker.body[0].name = maker.body[1].value.id = scope.name + RESUMED
            body = [maker]
        return ast.fix_missing_locations(ast.Module(body, []))

    def _node_in(self, version: Source) -> Any:
        if version is self.source:
            return self.node
        alike = [n for n in version.nodes if type(n) is type(self.node)]
        same = (n for n in alike if version.original_lines.get(n.lineno) == self.node.lineno)
        return next(same, None) or min(alike, key=lambda n: abs(n.lineno - self.node.lineno))

    def _rewinds(self) -> Iterator[ast.stmt]:
        """Undo `step += 1`, where the failed pass had got past it."""
        for statement in self.node.body if self.is_loop else ():
            if (
                isinstance(statement, ast.AugAssign)
                and isinstance(statement.op, ast.Add)
                and isinstance(statement.value, ast.Constant)
                and type(statement.value.value) is int
                and statement.lineno < self.failed_line
            ):
                rewind = copy.copy(statement)
                rewind.op = ast.Sub()
                yield rewind


Step = Call | Resumed


def steps_of(
    frames: Sequence[FrameType],
    path: Sequence[Instruction],
    sources: SourceIndex,
    cell: int | None,
    is_in_graph: Callable[[object], bool],
    block: Resumed | None = None,
    in_libraries: bool = False,
) -> Iterator[Step]:
    """Yield the steps that a traceback offers, smallest first.

    One that starts from a tensor in the graph is passed over, since it cannot build that again.
    A library's statements and loops are taken only where a callee has lost its arguments, or
    `in_libraries`.
    """
    loops, callee_lost_arguments = 0, False
    for depth in reversed(range(len(frames))):
        frame, code = frames[depth], frames[depth].f_code
        is_own = not is_library(code.co_filename)
        within = block.node if block and block.frame.f_code is code else None
        if runs_as_it_is(frame):
            continue
        is_function = not is_top_level(code)
        if is_function and (code.co_name.startswith("<") or code.co_flags & _SUSPENDS):
            continue
        variables, parameters = frame.f_locals, _parameters(frame)
        is_inside_step = any(is_in_graph(variables.get(name)) for name in parameters)
        if is_own or ((in_libraries or callee_lost_arguments) and not is_inside_step):
            source, node = _statement(path[: depth + 1], sources, cell)
            if source and node:
                read = (n.id for n in ast.walk(node) if isinstance(n, ast.Name))
                if not hasattr(node, "body") and not any(
                    is_in_graph(variables.get(n)) for n in read
                ):
                    yield Resumed(frame, source, node, node.lineno, path[:depth], within=within)
                inside = [n for n in source.loops(node) if n.lineno > getattr(within, "lineno", 0)]
                for loop in inside[: _MOST_LOOPS - loops]:
                    loops += is_own
                    body = Resumed(frame, source, loop, node.lineno, path[:depth], within=within)
                    if any(map(_draws, loop.body)):
                        yield replace(body, pinned=True)
                    yield body
        if is_function and not (within or is_inside_step) and set(variables) >= set(parameters):
            yield Call(frame, path[:depth])
        steps = dis.get_instructions(code) if is_function else ()
        callee_lost_arguments = any(
            step.opname.startswith(_REBINDING) and _names(step.argval) & set(parameters)
            for step in steps
        )


def block_at(frame: FrameType, line: int, sources: SourceIndex) -> Resumed | None:
    """Return the `with` block that a frame of a file entered at `line`."""
    source = sources.file(frame.f_code.co_filename)
    blocks = (
        [n for n in source.nodes_on_line.get(line, ()) if isinstance(n, ast.With)] if source else []
    )
    if source is None or not blocks:
        return None
    return Resumed(frame, sources.bound(source), blocks[-1], line, passes=1, within=blocks[-1])


def _names(argument: Any) -> set[str]:
    return set(argument) if isinstance(argument, tuple) else {argument}


def _parameters(frame: FrameType) -> list[str]:
    names, rest, keywords, _ = inspect.getargvalues(frame)
    return [*names, *filter(None, [rest, keywords])]


def _statement(
    path: Sequence[Instruction], sources: SourceIndex, cell: int | None
) -> tuple[Source | None, Any]:
    code, lasti = path[-1]
    if is_library(code.co_filename):
        source, line = sources.library_file(code.co_filename), line_of(code, lasti)
        around = source.nodes_on_line.get(line, []) if source else []
        return source, next((n for n in around[::-1] if isinstance(n, ast.stmt)), None)
    site = sources.site(path, cell)
    node = site and sources.node(site)
    if not site or not node or is_top_level(code) != (site.function is None):
        return None, None
    return sources.source_of(site), sources.source_of(site).statement(node)


def _draws(statement: ast.stmt) -> bool:
    """Whether it is like `x, y = next(batches)` or `if random.random() < p:`."""
    if isinstance(statement, ast.If):
        calls = list(ast.walk(statement.test))
    elif isinstance(statement, ast.Assign) and not isinstance(statement.targets[0], ast.Subscript):
        calls = [statement.value]
    else:
        return False
    return any(map(is_draw, calls))


def _pinned(statement: ast.stmt) -> ast.stmt:
    if not _draws(statement):
        return statement
    if isinstance(statement, ast.If):
        return ast.copy_location(ast.If(ast.Constant(True), statement.body, []), statement)
    return ast.copy_location(ast.Pass(), statement)

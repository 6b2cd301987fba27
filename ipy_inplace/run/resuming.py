"""Turn a loop that failed into code that runs its body again, from where the failure left off."""

from __future__ import annotations

import ast
import copy
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ipy_inplace.source.text import LOOPS, Source

PASSES = "_ipy_inplace_passes"
"""The global that the resumed loop iterates over."""

_PINNED_PASSES = 4
_DRAW = re.compile(r"next|rand\w*|sample|choices?|uniform|multinomial|bernoulli")


@dataclass(frozen=True, eq=False)
class LoopBody:
    unit: Source
    index: int
    """Among the unit's loops. It stays the same when a fix is applied."""
    failed_line: int
    module: ModuleType | None
    """Whose globals it runs in; None for the notebook's."""
    variables: dict[str, Any] | None
    """The locals, if the loop is in a function."""
    pinned: bool = False
    """Keep the batch and the random numbers that the failed pass drew, and take random branches."""

    @property
    def description(self) -> str:
        draws = ", with its last draws and its random branches taken," * self.pinned
        return f"the body of the loop at {self.unit.label}:{self._loop(self.unit).lineno}{draws}"

    @property
    def has_draws(self) -> bool:
        return any(map(_draws, self._loop(self.unit).body))

    def passes(self) -> Iterator[int]:
        return iter(range(_PINNED_PASSES)) if self.pinned else itertools.count()

    def function_name(self) -> str:
        return f"{self.unit.scope(self._loop(self.unit)).name} (resumed)"

    def tree(self, unit: Source) -> ast.Module:
        """Of a version of the unit: the body in its `with` blocks, in a function if need be."""
        loop = self._loop(unit)
        statements = [*map(_pinned, loop.body)] if self.pinned else loop.body
        head = ast.For(ast.Name("_", ast.Store()), ast.Name(PASSES, ast.Load()), statements, [])
        body: list[Any] = [*self._rewinds(), head]
        scope = unit.scope(loop)
        for outer in itertools.takewhile(lambda node: node is not scope, unit.ancestors(loop)):
            if isinstance(outer, ast.With):
                body = [ast.With(outer.items, body)]
        if self.variables is not None:
            function: Any = ast.parse(f"def resumed({', '.join(self.variables)}): pass").body[0]
            function.name = self.function_name()
            function.body = [node for node in scope.body if isinstance(node, ast.Global)] + body
            body = [function]
        for statement in (head, *body):
            ast.copy_location(statement, loop)
        return ast.fix_missing_locations(ast.Module(body, []))

    def _loop(self, unit: Source) -> Any:
        return [node for node in unit.nodes if isinstance(node, LOOPS)][self.index]

    def _rewinds(self) -> Iterator[ast.stmt]:
        """Undo `step += 1`, where the failed pass had got past it."""
        for statement in self._loop(self.unit).body:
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


def _draws(statement: ast.stmt) -> bool:
    """Whether it is like `x, y = next(batches)` or `if random.random() < p:`."""
    if isinstance(statement, ast.If):
        calls = list(ast.walk(statement.test))
    elif isinstance(statement, ast.Assign) and not isinstance(statement.targets[0], ast.Subscript):
        calls = [statement.value]
    else:
        return False
    functions = (call.func for call in calls if isinstance(call, ast.Call))
    return any(_DRAW.fullmatch(getattr(f, "attr", getattr(f, "id", ""))) for f in functions)


def _pinned(statement: ast.stmt) -> ast.stmt:
    if not _draws(statement):
        return statement
    if isinstance(statement, ast.If):
        return ast.copy_location(ast.If(ast.Constant(True), statement.body, []), statement)
    return ast.copy_location(ast.Pass(), statement)

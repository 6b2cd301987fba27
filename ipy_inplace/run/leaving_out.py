"""Statements that a re-run goes without.

A statement is left out once it has reached for something that a re-run may not have: logging,
saving, plotting and downloading all do. What it would have assigned keeps the value that the user's
own run gave it. Past the failing line, calls of libraries are left out unless they are tensor work.
"""

from __future__ import annotations

import ast
import copy
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from ipy_inplace.core.outcomes import Declined
from ipy_inplace.core.places import Frame
from ipy_inplace.sandbox.effects.switches import is_work
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.ownership import is_users_module
from ipy_inplace.source.syntax.statements import BLOCKS, changed_statements, head
from ipy_inplace.source.syntax.variables import bound_names, used_names
from ipy_inplace.source.text import Source, names_a_module

UNAVAILABLE = "_ipy_inplace_unavailable"
"""The builtin that stands for the result of a statement that was left out."""
ANNOUNCE = "_ipy_inplace_left_out"
"""The builtin that is called in its place, with the names that it reads."""

_TORCH_WORK = (
    "nn",
    "autograd",
    "optim",
    "linalg",
    "fft",
    "special",
    "distributions",
    "func",
    "amp",
)
_TORCH_OTHERS = ("set_", "use_", "save", "compile", "seed")

StatementKey = tuple[str, int, str]
"""A source's key, a line of the user's own text, and the statement's first line of code."""


class LeftOut:
    """The statements, for all runs of one investigation, so that they stay comparable."""

    def __init__(self, sources: SourceIndex, failing: Iterable[Frame]) -> None:
        self.reasons: dict[StatementKey, Declined] = {}
        self._sources = sources
        self._failing: set[tuple[str, int]] = set()
        self._unreached: set[StatementKey] = set()
        self.note_failure(failing)

    def note_failure(self, frames: Iterable[Frame]) -> None:
        """Take the user's frames of the traceback, which are never left out."""
        for frame in frames:
            if node := self._sources.node(frame):
                source = self._sources.source_of(frame)
                self._failing.add((source.key, source.statement(node).lineno))
                self._unreached.update(_key(source, n) for n in _other_work_after(source, node))

    @property
    def is_any(self) -> bool:
        return bool(self.reasons or self._unreached)

    def touches(self, source: Source) -> bool:
        return any(key[0] == source.key for key in (*self.reasons, *self._unreached))

    def add(self, declined: Declined, outermost: bool) -> bool:
        """Leave out a statement of the stack. False if the failure needs them all."""
        frames = declined.site.own_frames if declined.site else []
        keys = []
        for frame in frames[::-1]:
            node = self._sources.node(frame)
            source = self._sources.source_of(frame)
            key = node and _key(source, source.statement(node))
            if not key or key[:2] in self._failing:
                break
            keys.append(key)
        for key in keys[::-1] if outermost else keys:
            if key not in self.reasons:
                self.reasons[key] = declined
                return True
        return False

    def takes_edit(self, edits: Mapping[str, Source], since: Container[StatementKey]) -> bool:
        """Whether a statement that an edit has changed is among those added after `since`."""
        added = {key for key in self.reasons if key not in since}
        return any(
            _key(edited, statement) in added
            for edited in edits.values()
            for _, new in changed_statements(edited.original or edited, edited)
            for statement in (ast.walk(new) if new and added else ())
            if isinstance(statement, ast.stmt)
        )

    def lines_in(self, sources: Iterable[Source]) -> set[tuple[str, int]]:
        """Return the key and the first line of each statement that is left out of the sources."""
        touched = filter(self.touches, sources)
        return {
            (s.key, node.lineno) for s in touched for node in s.statements if self._has(s, node)
        }

    def assigned_names(self, source: Source) -> set[str]:
        statements = [n for n in source.nodes if self._has(source, n)]
        # Without its condition, neither branch runs.
        branches = (part for n in statements if isinstance(n, ast.If) for part in ast.walk(n))
        statements += [part for part in branches if isinstance(part, ast.stmt)]
        return {name for node in statements for name in bound_names(head(node))}

    def rewritten(self, source: Source, statements: list[ast.stmt]) -> list[ast.stmt]:
        """Return copies of the statements, without those that are left out."""
        result: list[ast.stmt] = []
        for original in statements:
            node = copy.copy(original)
            for name in BLOCKS:
                if isinstance(block := getattr(node, name, None), list):
                    setattr(node, name, self.rewritten(source, block))
            result += self._instead(source, node) if self._has(source, original) else [node]
        return result

    def _has(self, source: Source, node: ast.AST) -> bool:
        if not isinstance(node, ast.stmt):
            return False
        line = source.original_lines.get(node.lineno, 0) if source.original else node.lineno
        keys = [key for key in (*self.reasons, *self._unreached) if key[:2] == (source.key, line)]
        return bool(keys) and _key(source, node) in keys

    def _instead(self, source: Source, node: Any) -> list[ast.stmt]:
        kept = "try: {0}\nexcept NameError: {0} = " + UNAVAILABLE
        # A block's own object is closed by now, so it is of no use.
        form = "{0} = " + UNAVAILABLE if isinstance(node, ast.With) else kept
        code = "\n".join(form.format(name) for name in sorted(bound_names(head(node))))
        if _key(source, node) in self.reasons:  # so that the uses of `self.log` are left out too
            missing = "\ntry: {0}\nexcept AttributeError: {0} = " + UNAVAILABLE
            attributes = (t for t in getattr(node, "targets", ()) if isinstance(t, ast.Attribute))
            code += "".join(missing.format(ast.unparse(target)) for target in attributes)
        # The body of a loop or a `with` still runs.
        read = used_names(node if isinstance(node, ast.If) else head(node))
        result: list[ast.stmt] = ast.parse(f"{ANNOUNCE}({sorted(read)})\n{code}").body
        if isinstance(node, ast.Return):
            result += ast.parse(f"return {UNAVAILABLE}").body
        once: Any = ast.parse("for _ in (0, 1): pass\nif False: pass").body
        for part in (inner for outer in (*result, *once) for inner in ast.walk(outer)):
            ast.copy_location(part, node)
        result += self._bindings_in(source, node)
        loop, dead = once
        # As dead code, it still makes the function's closure and locals what they were.
        dead.body = [node]
        if isinstance(node, (ast.For, ast.While)):
            loop.body = node.body
            return [dead, *result, loop]
        if isinstance(node, ast.With):
            return [dead, *result, *node.body]
        branches = (getattr(node, name, []) for name in ("body", "orelse"))
        needed = (
            b for b in branches if isinstance(node, ast.If) and self._holds_failure(source, b)
        )
        return [dead, *result, *next(needed, [])]

    def _bindings_in(self, source: Source, node: ast.stmt) -> list[ast.stmt]:
        """Return each `:=` of a call as a statement, unless that is the part that was refused."""
        if not isinstance(node, ast.Expr) or not isinstance(call := node.value, ast.Call):
            return []
        reason = self.reasons.get(_key(source, node))
        refused = (
            [frame.split()[1] for frame in reason.site.own_frames] if reason and reason.site else []
        )
        return [
            ast.copy_location(ast.Expr(part), part)
            for argument in (*call.args, *(keyword.value for keyword in call.keywords))
            for part in _outermost_bindings(argument)
            if not any(text in source.text_of(part) for text in refused)
        ]

    def _holds_failure(self, source: Source, block: list[ast.stmt]) -> bool:
        lines = (getattr(part, "lineno", 0) for node in block for part in ast.walk(node))
        moved = source.original_lines if source.original else {}
        return any((source.key, moved.get(line, line)) in self._failing for line in lines)


def _outermost_bindings(node: ast.AST) -> Iterator[ast.NamedExpr]:
    if isinstance(node, ast.NamedExpr):
        yield node
    elif not isinstance(node, (ast.Lambda, ast.IfExp, ast.BoolOp)) and not hasattr(
        node, "generators"
    ):
        for child in ast.iter_child_nodes(node):
            yield from _outermost_bindings(child)


def _key(source: Source, statement: ast.stmt) -> StatementKey:
    line = source.original_lines.get(statement.lineno, 0) if source.original else statement.lineno
    (first, column), _ = source.span(statement)
    return source.key, line, source.plain.lines[first - 1][column:]


def _other_work_after(source: Source, failed: ast.stmt) -> Iterator[ast.stmt]:
    """Yield the simple statements past the failure that assign to a library, or call one.

    Calls in a loop around the failure stay, since its earlier passes may have needed them.
    """
    scope, loops, statement = source.scope(failed), source.loops(failed), source.statement(failed)
    end = (loops[-1] if loops else statement).end_lineno
    for node in source.nodes:
        is_simple = isinstance(node, (ast.Expr, ast.Assign))
        if is_simple and node.lineno > statement.end_lineno and source.scope(node) is scope:
            paths = [call.func for call in ast.walk(node) if isinstance(call, ast.Call)]
            called = [_dotted(source, path) for path in paths] if node.lineno > end else []
            is_setting = any(_dotted(source, target) for target in getattr(node, "targets", ()))
            if is_setting or not all(map(_is_tensor_work, filter(None, called))):
                yield node


def _dotted(source: Source, node: Any) -> list[str]:
    """Return `torch`, `hub` and `set_dir` for `th.hub.set_dir`, if that is a library's."""
    attributes: list[str] = []
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        attributes.insert(0, getattr(node, "attr", "[]"))
        node = node.value
    if not attributes or not names_a_module(node):
        return []
    module = source.modules[node.id]
    return [] if is_users_module(sys.modules.get(module)) else [*module.split("."), *attributes]


def _is_tensor_work(path: list[str]) -> bool:
    if path[0] != "torch":
        is_pure = path[0] == "einops" or is_work(".".join(path))
        return is_pure and not path[-1].startswith(_TORCH_OTHERS)
    return path[1] in _TORCH_WORK if len(path) > 2 else not path[1].startswith(_TORCH_OTHERS)

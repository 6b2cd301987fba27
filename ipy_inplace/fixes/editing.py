"""Edits as replacements of text, so that the user's formatting and comments stay as they are."""

from __future__ import annotations

import ast
import itertools
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.records import Frame, Site
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.text import Source

_TORCH = re.compile(r"(?<![\w.])torch\.")
_ATOMIC = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Constant)


class Replacement(NamedTuple):
    unit: Source
    start: int
    end: int
    text: str


class CannotEdit(Exception):
    """The statement shares its line in a way that the edit cannot respect."""


@dataclass(frozen=True)
class Candidate:
    """An edit that a rule proposes."""

    title: str
    replacements: Sequence[Replacement]
    changes: str | None = None
    """How it changes the training. Without it, the gradients must equal the reference."""
    is_root_cause: bool = False
    """Matching the reference would keep the bug, so this goes before any verified fix."""
    rebuilds: bool = False
    """It takes effect only when the model is built again."""
    is_last_resort: bool = False
    """It is offered only if nothing else works."""
    needs_reference: bool = False
    """It may lose the write or a gradient, so it is offered only once it has been compared."""
    is_search: bool = False
    """It edits code that is not known to have touched the tensor, so it is never a guess."""


@dataclass(frozen=True)
class SourceNode:
    """A node in its cell or file."""

    unit: Source
    node: Any

    def at(self, node: Any) -> SourceNode:
        return SourceNode(self.unit, node)

    @property
    def text(self) -> str:
        return self.unit.source(self.node)

    @property
    def operand(self) -> str:
        """The text, in brackets if an operator or a method call beside it could split it."""
        return self.text if isinstance(self.node, _ATOMIC) else f"({self.text})"

    @property
    def statement(self) -> SourceNode:
        return self.at(self.unit.statement(self.node))

    @property
    def scope(self) -> Any:
        return self.unit.scope(self.node)

    @property
    def offsets(self) -> tuple[int, int]:
        start, end = self.unit.span(self.node)
        return self.unit.offset(start), self.unit.offset(end)

    def contains(self, other: SourceNode) -> bool:
        return other.unit is self.unit and self.node in (
            other.node,
            *self.unit.ancestors(other.node),
        )

    def replace(self, text: str) -> Replacement:
        return Replacement(self.unit, *self.offsets, text)

    def prefix(self, text: str) -> Replacement:
        return Replacement(self.unit, self.offsets[0], self.offsets[0], text)

    def call(self, method: str) -> Replacement:
        return self.replace(f"{self.operand}.{method}()")

    def remove_argument(self, argument: Any) -> Replacement:
        """From this call, with its comma."""
        parts = sorted([*self.node.args, *self.node.keywords], key=lambda n: self.at(n).offsets)
        index = parts.index(argument)
        start, end = self.at(argument).offsets
        if index + 1 < len(parts):
            end = self.at(parts[index + 1]).offsets[0]
        elif index:
            start = self.unit.text.rindex(",", 0, start)
        else:
            end += len(re.match(r"(\s*,)?", self.unit.text[end:])[0])  # type: ignore[index]
        return Replacement(self.unit, start, end, "")

    def add_argument(self, text: str) -> Replacement:
        parts = [self.at(n).offsets[1] for n in (*self.node.args, *self.node.keywords)]
        end = max(parts, default=self.offsets[1] - 1)
        return Replacement(self.unit, end, end, f", {text}" if parts else text)

    # The rest is for statements.

    @property
    def has_own_lines(self) -> bool:
        (line, column), (last, end) = self.unit.span(self.node)
        before, after = self.unit.lines[line - 1][:column], self.unit.lines[last - 1][end:]
        is_first = not before.strip() or self.unit.plain.timed.get(line) == column
        return is_first and after.strip(" \t;")[:1] in ("", "#")

    @property
    def lines(self) -> str:
        """The statement with its comment, moved to the left margin."""
        if not self.has_own_lines:
            return self.text
        whole = self.unit.lines[self.node.lineno - 1 : self.node.end_lineno]
        margin = self.unit.indentation(self.node.lineno)
        return "\n".join(line.removeprefix(margin) for line in whole)

    def insert_before(self, code: str, margin_of: SourceNode | None = None) -> Replacement:
        if self.has_own_lines:
            start, text = (
                self.unit.offset((self.node.lineno, 0)),
                (margin_of or self)._laid_out(code),
            )
            return Replacement(self.unit, start, start, text + self._newline)
        return self.prefix(f"{_one_line(code)}; ")

    def insert_after(self, code: str) -> Replacement:
        if self.has_own_lines:
            last = self.node.end_lineno
            end = self.unit.offset((last, len(self.unit.lines[last - 1])))
            return Replacement(self.unit, end, end, self._newline + self._laid_out(code))
        return Replacement(self.unit, self.offsets[1], self.offsets[1], f"; {_one_line(code)}")

    def remove(self) -> Replacement:
        if not self.has_own_lines or len(self.unit.block(self.node)) == 1:
            return self.replace("pass")
        return self.remove_lines()

    def remove_lines(self) -> Replacement:
        start, end = (self.node.lineno, 0), (self.node.end_lineno + 1, 0)
        return Replacement(self.unit, self.unit.offset(start), self.unit.offset(end), "")

    def rewrite(self, code: str) -> Replacement:
        """Put other lines in the place of this statement's."""
        if not self.has_own_lines:
            raise CannotEdit
        first, last = self.node.lineno, self.node.end_lineno
        start, end = map(self.unit.offset, [(first, 0), (last, len(self.unit.lines[last - 1]))])
        return Replacement(self.unit, start, end, self._laid_out(code))

    def wrap(self, header: str) -> Replacement:
        return self.rewrite(f"{header}\n{self.indented}")

    @property
    def indented(self) -> str:
        """`lines`, one level in, as this unit indents."""
        indents = (self.unit.indentation(n + 1) for n in range(len(self.unit.lines)))
        return textwrap.indent(self.lines, min(filter(None, indents), key=len, default="    "))

    @property
    def _newline(self) -> str:
        return "\r\n" if "\r\n" in self.unit.text else "\n"

    def _laid_out(self, code: str) -> str:
        indented = textwrap.indent(code, self.unit.indentation(self.node.lineno))
        return indented.replace("\n", self._newline)


def _one_line(code: str) -> str:
    if "\n" in code or "#" in code:
        raise CannotEdit
    return code


@dataclass(frozen=True)
class FixContext:
    """A fault, with its lines as syntax. Each list runs from the cell to the innermost line."""

    fault: Fault
    others: Sequence[Fault]
    """The further faults of the same run."""
    sources: SourceIndex
    units: Sequence[Source]
    """The cells and files to search, in their edited versions, newest first."""

    def spot(self, frame: Frame | None) -> SourceNode | None:
        node = frame and self.sources.node(frame)
        if not frame or not node:
            return None
        # The frames above a step are the user's own run's, and so point into unedited text.
        unit = self.sources.unit(frame)
        is_outdated = any(new.key == unit.key and new.text != unit.text for new in self.units)
        return None if is_outdated else SourceNode(unit, node)

    def _spots(self, site: Site | None) -> list[SourceNode]:
        return [spot for frame in (site.own_frames if site else ()) if (spot := self.spot(frame))]

    @property
    def write(self) -> SourceNode | None:
        return self.spot(self.fault.finding.written)

    @property
    def save(self) -> SourceNode | None:
        return next(reversed(self.saves), None)

    @property
    def writes(self) -> list[SourceNode]:
        return self._spots(self.fault.finding.written)

    @property
    def saves(self) -> list[SourceNode]:
        """Up to the call of compiled code, inside which a copy would be optimised away."""
        stack = self.fault.finding.saved.stack if self.fault.finding.saved else ()
        outside = list(itertools.takewhile(lambda frame: not _is_compiler(frame), stack))
        is_inside = len(outside) < len(stack) and not self._is_written_under(
            stack[len(outside) - 1]
        )
        frames = [frame for frame in (outside if is_inside else stack) if not frame.library]
        return [spot for frame in frames if (spot := self.spot(frame))]

    def _is_written_under(self, call: Frame) -> bool:
        written = self.fault.finding.written
        return written is not None and call in written.stack

    def about(self, fault: Fault) -> FixContext:
        return replace(self, fault=fault, others=())

    @property
    def backwards(self) -> list[SourceNode]:
        finding = self.fault.finding
        return self._spots(self.fault.backward_call or finding.backward or finding.needed)

    def everywhere(self, kind: Any) -> Iterator[SourceNode]:
        return (
            SourceNode(u, node)
            for u in map(self.sources.bound, self.units)
            for node in u.nodes
            if isinstance(node, kind)
        )


def _is_compiler(frame: Frame) -> bool:
    return frame.library and "_dynamo" in (frame.file or "")


def _with_own_name_for_torch(replacements: Iterable[Replacement]) -> Iterator[Replacement]:
    """Rules write `torch.`, which the user may have imported under another name, or not at all."""
    imported = set()
    for change in replacements:
        unit, old = change.unit, change.unit.text[change.start : change.end]
        aliases = [name for name, module in unit.modules.items() if module == "torch"]
        if "torch" in aliases or not _TORCH.search(change.text) or _TORCH.search(old):
            yield change
        elif aliases:
            yield change._replace(text=_TORCH.sub(f"{aliases[0]}.", change.text))
        else:
            yield change
            if unit not in imported:
                imported.add(unit)
                statements = (n for n in unit.nodes if isinstance(n, ast.stmt))
                first = next(n for n in statements if not _must_come_first(n))
                yield SourceNode(unit, first).insert_before("import torch")


def _must_come_first(statement: Any) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or getattr(statement, "module", None) == "__future__"


def applied(replacements: Iterable[Replacement]) -> dict[str, Source]:
    """The edited units by key."""
    by_unit: dict[str, list[Replacement]] = {}
    for replacement in _with_own_name_for_torch(replacements):
        by_unit.setdefault(replacement.unit.key, []).append(replacement)
    edited = {}
    for key, changes in by_unit.items():
        unit = changes[0].unit
        text, limit = unit.text, len(unit.text)
        for change in sorted(changes, key=lambda change: change[1:3], reverse=True):
            if change.end > limit or change.unit.text != unit.text:
                raise CannotEdit
            text, limit = text[: change.start] + change.text + text[change.end :], change.start
        edited[key] = unit.edited(text)
    return edited


def method_name(node: Any) -> str | None:
    """`step` for `opt.step()`, as a statement or an expression; `f` for `f()`."""
    call = node.value if isinstance(node, ast.Expr) else node
    function = call.func if isinstance(call, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", None)


def keyword(call: Any, name: str) -> Any:
    return next((k for k in getattr(call, "keywords", ()) if k.arg == name), None)


def reads(node: ast.AST) -> set[str]:
    """The variables, attributes included, that a piece of code reads."""
    parts = [part for part in ast.walk(node) if isinstance(part, (ast.Name, ast.Attribute))]
    updated = {part.target for part in ast.walk(node) if isinstance(part, ast.AugAssign)}
    return {ast.unparse(p) for p in parts if isinstance(p.ctx, ast.Load) or p in updated}


def binds(node: ast.AST) -> set[str]:
    parts = (part for part in ast.walk(node) if isinstance(part, (ast.Name, ast.Attribute)))
    loops = (part for part in ast.walk(node) if isinstance(part, ast.comprehension))
    inner = {part for loop in loops for part in ast.walk(loop.target)}
    return {ast.unparse(p) for p in parts if isinstance(p.ctx, ast.Store) and p not in inner}


def is_read_later(spot: SourceNode, variable: str) -> bool:
    """Whether a later statement of the same function reads the variable."""
    end = spot.statement.node.end_lineno, spot.statement.node.end_col_offset
    later = (n for n in ast.walk(spot.scope) if isinstance(n, ast.stmt))
    return any(variable in reads(n) for n in later if (n.lineno, n.col_offset) >= end)

"""Edits as replacements of text, so that the user's formatting and comments stay as they are."""

from __future__ import annotations

import ast
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ipy_inplace.source.syntax.variables import reads
from ipy_inplace.source.text import Source

_TORCH = re.compile(r"(?<![\w.])torch\.")
_ATOMIC = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.Constant)


class Replacement(NamedTuple):
    source: Source
    start: int
    end: int
    text: str


class CannotEdit(Exception):
    """The statement shares its line in a way that the edit cannot respect."""


@dataclass(frozen=True)
class SourceNode:
    """A node in its cell or file."""

    source: Source
    node: Any

    def at(self, node: ast.AST) -> SourceNode:
        return SourceNode(self.source, node)

    @property
    def text(self) -> str:
        return self.source.text_of(self.node)

    @property
    def label(self) -> str:
        return f"{self.source.label}:{self.node.lineno}"

    @property
    def operand(self) -> str:
        """The text, in brackets if an operator or a method call beside it could split it."""
        return self.text if isinstance(self.node, _ATOMIC) else f"({self.text})"

    @property
    def statement(self) -> SourceNode:
        return self.at(self.source.statement(self.node))

    @property
    def scope(self) -> Any:
        return self.source.scope(self.node)

    @property
    def offsets(self) -> tuple[int, int]:
        start, end = self.source.span(self.node)
        return self.source.offset(start), self.source.offset(end)

    def contains(self, other: SourceNode) -> bool:
        return other.source is self.source and self.node in (
            other.node,
            *self.source.ancestors(other.node),
        )

    def replace(self, text: str) -> Replacement:
        return Replacement(self.source, *self.offsets, text)

    def prefix(self, text: str) -> Replacement:
        return Replacement(self.source, self.offsets[0], self.offsets[0], text)

    def call(self, method: str) -> Replacement:
        return self.replace(f"{self.operand}.{method}()")

    def remove_argument(self, argument: ast.AST) -> Replacement:
        """Remove an argument from this call, with its comma."""
        parts = sorted([*self.node.args, *self.node.keywords], key=lambda n: self.at(n).offsets)
        index = parts.index(argument)
        start, end = self.at(argument).offsets
        if index + 1 < len(parts):
            end = self.at(parts[index + 1]).offsets[0]
        elif index:
            start = self.source.text.rindex(",", 0, start)
        else:
            end += len(re.match(r"(\s*,)?", self.source.text[end:])[0])  # type: ignore[index]
        return Replacement(self.source, start, end, "")

    def add_argument(self, text: str) -> Replacement:
        parts = [self.at(n).offsets[1] for n in (*self.node.args, *self.node.keywords)]
        end = max(parts, default=self.offsets[1] - 1)
        return Replacement(self.source, end, end, f", {text}" if parts else text)

    # The rest is for statements.

    @property
    def has_own_lines(self) -> bool:
        (line, column), (last, end) = self.source.span(self.node)
        before, after = self.source.lines[line - 1][:column], self.source.lines[last - 1][end:]
        is_first = not before.strip() or self.source.plain.timed.get(line) == column
        return is_first and after.strip(" \t;")[:1] in ("", "#")

    @property
    def lines(self) -> str:
        """The statement with its comment, moved to the left margin."""
        return self.lines_with(())

    def lines_with(self, edits: Iterable[Replacement]) -> str:
        """Return `lines`, with those of the edits made that lie within the statement."""
        start, end = self.offsets
        text = self.source.text
        if self.has_own_lines:
            last = self.node.end_lineno
            start = self.source.offset((self.node.lineno, 0))
            end = self.source.offset((last, len(self.source.lines[last - 1])))
        for edit in sorted(filter(self.holds, edits), key=lambda edit: -edit.start):
            text = text[: edit.start] + edit.text + text[edit.end :]
            end += len(edit.text) - (edit.end - edit.start)
        margin = self.source.indentation(self.node.lineno) if self.has_own_lines else ""
        return "\n".join(line.removeprefix(margin) for line in re.split(r"\r?\n", text[start:end]))

    def holds(self, edit: Replacement) -> bool:
        start, end = self.offsets
        return edit.source is self.source and start <= edit.start and edit.end <= end

    def insert_before(self, code: str, margin_of: SourceNode | None = None) -> Replacement:
        if self.has_own_lines:
            start, text = (
                self.source.offset((self.node.lineno, 0)),
                (margin_of or self)._laid_out(code),
            )
            return Replacement(self.source, start, start, text + self._newline)
        return self.prefix(f"{_one_line(code)}; ")

    def insert_after(self, code: str) -> Replacement:
        if self.has_own_lines:
            last = self.node.end_lineno
            end = self.source.offset((last, len(self.source.lines[last - 1])))
            return Replacement(self.source, end, end, self._newline + self._laid_out(code))
        return Replacement(self.source, self.offsets[1], self.offsets[1], f"; {_one_line(code)}")

    def remove(self) -> Replacement:
        block = self.source.block(self.node)
        for before in block[: block.index(self.node)][-1:]:
            if before.end_lineno == self.node.lineno:  # with its semicolon
                return Replacement(self.source, self.at(before).offsets[1], self.offsets[1], "")
        if not self.has_own_lines or len(block) == 1:
            return self.replace("pass")
        return self.remove_lines()

    def remove_lines(self) -> Replacement:
        start, end = (self.node.lineno, 0), (self.node.end_lineno + 1, 0)
        return Replacement(self.source, self.source.offset(start), self.source.offset(end), "")

    def rewrite(self, code: str) -> Replacement:
        """Put other lines in the place of this statement's."""
        if not self.has_own_lines:
            raise CannotEdit
        first, last = self.node.lineno, self.node.end_lineno
        start, end = map(self.source.offset, [(first, 0), (last, len(self.source.lines[last - 1]))])
        return Replacement(self.source, start, end, self._laid_out(code))

    def wrap(self, header: str) -> Replacement:
        return self.rewrite(f"{header}\n{self.indent(self.lines)}")

    def wrap_lines(self, header: str) -> Replacement:
        """Like `wrap`, but take along whatever shares the statement's lines."""
        first, last = self.node.lineno, self.node.end_lineno
        for statement in self.source.statements:
            last = (
                max(last, statement.end_lineno or 0) if first <= statement.lineno <= last else last
            )
        margin, lines = self.source.indentation(first), self.source.lines
        code = self.indent("\n".join(line.removeprefix(margin) for line in lines[first - 1 : last]))
        start, end = map(self.source.offset, [(first, 0), (last, len(lines[last - 1]))])
        return Replacement(self.source, start, end, self._laid_out(f"{header}\n{code}"))

    def indent(self, code: str) -> str:
        """Return code one level in, as this source indents."""
        indents = (self.source.indentation(n + 1) for n in range(len(self.source.lines)))
        return textwrap.indent(code, min(filter(None, indents), key=len, default="    "))

    @property
    def _newline(self) -> str:
        return "\r\n" if "\r\n" in self.source.text else "\n"

    def _laid_out(self, code: str) -> str:
        indented = textwrap.indent(code, self.source.indentation(self.node.lineno))
        return indented.replace("\n", self._newline)


def _one_line(code: str) -> str:
    if "\n" in code or "#" in code:
        raise CannotEdit
    return code


def edited_sources(replacements: Iterable[Replacement]) -> dict[str, Source]:
    """Return the edited cells and files, by their keys."""
    by_source: dict[str, list[Replacement]] = {}
    for replacement in _with_own_name_for_torch(replacements):
        by_source.setdefault(replacement.source.key, []).append(replacement)
    edited = {}
    for key, changes in by_source.items():
        source = changes[0].source
        text, limit = source.text, len(source.text)
        for change in sorted(changes, key=lambda change: change[1:3], reverse=True):
            if change.end > limit or change.source.text != source.text:
                raise CannotEdit
            text, limit = text[: change.start] + change.text + text[change.end :], change.start
        edited[key] = source.edited(text)
    return edited


def _with_own_name_for_torch(replacements: Iterable[Replacement]) -> Iterator[Replacement]:
    """Spell `torch.` as the user has imported it, or add the import."""
    imported = set()
    for change in replacements:
        source, old = change.source, change.source.text[change.start : change.end]
        aliases = [name for name, module in source.modules.items() if module == "torch"]
        if "torch" in aliases or not _TORCH.search(change.text) or _TORCH.search(old):
            yield change
        elif aliases:
            yield change._replace(text=_TORCH.sub(f"{aliases[0]}.", change.text))
        else:
            yield change
            if source not in imported:
                imported.add(source)
                statements = (n for n in source.nodes if isinstance(n, ast.stmt))
                first = next(n for n in statements if not _must_come_first(n))
                yield SourceNode(source, first).insert_before("import torch")


def _must_come_first(statement: ast.stmt) -> bool:
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_docstring or getattr(statement, "module", None) == "__future__"


def is_read_later(located: SourceNode, variable: str) -> bool:
    """Whether a later statement of the same function reads the variable."""
    end = located.statement.node.end_lineno, located.statement.node.end_col_offset
    later = (n for n in ast.walk(located.scope) if isinstance(n, ast.stmt))
    return any(variable in reads(n) for n in later if (n.lineno, n.col_offset) >= end)

"""A cell or a file: its text, its syntax tree, and the way from one to the other."""

from __future__ import annotations

import ast
import itertools
import re
import sys
import tokenize
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType
from typing import Any

from ipy_inplace.core.places import Frame, source_label
from ipy_inplace.source.line_changes import line_changes
from ipy_inplace.source.ownership import module_globals
from ipy_inplace.source.plain import PlainPython, plain_python, split_lines

Position = tuple[int, int]
"""A line from 1 and a column in characters from 0."""

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
LOOPS = (ast.For, ast.While)


def character_column(line: str, byte_column: int) -> int:
    """Convert a column in UTF-8 bytes, as Python counts, to one in characters, as editors do."""
    return len(line.encode(errors="replace")[:byte_column].decode(errors="ignore"))


def names_a_module(node: ast.AST) -> bool:
    """Whether it is a name that `Source.bind` found bound to a module, however it is spelt."""
    return getattr(node, "is_module", False)


@dataclass(frozen=True, eq=False)
class Source:
    """One version of the text of a cell or a file."""

    text: str
    cell: int | None = None
    file: str | None = None
    cell_id: str | None = None
    original: Source | None = None
    """What the user wrote, if this is an edited version."""
    encoding: str = "utf-8"
    folders: int = 0
    """As for a `Frame`."""
    compiled_as: str | None = None
    """The file name of its code, if `%inplace apply` gave the cell this text."""
    replaces: Source | None = None
    """The text that the cell had until then."""

    modules: dict[str, str] = field(default_factory=dict)
    """The globals that are bound to modules, with each module's own name; see `bind`."""

    @classmethod
    def read(cls, path: str, folders: int = 0) -> Source | None:
        try:
            with open(path, "rb") as file:
                # Not `tokenize.open`, which drops the line endings and the byte order mark.
                encoding = tokenize.detect_encoding(file.readline)[0].removesuffix("-sig")
                file.seek(0)
                return cls(
                    file.read().decode(encoding), file=path, encoding=encoding, folders=folders
                )
        except (OSError, SyntaxError, ValueError):
            return None

    def edited(self, text: str) -> Source:
        return replace(self, text=text, original=self.original or self, modules=dict(self.modules))

    @property
    def key(self) -> str:
        """Equal for all versions of a file, and for all runs of a cell."""
        return self.file or f"{self.cell_id}\n{(self.original or self).text}"

    @property
    def label(self) -> str:
        return source_label(self.cell, self.file, self.folders)

    @cached_property
    def lines(self) -> list[str]:
        return [line.rstrip("\r\n") for line in split_lines(self.text.lstrip("\ufeff"))]

    @cached_property
    def plain(self) -> PlainPython:
        return plain_python(self.text)

    @cached_property
    def nodes(self) -> list[Any]:
        """The statements and expressions, in the order of the text, outer ones first."""
        everything = ast.walk(self.plain.tree) if self.plain.tree else ()
        located = [node for node in everything if isinstance(node, (ast.stmt, ast.expr))]
        return sorted(located, key=lambda node: (node.lineno, node.col_offset))

    @cached_property
    def statements(self) -> dict[ast.stmt, int]:
        """Every statement, however deep, with its number in the order of the text."""
        found = (node for node in self.nodes if isinstance(node, ast.stmt))
        return {statement: number for number, statement in enumerate(found)}

    @cached_property
    def names(self) -> frozenset[str]:
        """Every name that the code reads, binds or imports."""
        names = set()
        for node in self.nodes:
            if isinstance(node, ast.Name):
                names.add(node.id)
            elif isinstance(node, (*FUNCTIONS, ast.ClassDef)):
                names.add(node.name)
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                names.update((alias.asname or alias.name).split(".")[0] for alias in node.names)
        return frozenset(names)

    def bind(self, scope: Mapping[str, object]) -> None:
        """Learn from the live globals which names are modules: `th` may be, and `F` need not."""
        self.modules.clear()
        for node in self.nodes:
            if isinstance(node, ast.Import):  # a function's own imports are in no globals
                tops = ((alias, alias.name.partition(".")[0]) for alias in node.names)
                self.modules.update(
                    (a.asname or top, a.name if a.asname else top) for a, top in tops
                )
        torch = sys.modules.get("torch")
        self.modules.update(
            (name, "torch") for name, value in list(scope.items()) if torch and value is torch
        )
        for name in self.names:
            if issubclass(type(value := scope.get(name)), ModuleType):
                self.modules[name] = module_globals(value).get("__name__", name)  # type: ignore[arg-type]
            elif name in scope:
                self.modules.pop(name, None)
        uses = [n for n in self.nodes if isinstance(n, ast.Name) and n.id in self.modules]
        shadowed = {(self.scope(n), n.id) for n in uses if isinstance(n.ctx, ast.Store)}
        for node in self.nodes:
            if isinstance(node, FUNCTIONS):
                shadowed.update((node, argument.arg) for argument in node.args.args)
            elif isinstance(node, ast.Name):
                is_local = node.id in self.modules and (self.scope(node), node.id) in shadowed
                node.is_module = node.id in self.modules and not is_local  # type: ignore[attr-defined]

    @cached_property
    def _parents(self) -> dict[ast.AST, ast.AST]:
        everything = ast.walk(self.plain.tree) if self.plain.tree else ()
        return {child: node for node in everything for child in ast.iter_child_nodes(node)}

    def ancestors(self, node: ast.AST) -> Iterator[Any]:
        """Yield the nodes around a node, from its parent out to the module."""
        while node in self._parents:
            node = self._parents[node]
            yield node

    def parent(self, node: ast.AST) -> Any:
        return self._parents[node]

    def statement(self, node: ast.AST) -> Any:
        return next(n for n in (node, *self.ancestors(node)) if isinstance(n, ast.stmt))

    def block(self, statement: ast.AST) -> list[Any]:
        """Return the list of statements that this one stands in."""
        fields = (value for _, value in ast.iter_fields(self._parents[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    def scope(self, node: ast.AST) -> Any:
        """Return the function around the node, or the module."""
        return next(n for n in self.ancestors(node) if isinstance(n, (*FUNCTIONS, ast.Module)))

    def loops(self, node: ast.AST) -> list[ast.For | ast.While]:
        """Return the loops around the node within its function, innermost first."""
        around = itertools.takewhile(lambda n: not isinstance(n, FUNCTIONS), self.ancestors(node))
        return [n for n in around if isinstance(n, LOOPS)]

    def span(self, node: Any) -> tuple[Position, Position]:
        def position(line: int, column: int) -> Position:
            return line, character_column(self.plain.lines[line - 1], column)

        start = position(node.lineno, node.col_offset)
        return start, position(node.end_lineno, node.end_col_offset)

    @cached_property
    def _line_starts(self) -> list[int]:
        body = self.text.lstrip("\ufeff")
        lengths = map(len, split_lines(body))
        return list(itertools.accumulate(lengths, initial=len(self.text) - len(body)))

    def offset(self, position: Position) -> int:
        """Return the index in `text`. The line after the last one starts at its end."""
        return self._line_starts[position[0] - 1] + position[1]

    def text_of(self, node: ast.AST) -> str:
        start, end = self.span(node)
        return self.text[self.offset(start) : self.offset(end)]

    def indentation(self, line: int) -> str:
        return re.split(r"[^ \t]", self.lines[line - 1], maxsplit=1)[0]

    @cached_property
    def nodes_on_line(self) -> dict[int, list[Any]]:
        found: dict[int, list[Any]] = {}
        for node in self.nodes:
            for line in range(node.lineno, node.end_lineno + 1):
                found.setdefault(line, []).append(node)
        return found

    def node_at(self, start: Position, end: Position) -> ast.stmt | ast.expr | None:
        """Return the smallest statement or expression that covers the span, if any."""
        for node in reversed(self.nodes_on_line.get(start[0], ())):
            first, last = self.span(node)
            if first <= start and end <= last:
                return node
        return None

    def frame(self, start: Position, end: Position, function: str | None = None) -> Frame:
        lines = self.lines[start[0] - 1 : end[0]]
        indents = (len(self.indentation(n)) for n, s in enumerate(lines, start[0]) if s.strip())
        indent = min(indents, default=0)
        return Frame(
            cell=self.cell,
            file=self.file,
            cell_id=self.cell_id,
            folders=self.folders,
            line=start[0],
            column=start[1],
            end_line=end[0],
            end_column=end[1],
            code="\n".join(line[indent:] for line in lines),
            indent=indent,
            function=function,
        )

    def whole_line(self, line: int, function: str | None = None) -> Frame:
        start, end = len(self.indentation(line)), len(self.lines[line - 1].rstrip())
        return self.frame((line, start), (line, end), function)

    @cached_property
    def original_lines(self) -> dict[int, int]:
        """For the lines of an edited version, where they stand in the original."""
        ours, theirs = (
            [line.strip().replace(".clone()", "") for line in source.lines]
            for source in (self, self.original or self)
        )
        blocks = line_changes(ours, theirs)
        return {
            line + 1: line - start + their_start + 1
            for _, start, end, their_start, their_end in blocks
            if end - start == their_end - their_start
            for line in range(start, end)
        }

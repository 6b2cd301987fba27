"""Which of the user's changes reach the graph of the failing step."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ipy_inplace.core.records import Finding
from ipy_inplace.source.hunks import Hunk
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.syntax.calls import called_name
from ipy_inplace.source.syntax.statements import IMPORTS, head, qualified_name
from ipy_inplace.source.syntax.variables import binds, reads, written_names
from ipy_inplace.source.text import Source
from ipy_inplace.verify.operations import Operations

_ON_GRADIENTS = ("backward", "zero_grad")


class _Code(NamedTuple):
    """A statement by its text, which is the same in every run of a cell that has it."""

    scope: str
    text: str

    @classmethod
    def of(cls, source: Source, statement: ast.stmt) -> _Code:
        return cls(".".join(qualified_name(source, statement)), ast.unparse(head(statement)))


class Graph:
    """The statements that were seen to build the graph, before the user's changes or after."""

    def __init__(self, finding: Finding, sources: SourceIndex) -> None:
        self._innermost: set[_Code] = set()
        self._callers: set[_Code] = set()
        self._drivers: set[_Code] = set()
        """Those that lead to backward, like `trainer.fit(...)`. Their numbers are settings."""
        self._variables: dict[str, set[str]] = defaultdict(set)
        for site in filter(None, (finding.saved, finding.blamed, finding.needed)):
            frames = ((sources.source_of(frame), sources.node(frame)) for frame in site.own_frames)
            stack = [(source, source.statement(node)) for source, node in frames if node]
            self._add(stack)
            if site is finding.needed:
                self._drivers.update(_Code.of(*each) for each in stack)

    def add_run(self, operations: Operations, texts: Mapping[str, Source]) -> None:
        """`texts` are the cells and files as that run had them, by their keys."""
        numbered = {key: list(source.statements) for key, source in texts.items()}
        for place in operations.in_graph:
            known = (each for each in place.statements if each.key in texts)
            self._add([(texts[key], numbered[key][number]) for key, number, _ in known])

    def _add(self, stack: Sequence[tuple[Source, ast.stmt]]) -> None:
        for source, statement in stack:
            code = _Code.of(source, statement)
            (self._innermost if statement is stack[-1][1] else self._callers).add(code)
            self._variables[code.scope] |= reads(head(statement)) - source.modules.keys()

    def reaching(self, hunks: Sequence[Hunk]) -> list[Hunk]:
        """Return the hunks that reach it, with those that they need or that change no code."""
        found = [hunk for hunk in hunks if self._is_reached_by(hunk) or _moves(hunk, hunks)]
        used = set().union(*(reads(head(s)) for hunk in found for _, s in hunk.statements))
        used = {name.rpartition(".")[2] for name in used}
        return [hunk for hunk in hunks if hunk in found or _only_provides(hunk, used)]

    def _is_reached_by(self, hunk: Hunk) -> bool:
        codes = {_Code.of(*each) for each in hunk.statements}
        if hunk.is_setting:
            return bool(codes & self._innermost) and not codes & self._drivers
        is_on_stack = codes & (self._innermost | self._callers)
        return bool(is_on_stack) or any(self._feeds_it(*each) for each in hunk.statements)

    def _feeds_it(self, source: Source, statement: ast.stmt) -> bool:
        own, scope = head(statement), _Code.of(source, statement).scope
        # At the top level, what has no loop around it only sets things up.
        is_in_step = bool(scope or source.loops(statement))
        changes_input = (binds(own) | written_names(own)) & self._variables[scope]
        return called_name(own) in _ON_GRADIENTS or (is_in_step and bool(changes_input))


def _moves(hunk: Hunk, hunks: Sequence[Hunk]) -> bool:
    """Whether it takes away a statement that is put in elsewhere, or puts that in."""

    def texts(among: Sequence[Hunk], is_new: bool) -> set[str]:
        pairs = ((each, *pair) for each in among for pair in each.statements)
        return {ast.dump(head(s)) for each, source, s in pairs if (source is each.new) == is_new}

    others = [other for other in hunks if other is not hunk]
    return any(texts([hunk], is_new) & texts(others, not is_new) for is_new in (True, False))


def _only_provides(hunk: Hunk, used: set[str]) -> bool:
    """Whether it has nothing but imports, comments, and definitions that are in use."""
    outer = (
        s for source, s in hunk.statements if (source, source.parent(s)) not in hunk.statements
    )
    return all(isinstance(s, IMPORTS) or getattr(s, "name", None) in used for s in outer)

"""Which statement of the edited code stands for which of the code as written."""

from __future__ import annotations

import ast
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ipy_inplace.run.execution import Edits
from ipy_inplace.source.line_changes import line_changes
from ipy_inplace.source.syntax.calls import called_name
from ipy_inplace.source.syntax.statements import head
from ipy_inplace.source.text import Source


class Statement(NamedTuple):
    """A statement of a cell or file."""

    key: str
    """That of its source."""
    number: int
    """Its position in `Source.statements`."""
    is_new: bool = False
    """Whether that counts in the edited text."""


Identity = tuple[str, int]
"""Equal for a statement and its counterpart. Each edited stretch has one negative number."""


class Alignment:
    """Pairs the statements that edits leave alone, move, or only add a `.clone()` to."""

    def __init__(self, edits: Edits) -> None:
        self._edits = edits
        self._identities: dict[Statement, Identity] = {}
        self._moved: set[Statement] = set()
        self._removed: dict[str, list[Statement]] = defaultdict(list)
        added = [each for key, edited in edits.items() for each in self._align(key, edited)]
        for text, statement in added:
            if self._removed[text]:
                origin = self._removed[text].pop(0)
                self._identities[statement] = self._identities[origin] = origin[:2]
                self._moved.update([statement, origin])

    def statement(self, source: Source, node: ast.AST, in_trial: bool) -> Statement:
        """Return the statement around a node. A trial has callers that are still the old text."""
        edited = self._edits.get(source.key)
        is_new = in_trial and edited is not None and source.text == edited.text
        return Statement(source.key, source.statements[source.statement(node)], is_new)

    def identity(self, statement: Statement) -> Identity:
        return self._identities.get(statement) or statement[:2]

    def is_edited(self, statement: Statement) -> bool:
        return self.identity(statement)[1] < 0

    def is_moved(self, statement: Statement) -> bool:
        return statement in self._moved

    @property
    def has_moves(self) -> bool:
        return bool(self._moved)

    def moves_only_backward(self) -> bool:
        """Whether all statements other than plain calls of `backward` keep their order."""
        for key, edited in self._edits.items():
            order = [
                identity
                for node, number in edited.statements.items()
                if (identity := self.identity(Statement(key, number, True)))[1] >= 0
                if called_name(node) != "backward"
            ]
            if order != sorted(order) or any(origin != key for origin, _ in order):
                return False
        return True

    def _align(self, key: str, edited: Source) -> Iterator[tuple[str, Statement]]:
        """Pair what is equal, note what is removed, and yield what is added, with its text."""
        old, new = _texts(edited.original or edited), _texts(edited)
        for tag, start, end, new_start, new_end in line_changes(old, new):
            for number in range(new_start, new_end):
                statement, is_equal = Statement(key, number, True), tag == "equal"
                self._identities[statement] = (
                    key,
                    start + number - new_start if is_equal else -1 - start,
                )
                if not is_equal:
                    yield new[number], statement
            for number in range(start, end) if tag != "equal" else ():
                self._identities[Statement(key, number)] = key, -1 - start
                self._removed[old[number]].append(Statement(key, number))


@functools.lru_cache(maxsize=8)
def _texts(source: Source) -> list[str]:
    """Return each statement without its body. A copy has the values of what it copies."""
    heads = (ast.unparse(head(statement)) for statement in source.statements)
    return [text.replace(".clone()", "") for text in heads]

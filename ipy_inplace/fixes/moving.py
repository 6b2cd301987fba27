"""Where two stacks part, and how to move statements there with their conditions."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Sequence

from ipy_inplace.fixes.context import FixContext
from ipy_inplace.source.syntax.calls import is_draw
from ipy_inplace.source.syntax.editing import CannotEdit, Replacement, SourceNode
from ipy_inplace.source.syntax.variables import binds, reads
from ipy_inplace.source.text import FUNCTIONS


def side_by_side(
    firsts: Sequence[SourceNode], seconds: Sequence[SourceNode]
) -> tuple[SourceNode, SourceNode] | None:
    """Where two stacks part: a statement of each, in one block or at the top of two cells."""
    for first, second in zip(firsts, seconds, strict=False):
        if first.node is second.node:
            continue
        ours, theirs = (_enclosing(located) for located in (first, second))
        if first.source is not second.source:
            is_top = all(isinstance(located.scope, ast.Module) for located in (first, second))
            return (ours[-1], theirs[-1]) if is_top else None
        for one in ours:
            for other in theirs:
                if one.source.block(one.node) is one.source.block(other.node):
                    return None if one.node is other.node else (one, other)
        return None
    return None


def parting_depth(firsts: Sequence[SourceNode], seconds: Sequence[SourceNode]) -> int:
    """Return how many calls two stacks have in common."""
    pairs = zip(firsts, seconds, strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0].node is pair[1].node, pairs)))


def _enclosing(located: SourceNode) -> list[SourceNode]:
    found = []
    for node in (located.node, *located.source.ancestors(located.node)):
        if isinstance(node, FUNCTIONS):
            break
        if isinstance(node, ast.stmt):
            found.append(located.at(node))
    return found


def statements_from(
    context: FixContext, first: SourceNode, last: SourceNode | None = None
) -> list[SourceNode]:
    """`first` and what follows it in its block, on through later cells, up to before `last`."""
    block = first.source.block(first.node)
    found = [first.at(node) for node in block[block.index(first.node) :]]
    if last and last.source is not first.source:
        cells = [u for u in context.editable[::-1] if u.cell and u.plain.tree]
        later = [
            u for u in cells if (first.source.cell or 0) < (u.cell or 0) <= (last.source.cell or 0)
        ]
        found += [SourceNode(u, node) for u in later for node in u.plain.tree.body]  # type: ignore[union-attr]
    stop = next(
        (i for i, located in enumerate(found) if last and located.contains(last)), len(found)
    )
    return found[:stop]


def position(located: SourceNode) -> tuple[int, int]:
    return located.source.cell or 0, located.offsets[0]


def is_before(first: SourceNode, second: SourceNode) -> bool:
    return position(first) < position(second)


def sole_in(statement: SourceNode) -> SourceNode:
    """Return the outermost `if` that holds nothing but the statement, or else the statement."""
    parent = statement.source.parent(statement.node)
    is_sole = isinstance(parent, ast.If) and parent.body == [statement.node] and not parent.orelse
    return sole_in(statement.at(parent)) if is_sole else statement


def moved(
    chosen: Sequence[SourceNode], anchor: SourceNode, *edits: Replacement
) -> list[Replacement]:
    """Move statements of one function to the other side of `anchor`, and make the `edits` too.

    Each takes the conditions along that the anchor does not stand under.
    """
    pairs = [side_by_side([statement], [anchor]) for statement in sorted(chosen, key=position)]
    targets = {pair and pair[1] for pair in pairs}
    if len(targets) != 1 or (target := targets.pop()) is None:
        raise CannotEdit
    tops = list(dict.fromkeys(pair[0] for pair in pairs if pair))
    taking = _Taking(chosen, target, edits)
    code = "\n".join(map(taking.take, tops))
    insert = target.insert_after if is_before(tops[0], target) else target.insert_before
    return [*taking.changes(), insert(code)]


class _Taking:
    def __init__(
        self, chosen: Sequence[SourceNode], target: SourceNode, edits: Sequence[Replacement]
    ) -> None:
        self._chosen, self._target, self._edits = chosen, target, edits
        self._taken: list[SourceNode] = []

    def take(self, statement: SourceNode) -> str:
        """Return the text of a statement, or that of its chosen parts under its condition."""
        node = statement.node
        inner = [statement.at(n) for n in ast.walk(node) if isinstance(n, ast.stmt)]
        is_whole = all(s in self._chosen for s in inner if not hasattr(s.node, "body"))
        if is_whole or not isinstance(node, ast.If) or not self._can_ask_again(statement):
            self._taken.append(statement)
            return statement.lines_with(self._edits)
        test, blocks = statement.at(node.test), []
        for header, arm in (
            (f"if {test.text}:", node.body),
            (f"if not {test.operand}:", node.orelse),
        ):
            parts = [s for s in map(statement.at, arm) if any(map(s.contains, self._chosen))]
            if parts:
                blocks.append(f"{header}\n" + statement.indent("\n".join(map(self.take, parts))))
        return "\n".join(blocks)

    def changes(self) -> list[Replacement]:
        """Return the removals, and those edits that did not go along."""
        found = [e for e in self._edits if not any(s.holds(e) for s in self._taken)]
        for statement in self._taken:
            block = [*map(statement.at, statement.source.block(statement.node))]
            is_emptied = statement == block[-1] and all(s in self._taken for s in block)
            found.append(statement.replace("pass") if is_emptied else statement.remove())
        return found

    def _can_ask_again(self, branch: SourceNode) -> bool:
        """Whether a condition can be expected to give the same answer at the target."""
        test = branch.node.test
        if any(isinstance(part, ast.NamedExpr) or is_draw(part) for part in ast.walk(test)):
            return False
        first, last = sorted([branch, self._target], key=position)
        block = map(branch.at, branch.source.block(branch.node))
        passed = (s for s in block if position(first) <= position(s) <= position(last))
        return not any(binds(statement.node) & reads(test) for statement in passed)

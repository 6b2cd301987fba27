"""Whether a number or an array that left torch at one line comes back in at another.

Nothing can mark a Python float without changing what the code sees, so this reads the source
between the two lines. Where it loses the trail, the answer is no.
"""

from __future__ import annotations

import ast
from typing import Any

from ipy_inplace.core.places import Frame, Site
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.syntax.calls import called_name, is_method_call
from ipy_inplace.source.syntax.variables import parameter_names
from ipy_inplace.source.text import FUNCTIONS

_COLLECTING = ("append", "extend", "add", "insert", "update", "appendleft")


def flows(sources: SourceIndex, escape: Site, entry: Site) -> bool:
    """Up the calls that made the value, and down those that lead to the entry."""
    ups, downs = escape.own_frames, entry.own_frames
    pairs = enumerate(zip(ups, downs, strict=False))
    fork = next((i for i, (up, down) in pairs if up != down), min(len(ups), len(downs)) - 1)
    if not all(sources.node(frame) for frame in (*ups[fork:], *downs[fork:])):
        return False
    trail = _Trail(sources.node(ups[-1]))
    for depth in range(len(ups) - 1, fork, -1):
        trail.follow(_statements(sources, ups[depth], start=ups[depth]))
        trail = trail.in_caller(sources.node(ups[depth - 1]))
    up, down = ups[fork], downs[fork]
    if up.function != down.function:
        return False
    if sources.source_of(up) is sources.source_of(down):
        trail.follow(_statements(sources, up, start=up, end=down))
    else:  # from one cell to a later one
        trail.follow(_statements(sources, up, start=up) + _statements(sources, down, end=down))
    for caller, callee in zip(downs[fork:], downs[fork + 1 :], strict=False):
        trail = trail.in_callee(sources.node(caller), _scope(sources, callee))
        trail.follow(_statements(sources, callee, end=callee))
    return trail.is_in(sources.node(downs[-1]))


class _Trail:
    """The variables of one function that hold something made of the value."""

    def __init__(self, seed: Any, paths: set[str] | None = None) -> None:
        self._seed, self._paths = seed, paths or set()
        self._items: set[int] | None = None
        """Which items of the seed hold it, if that is a tuple."""
        self._keys: set[str] = set()
        """Which entries of the seed hold it, such as `['kl']`, if that is a dictionary."""
        self._returned: Any = None

    def is_in(self, node: ast.AST) -> bool:
        is_variable = isinstance(node, (ast.Name, ast.Attribute, ast.Subscript))
        if node is self._seed or (is_variable and _path(node) in self._paths):
            return True
        if isinstance(node, ast.Subscript) and _is_text(node.slice) and self._keys_in(node.value):
            return f"[{ast.unparse(node.slice)}]" in self._keys_in(node.value)
        return bool(self._keys_in(node)) or any(map(self.is_in, ast.iter_child_nodes(node)))

    def _keys_in(self, node: ast.AST | None) -> set[str]:
        """Return the entries of a dictionary that hold the value, if those are known."""
        if node is self._seed:
            return self._keys
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            keys = [key for key, value in pairs if self.is_in(value)]
            return {f"[{ast.unparse(k)}]" for k in keys if k} if all(map(_is_text, keys)) else set()
        if not isinstance(node, ast.Name) or node.id in self._paths:
            return set()
        return {p.removeprefix(node.id) for p in self._paths if p.startswith(f"{node.id}[")}

    def follow(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            value = getattr(statement, "value", None)
            if isinstance(statement, ast.For):
                self._assign(statement.target, statement.iter, keeps=True)
            elif value is None:
                continue
            elif isinstance(statement, ast.Assign):
                for target in statement.targets:
                    self._assign(target, value, keeps=not isinstance(target, ast.Name))
            elif isinstance(statement, (ast.AugAssign, ast.AnnAssign)):
                self._assign(statement.target, value, keeps=True)
            elif isinstance(statement, ast.Return) and self.is_in(value):
                self._returned = value
            elif (
                isinstance(value, ast.Call)
                and is_method_call(value)
                and called_name(value) in _COLLECTING
            ):
                self._assign(value.func.value, ast.Tuple(value.args), keeps=True)  # type: ignore[attr-defined]

    def _assign(self, target: Any, value: Any, keeps: bool) -> None:
        if isinstance(target, (ast.Tuple, ast.List)):
            is_paired = isinstance(value, ast.Tuple) and len(value.elts) == len(target.elts)
            for position, part in enumerate(target.elts):
                if value is not self._seed or self._items is None or position in self._items:
                    self._assign(part, value.elts[position] if is_paired else value, keeps)
        elif isinstance(target, ast.Name) and (keys := self._keys_in(value)):
            self._paths.update(target.id + key for key in keys)
        elif self.is_in(value):
            self._paths.add(_path(target))
        elif not keeps:
            self._paths.discard(_path(target))

    def in_caller(self, call: Any) -> _Trail:
        returned = self._returned
        trail = _Trail(call if returned else None, self._lasting())
        if isinstance(returned, ast.Tuple):
            trail._items = {i for i, item in enumerate(returned.elts) if self.is_in(item)}
        trail._keys = self._keys_in(returned) if returned else set()
        return trail

    def in_callee(self, call: Any, function: Any) -> _Trail:
        paths = self._lasting()
        if isinstance(call, ast.Call) and isinstance(function, FUNCTIONS):
            names = [n for n in parameter_names(function) if n not in ("self", "cls", "ctx")]
            keywords = [(keyword.arg or "", keyword.value) for keyword in call.keywords]
            given = [*zip(names, call.args, strict=False), *keywords]
            paths |= {name for name, value in given if self.is_in(value)}
        return _Trail(None, paths)

    def _lasting(self) -> set[str]:
        return {path for path in self._paths if path.startswith("self.")}


def _path(node: ast.AST) -> str:
    """`log["loss"]` stays apart from the rest of `log`, but `log[name]` does not."""
    while isinstance(node, ast.Subscript) and not _is_text(node.slice):
        node = node.value
    return ast.unparse(node)


def _is_text(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _scope(sources: SourceIndex, frame: Frame) -> Any:
    return sources.source_of(frame).scope(sources.node(frame))


def _statements(
    sources: SourceIndex, frame: Frame, start: Frame | None = None, end: Frame | None = None
) -> list[Any]:
    """Those of the frame's function, in order, from `start`'s on and before `end`'s."""
    source, scope = sources.source_of(frame), _scope(sources, frame)
    found = [n for n in ast.walk(scope) if isinstance(n, ast.stmt) and n is not scope]
    found = sorted((n for n in found if source.scope(n) is scope), key=source.span)
    first, last = (f and source.span(source.statement(sources.node(f))) for f in (start, end))
    return [
        n
        for n in found
        if (not first or source.span(n) >= first) and (not last or source.span(n) < last)
    ]

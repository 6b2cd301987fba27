"""Whether a number or an array that left torch at one line comes back in at another.

Nothing can mark a Python float without changing what the code sees, so this reads the source
between the two lines. Where it loses the trail, the answer is no.
"""

from __future__ import annotations

import ast
from collections.abc import Set
from typing import Any

from ipy_inplace.core.places import Frame, Site
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.syntax.calls import called_name, is_method_call
from ipy_inplace.source.syntax.variables import parameter_names
from ipy_inplace.source.text import FUNCTIONS

_COLLECTING = ("append", "extend", "add", "insert", "update", "appendleft")
_WHOLE = frozenset({""})


def flows(sources: SourceIndex, escape: Site, entry: Site) -> bool:
    """Up the calls that made the value, and down those that lead to the entry."""
    ups, downs = _frames(escape), _frames(entry)
    pairs = enumerate(zip(ups, downs, strict=False))
    fork = next((i for i, (up, down) in pairs if up != down), min(len(ups), len(downs)) - 1)
    if not all(sources.node(frame) for frame in (*ups[fork:], *downs[fork:])):
        return False
    trail = _Trail(sources.node(ups[-1]))
    for depth in range(len(ups) - 1, fork, -1):
        trail.follow(_statements(sources, ups[depth], start=ups[depth]))
        trail = trail.in_caller(sources.node(ups[depth - 1]))
    up, down = ups[fork], downs[fork]
    if len({getattr(_scope(sources, frame), "name", None) for frame in (up, down)}) > 1:
        return False
    if sources.source_of(up) is sources.source_of(down):
        trail.follow(_statements(sources, up, start=up, end=down))
    else:  # from one cell to a later one
        trail.follow(_statements(sources, up, start=up) + _statements(sources, down, end=down))
    for caller, callee in zip(downs[fork:], downs[fork + 1 :], strict=False):
        trail = trail.in_callee(sources.node(caller), _scope(sources, callee))
        trail.follow(_statements(sources, callee, end=callee))
    return trail.is_in(sources.node(downs[-1]))


def _frames(site: Site) -> list[Frame]:
    """Before Python 3.12 a comprehension has a frame of its own, and a generator always has."""
    frames: list[Frame] = []
    for frame in site.own_frames:
        if (frame.function or "").endswith(("comp>", "<genexpr>")):
            del frames[-1:]
        frames.append(frame)
    return frames


class _Trail:
    """The variables of one function that hold something made of the value.

    A *part* says where in another value it is: `['kl']`, `[1].loss`, or `""` for all of it.
    """

    def __init__(self, seed: Any, parts: Set[str] = _WHOLE, paths: Set[str] = frozenset()) -> None:
        self._seed, self._seed_parts, self._paths = seed, parts, set(paths)
        self._returned: set[str] = set()

    def is_in(self, node: ast.AST) -> bool:
        """An object is not used just because one of its attributes holds the value."""
        return any(not part.startswith(".") for part in self._parts(node))

    def _parts(self, node: ast.AST) -> Set[str]:
        if node is self._seed:
            return self._seed_parts
        if isinstance(node, ast.Name):
            return _within(self._paths, node.id)
        if isinstance(node, (ast.Attribute, ast.Subscript)) and (key := _key(node)):
            return _within(self._parts(node.value), key)
        if entries := _entries(node):
            return {key + part for key, value in entries for part in self._parts(value)}
        inputs = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            inputs.append(node.func.value)
        return _WHOLE if any(map(self.is_in, inputs)) else set()

    def follow(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            value = getattr(statement, "value", None)
            if isinstance(statement, ast.For) and self.is_in(statement.iter):
                self._assign(statement.target, _WHOLE)
            elif value is None:
                continue
            elif isinstance(statement, ast.Assign):
                parts = self._parts(value)
                for target in statement.targets:
                    self._assign(target, parts, replaces=True)
            elif isinstance(statement, (ast.AugAssign, ast.AnnAssign)):
                self._assign(statement.target, self._parts(value))
            elif isinstance(statement, ast.Return):
                self._returned |= self._parts(value)
            elif is_method_call(value) and called_name(value) in _COLLECTING:
                is_added = any(map(self.is_in, value.args))
                self._assign(value.func.value, _WHOLE if is_added else set())

    def _assign(self, target: Any, parts: Set[str], replaces: bool = False) -> None:
        if isinstance(target, (ast.Tuple, ast.List)):
            for position, item in enumerate(target.elts):
                self._assign(item, _within(parts, f"[{position}]"), replaces)
            return
        if replaces and isinstance(target, ast.Name):
            self._paths -= {target.id + part for part in _within(self._paths, target.id)}
        # `log["loss"]` stays apart from the rest of `log`, but `log[name]` does not.
        while isinstance(target, ast.Subscript) and not _key(target):
            target, parts = target.value, _WHOLE if parts else set()
        self._paths.update(ast.unparse(target) + part for part in parts)

    def in_caller(self, call: Any) -> _Trail:
        return _Trail(call, self._returned, self._lasting())

    def in_callee(self, call: Any, function: Any) -> _Trail:
        paths = self._lasting()
        if isinstance(call, ast.Call) and isinstance(function, FUNCTIONS):
            names = [n for n in parameter_names(function) if n not in ("self", "cls", "ctx")]
            keywords = [(keyword.arg or "", keyword.value) for keyword in call.keywords]
            given = [*zip(names, call.args, strict=False), *keywords]
            paths |= {name + part for name, value in given for part in self._parts(value)}
        return _Trail(None, paths=paths)

    def _lasting(self) -> set[str]:
        return {path for path in self._paths if path.startswith("self.")}


def _within(parts: Set[str], key: str) -> set[str]:
    """Return what is left of the parts that lie under a key."""
    inner = (part for part in parts if part in ("", key) or part.startswith((f"{key}.", f"{key}[")))
    return {part.removeprefix(key) for part in inner}


def _key(node: ast.Attribute | ast.Subscript) -> str | None:
    """Return None for an index that is computed."""
    if isinstance(node, ast.Attribute):
        return f".{node.attr}"
    return f"[{node.slice.value!r}]" if isinstance(node.slice, ast.Constant) else None


def _entries(node: ast.AST) -> list[tuple[str, ast.expr]]:
    """Return the keys and values of a container or a record, if the source spells them all out."""
    if isinstance(node, (ast.Tuple, ast.List)):
        is_known = not any(isinstance(item, ast.Starred) for item in node.elts)
        return [(f"[{n}]", item) for n, item in enumerate(node.elts) if is_known]
    if isinstance(node, ast.Dict) and all(isinstance(key, ast.Constant) for key in node.keys):
        return [
            (f"[{ast.unparse(k)}]", v) for k, v in zip(node.keys, node.values, strict=True) if k
        ]
    if isinstance(node, ast.Call) and not node.args and all(each.arg for each in node.keywords):
        name = called_name(node) or ""
        forms = ["[{!r}]"] if name == "dict" else ["[{!r}]", ".{}"] if name[:1].isupper() else []
        return [(form.format(each.arg), each.value) for each in node.keywords for form in forms]
    return []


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

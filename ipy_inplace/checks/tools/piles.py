"""Find the variables that hold the graphs of many steps, and the line that puts them there."""

from __future__ import annotations

import ast
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ipy_inplace.core.places import Site
from ipy_inplace.diagnosis.context import DiagnosisContext
from ipy_inplace.diagnosis.names import LiveNames
from ipy_inplace.observe.log import Log, NodeOrigin, origin_of
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.source.syntax.calls import called_name, last_name
from ipy_inplace.source.syntax.writes import stored_in
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.nodes import Node
from ipy_inplace.torch_api.tensors import grad_fn_of

_FEWEST = 3
_MOST_SUMS = 50
_WINDOW = 100
"""A queue that is bounded by no more than this is a window on the last steps."""
_KEY = re.compile(r"\[(-?\d+|'[^']*')\]")
_DETACHING = ("item", "detach", "float", "tolist", "numpy", "data")


class Pile(NamedTuple):
    holder: str
    size: int
    stack: Stack
    """What made the kept results."""
    times: frozenset[int]
    """When the kept nodes were made."""
    is_spent: bool
    """No backward can use the oldest any more: it is freed, or its weights have moved."""
    is_sum: bool = False
    parts: tuple[int | str, ...] = ()


class _Held(NamedTuple):
    path: str
    node: Node
    origin: NodeOrigin


def piles_in(live: LiveNames, log: Log, since: int, has_ended: bool) -> Iterator[Pile]:
    """Once the run has ended, results of a trained model count even without a backward between."""
    tensors = (pair for pair in live.values if issubclass(type(pair[1]), torch.Tensor))
    nodes = ((path, node) for path, tensor in tensors if (node := grad_fn_of(tensor)))
    held = [_Held(path, node, origin) for path, node in nodes if (origin := origin_of(node))]
    values = dict(live.values)
    in_containers: set[Node] = set()
    for holder, (items, parts) in _containers(held).items():
        if (
            type(container := values.get(holder)) is deque
            and 0 < (container.maxlen or 0) <= _WINDOW
        ):
            continue
        if pile := _pile(holder, items, log, since, has_ended):
            in_containers.update(item.node for item in items)
            yield pile._replace(parts=parts)
    seen: set[Node] = set()
    sums = [each for each in held if each.node not in in_containers and each.origin.step > since]
    for each in sums[:_MOST_SUMS]:
        links = _links(each, seen)
        if links and (pile := _pile(each.path, links, log, since, has_ended)):
            yield pile._replace(is_sum=True)


def _containers(held: list[_Held]) -> dict[str, tuple[list[_Held], tuple[int | str, ...]]]:
    """Group the results of one line by the list or dict whose items they are, or are within."""
    groups: dict[tuple[str, str, Stack], list[_Held]] = defaultdict(list)
    for each in held:
        for key in _KEY.finditer(each.path):
            groups[each.path[: key.start()], each.path[key.end() :], each.origin.stack].append(each)
    found: dict[str, tuple[list[_Held], tuple[int | str, ...]]] = {}
    for (holder, rest, _), items in groups.items():
        if len(items) >= _FEWEST:
            known, parts = found.get(holder, (items, ()))
            part = _KEY.match(rest)
            found[holder] = known, (*parts, ast.literal_eval(part[1])) if part else parts
    return found


def _links(held: _Held, seen: set[Node]) -> list[_Held]:
    """Return the nodes of the line that takes the result of its own earlier turn in."""
    links: dict[Stack, list[_Held]] = defaultdict(list)
    for node in graph.walk([held.node], seen):
        origin = None if graph.is_leaf(node) else origin_of(node)
        if origin and any(_is_carried(child, node, held) for child in graph.children(node)):
            links[origin.stack].append(_Held(held.path, node, origin))
    return max(links.values(), key=len, default=[])


def _is_carried(child: Node, node: Node, held: _Held) -> bool:
    """Whether a node takes in its own line's last result, or an unused one of an earlier step."""
    older, newer = None if graph.is_leaf(child) else origin_of(child), origin_of(node)
    if older is None or newer is None:
        return False
    is_own = older.stack is newer.stack is held.origin.stack and type(child) is type(node)
    return is_own or (older.epoch.round < newer.epoch.round and not hasattr(older, "freed_by"))


def _pile(holder: str, items: list[_Held], log: Log, since: int, has_ended: bool) -> Pile | None:
    items = sorted(items, key=lambda item: item.origin.step)
    oldest, newest = items[0], items[-1]
    rounds = {item.origin.epoch.round for item in items}
    is_unused = has_ended and rounds == {log.round} and len(items) > _FEWEST
    if newest.origin.step < since or not (len(rounds) >= _FEWEST or is_unused):
        return None
    nodes = graph.walk([oldest.node])
    shared = set(map(id, graph.leaves(graph.walk([newest.node]))))
    # The results of a sweep come from different models.
    if not (leaves := [leaf for leaf in graph.leaves(nodes) if id(leaf) in shared]):
        return None
    histories = filter(None, map(log.known, leaves))
    writes = [history.writes[-1] for history in histories if history.writes]
    is_freed = any(hasattr(origin_of(n), "freed_by") for n in nodes if not graph.is_leaf(n))
    if is_unused and (is_freed or not any(w.operation.endswith(".step") for w in writes)):
        return None
    is_spent = is_freed or any(write.step > oldest.origin.step for write in writes)
    times = frozenset(item.origin.step for item in items)
    return Pile(holder, len(items), newest.origin.stack, times, is_spent)


def keeping_line(context: DiagnosisContext, pile: Pile) -> Site | None:
    """Return the one statement that stores into the container, if there is just one."""
    sources, made = context.sources, context.site_of_stack(pile.stack)
    name = _KEY.sub("", pile.holder).rpartition(".")[2]
    keys = {ast.literal_eval(key) for key in _KEY.findall(pile.holder)}
    near = [sources.source_of(frame) for frame in (made.own_frames if made else ())]
    shown = [cell for cell in sources.cells if sources.notebook.newest(cell) is cell]
    for texts in (dict.fromkeys(near), [*shown, *sources.users_files()]):
        found = [
            sources.site_of(source, node)
            for source in texts
            for node in (source.nodes if name in source.text else ())
            if (stored := stored_in(node)) and _may_keep(*stored, name, keys)
        ]
        if found:
            return found[0] if len(found) == 1 else None
    return None


def _may_keep(container: ast.expr, value: ast.expr, name: str, keys: set[object]) -> bool:
    while isinstance(container, (ast.Subscript, ast.Call)):  # the call is `setdefault`
        key = container.args[:1] if isinstance(container, ast.Call) else [container.slice]
        if any(isinstance(k, ast.Constant) and k.value not in keys for k in key):
            return False
        owner = container.func if isinstance(container, ast.Call) else container
        container = getattr(owner, "value", None)  # type: ignore[assignment]
    is_plain = (
        isinstance(value, ast.Constant) or (called_name(value) or last_name(value)) in _DETACHING
    )
    return last_name(container) == name and not is_plain

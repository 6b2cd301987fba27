"""Find where the failed graph passes from the part that its step needs into an older one."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable
from dataclasses import replace

from ipy_inplace.core.places import Site
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.observe.log import NodeOrigin, origin_of
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.nodes import Node

_COMPARISONS = re.compile(
    r"(Sub|Div|MseLoss|SmoothL1Loss|HuberLoss|KlDiv|Xlogy|.*[dD]ist)Backward.*"
)
_RESETS, _RESET_NODES = ("zero_", "fill_"), ("ZeroBackward", "FillBackward")


def note_seams(context: DiagnosisContext, fault: Fault, nodes: list[Node], raising: Node) -> None:
    """`nodes` are those of the failing backward, and `fault.write_steps` is known."""
    origins = {node: origin for node in nodes if (origin := origin_of(node))}
    if raising not in origins:
        return
    above = graph.leading_to([raising], nodes)

    def sites(chosen: Iterable[Node]) -> list[Site]:
        stacks = dict.fromkeys(origins[node].stack for node in chosen if node in origins)
        return list(filter(None, map(context.site_of_stack, stacks)))

    # Past these, backward only reaches weights that have had their step.
    untrained = [
        n for n in nodes if graph.is_leaf(n) and not _is_stepped(context, n, origins[raising])
    ]
    useful = graph.leading_to(untrained, nodes)
    if raising not in useful:
        fault.needless_uses = sites(user for user, made in _edges(useful, nodes) if made in above)
    if not fault.outlived_backward or not fault.write_steps:
        return
    since = min(fault.write_steps)
    fresh = {n for n, origin in origins.items() if origin.step > since and not graph.is_leaf(n)}
    edges = [(user, made) for user, made in _edges(fresh, nodes) if not graph.is_leaf(made)]
    fault.carried_uses = sites(user for user, made in edges if made in above)
    resets = sites(node for node in nodes if node.name().startswith(_RESET_NODES))
    fault.finding = replace(fault.finding, reset=next(iter(resets), None))
    # Under `no_grad` or through `.data`, a reset leaves no node.
    writes = (e for e in context.log.events if e.operation in _RESETS and e.step > since)
    possible = filter(None, map(context.site_of_stack, dict.fromkeys(e.stack for e in writes)))
    fault.resets = resets or [site for site in possible if not site.library_frames]
    if _is_only_compared(nodes, fresh):
        shared = {frame for site in sites(fresh) for frame in site.own_frames}
        own = (
            [f for f in site.own_frames if f not in shared] for site in sites(m for _, m in edges)
        )
        lines = [frames[-1] if frames else None for frames in own]
        fault.constants = list(dict.fromkeys(filter(None, lines))) if all(lines) else []


def _is_stepped(context: DiagnosisContext, leaf: Node, since: NodeOrigin) -> bool:
    history = context.log.known(leaf.variable)
    return bool(history and history.writes and history.writes[-1].step > since.step)


def _edges(part: Container[Node], nodes: list[Node]) -> list[tuple[Node, Node]]:
    """Return each node of `part` with each of its children that lies outside it."""
    users = (node for node in nodes if node in part)
    return [(node, child) for node in users for child in graph.children(node) if child not in part]


def _is_only_compared(nodes: list[Node], fresh: set[Node]) -> bool:
    """Whether the old part gives an earlier result of the same weights, to compare a new one with.

    That is so for the old log-probabilities of a policy, or for a target.
    """
    edges = _edges(fresh, nodes)
    trained = {made for _, made in edges if graph.is_leaf(made)}
    old = graph.walk(made for _, made in edges if not graph.is_leaf(made))
    shared = trained.intersection(old)
    anew = graph.leading_to(shared, fresh)
    earlier = graph.leading_to(shared, nodes) - anew
    operands = (graph.children(node) for node in fresh if _COMPARISONS.fullmatch(node.name()))
    return any(anew.intersection(pair) and earlier.intersection(pair) for pair in operands)

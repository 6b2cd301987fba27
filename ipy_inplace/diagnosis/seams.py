"""Find where the failed graph passes from the part that its step needs into an older one."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable
from dataclasses import replace

from ipy_inplace.core.places import Site
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.observe.log import origin_of
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.nodes import Node

_COMPARISONS = re.compile(
    r"(Sub|Div|MseLoss|SmoothL1Loss|HuberLoss|KlDiv|Xlogy|.*[dD]ist)Backward.*"
)
_RESETS, _RESET_NODES = ("zero_", "fill_"), ("ZeroBackward", "FillBackward")


def note_seams(context: DiagnosisContext, fault: Fault, nodes: list[Node], raising: Node) -> None:
    """`nodes` are those of the failing backward, and `fault.write_steps` is known."""
    if (saved := origin_of(raising)) is None:
        return
    above = graph.leading_to([raising], nodes)
    leaves = filter(graph.is_leaf, nodes)
    waiting = (leaf for leaf in leaves if not context.is_written_since(leaf.variable, saved.step))
    useful = graph.leading_to(waiting, nodes)
    if raising not in useful:  # it leads only to weights that have had their step
        users = (user for user, made in _edges(useful, nodes) if made in above)
        fault.needless_uses = _sites(context, users)
    if fault.outlived_backward and fault.write_steps:
        _note_old_part(context, fault, nodes, above)


def _note_old_part(
    context: DiagnosisContext, fault: Fault, nodes: list[Node], above: set[Node]
) -> None:
    """`above` are the nodes that lead to the one that raised."""
    since = min(fault.write_steps)
    operations = (node for node in nodes if not graph.is_leaf(node))
    fresh = {node for node in operations if getattr(origin_of(node), "step", 0) > since}
    edges = [(user, made) for user, made in _edges(fresh, nodes) if not graph.is_leaf(made)]
    fault.carried_uses = _sites(context, (user for user, made in edges if made in above))

    on_old = above.union(user for user, _ in edges)
    resets = _sites(
        context, (n for n in nodes if n in on_old and n.name().startswith(_RESET_NODES))
    )
    fault.finding = replace(fault.finding, reset=next(iter(resets), None))
    # Under `no_grad` or through `.data`, a reset leaves no node.
    writes = (e for e in context.log.events if e.operation in _RESETS and e.step > since)
    possible = filter(None, map(context.site_of_stack, dict.fromkeys(e.stack for e in writes)))
    fault.resets = resets or [site for site in possible if not site.library_frames]

    if _is_only_compared(nodes, fresh):
        # A line that this step runs too, as a model's `forward` is, has to keep its graph.
        shared = {frame for site in _sites(context, fresh) for frame in site.own_frames}
        makers = _sites(context, (made for _, made in edges))
        own = [[frame for frame in site.own_frames if frame not in shared] for site in makers]
        fault.constants = list(dict.fromkeys(frames[-1] for frames in own)) if all(own) else []


def _sites(context: DiagnosisContext, nodes: Iterable[Node]) -> list[Site]:
    stacks = dict.fromkeys(origin.stack for node in nodes if (origin := origin_of(node)))
    return list(filter(None, map(context.site_of_stack, stacks)))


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

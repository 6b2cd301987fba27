"""Read a loss's graph as a weighted sum of terms."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable

from ipy_inplace.torch_api import gradients, graph
from ipy_inplace.torch_api.nodes import Node

_SUM = re.compile(r"(Add|Sub|Rsub|Stack|Cat)Backward\d")
_LINEAR = re.compile(r"(Neg|Mean|Sum|View|Squeeze|Unsqueeze|ToCopy|Clone|Alias)Backward\d")
_SCALING = re.compile(r"(Mul|Div)Backward[01]")


def is_sum(node: Node) -> bool:
    return bool(_SUM.fullmatch(type(node).__name__))


def is_scalar(node: Node) -> bool:
    return math.prod(gradients.output_shape(node)) == 1


def _only_weighs(node: Node) -> bool:
    """Whether a node adds its inputs up, or scales the one that has a gradient."""
    name = type(node).__name__
    if _SCALING.fullmatch(name):
        return len(graph.children(node)) == 1 and is_scalar(node)
    return is_sum(node) or bool(_LINEAR.fullmatch(name))


def reached(roots: Iterable[Node], passes: Callable[[Node], bool]) -> list[Node]:
    """Return the nodes that a walk meets if it goes on only through those that it `passes`."""
    nodes = list(dict.fromkeys(roots))
    seen = set(nodes)
    for node in nodes:
        for child in graph.children(node) if passes(node) else ():
            if child not in seen:
                seen.add(child)
                nodes.append(child)
    return nodes


def split(roots: Iterable[Node]) -> tuple[list[Node], list[Node]]:
    """Return the nodes that weigh and add up the terms, and the last node of each term."""
    met = reached(roots, _only_weighs)
    return [n for n in met if _only_weighs(n)], [n for n in met if not _only_weighs(n)]

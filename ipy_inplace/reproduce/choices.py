"""Where, on the way to a write, the user's run could have gone another way than a re-run.

This goes by the text alone. Any state may have made the choice: a counter, a queue, a generator.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from ipy_inplace.core.places import Frame, Site
from ipy_inplace.core.records import Finding
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.syntax.branches import conditions_of
from ipy_inplace.source.syntax.calls import (
    called_name,
    is_method_call,
    is_module_function,
    last_name,
)
from ipy_inplace.source.syntax.variables import assignments, parameter_names
from ipy_inplace.source.syntax.writes import written_expression
from ipy_inplace.source.text import Source


@dataclass(frozen=True)
class Level:
    """One frame of the user's on the way to the write."""

    source: Source
    node: ast.AST
    """The write, or the call that leads to it."""
    save: ast.AST | None
    backward: ast.AST | None
    """What leads to the save and to the failure, if that stands in the same function."""
    is_in_branch: bool
    """It runs under a condition that the failure does not."""
    has_chosen_callee: bool

    @property
    def scope(self) -> ast.AST:
        return self.source.scope(self.node)

    @property
    def is_choice(self) -> bool:
        return self.is_in_branch or self.has_chosen_callee


class Choices:
    """Reads the user's cells and files once, for all re-runs of one investigation."""

    def __init__(self, sources: SourceIndex) -> None:
        self._sources = sources

    def levels(self, finding: Finding) -> list[Level]:
        """Return the frames of the finding's write, outermost first."""
        sources, stack = self._sources, finding.written.stack if finding.written else ()
        others = finding.saved, finding.backward or finding.needed
        is_step = (finding.write_operation or "").endswith(".step")
        innermost = next((frame for frame in stack[::-1] if not frame.library), None)
        levels = []
        for depth, frame in enumerate(stack):
            if (node := sources.node(frame)) is None:
                continue
            source = sources.source_of(frame)
            save, backward = (self._beside(source, node, site) for site in others)
            # The traceback shows that the user's run made this very call.
            is_known = backward is node
            shared = conditions_of(source, backward) if backward else set()
            is_chosen = not is_known and isinstance(node, ast.Call) and not written_expression(node)
            # Whichever optimizer it was called on, this line is the step.
            is_chosen &= not (is_step and called_name(node) == "step" and frame == innermost)
            is_chosen = is_chosen and (
                not self.is_fixed(source, node.func, has_known_arguments=backward is not None)
                or _has_library_between(stack[depth + 1 :])
            )
            is_in_branch = not conditions_of(source, node) <= shared
            levels.append(Level(source, node, save, backward, is_in_branch, is_chosen))
        return levels

    def is_fixed(self, source: Source, callee: ast.AST, has_known_arguments: bool) -> bool:
        """Whether an expression stands for the same function whenever it is evaluated."""
        root = callee
        while isinstance(root, ast.Attribute):
            if root.attr in self._rebound_attributes:
                return False
            root = root.value
        if not isinstance(root, ast.Name):
            return called_name(root) == "super"
        scope = source.scope(callee)
        if root.id in parameter_names(scope) and root.id != "self" and not has_known_arguments:
            return False
        bindings = [each for each in assignments(scope) if last_name(each[0]) == root.id]
        return root.id not in self._rebound_globals and all(
            self._gives_the_same(source, value, by_loop, len(bindings))
            for _, value, by_loop in bindings
        )

    @cached_property
    def handed_around(self) -> set[str | None]:
        """The names that are mentioned other than by calling them."""
        names: set[str | None] = set()
        for source in self.everything:
            called = {node.func for node in source.nodes if isinstance(node, ast.Call)}
            names.update(last_name(node) for node in source.nodes if node not in called)
        return names - {None}

    @cached_property
    def everything(self) -> list[Source]:
        sources = self._sources
        return [sources.bound(each) for each in (*sources.cells, *sources.users_files())]

    def _gives_the_same(self, source: Source, value: ast.expr, by_loop: bool, count: int) -> bool:
        """Whether a binding leaves no choice: a loop over a variable, or one call of a class."""
        if by_loop:
            is_wrapped = isinstance(value, ast.Call) and called_name(value) in ("enumerate", "zip")
            parts = value.args if isinstance(value, ast.Call) and is_wrapped else [value]
            return all(isinstance(part, (ast.Name, ast.Attribute)) for part in parts)
        while is_method_call(value) and not is_module_function(value):  # `Net().to(device)`
            value = value.func.value  # type: ignore[attr-defined]
        is_built = (called_name(value) or "")[:1].isupper()
        return count == 1 and is_built

    def _beside(self, source: Source, node: ast.AST, site: Site | None) -> ast.AST | None:
        """Return the node of a site's stack that stands in the same function as `node`."""
        for frame in site.own_frames if site else ():
            other = self._sources.node(frame)
            is_near = other and self._sources.source_of(frame) is source
            if is_near and source.scope(other) is source.scope(node):
                return other
        return None

    @cached_property
    def _rebound_attributes(self) -> set[str]:
        """Those that get a value outside `__init__`, or from a property."""
        names = set()
        for source in self.everything:
            for node in source.nodes:
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    if getattr(source.scope(node), "name", None) != "__init__":
                        names.add(node.attr)
                elif "property" in map(last_name, getattr(node, "decorator_list", ())):
                    names.add(node.name)
        return names

    @cached_property
    def _rebound_globals(self) -> set[str]:
        nodes = (node for source in self.everything for node in source.nodes)
        return {
            name for n in nodes if isinstance(n, (ast.Global, ast.Nonlocal)) for name in n.names
        }


def _has_library_between(frames: Sequence[Frame]) -> bool:
    """Whether code other than torch's decides which function of the user's comes next."""
    between = list(itertools.takewhile(lambda frame: frame.library, frames))
    is_foreign = ("torch" not in PurePath(frame.file or "").parts for frame in between)
    return len(between) < len(frames) and any(is_foreign)

"""Find the other lines that could have written to the tensor, had the run gone another way."""

from __future__ import annotations

import ast
import contextlib
import math
import re
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch

from ipy_inplace.core.places import Site
from ipy_inplace.core.records import Finding
from ipy_inplace.diagnosis.lookup import attribute_of, tensors_within, variables_of
from ipy_inplace.observe import lines as line_events
from ipy_inplace.observe.log import StorageHistory
from ipy_inplace.observe.observer import LiveRun, Observer
from ipy_inplace.observe.progress import LineKey, Lines
from ipy_inplace.reproduce.choices import Choices, Level
from ipy_inplace.reproduce.evaluation import (
    ANYTHING,
    Callee,
    Evaluator,
    Scope,
    TooMuchCode,
    live_functions,
)
from ipy_inplace.sandbox.packages import Packages, Trust
from ipy_inplace.sandbox.unwinding import own_frames
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.ownership import is_users_module
from ipy_inplace.source.syntax.branches import Condition, conditions_of, is_loop
from ipy_inplace.source.syntax.calls import called_name, is_method_call
from ipy_inplace.source.syntax.variables import own_nodes
from ipy_inplace.source.syntax.writes import written_expression
from ipy_inplace.source.text import Source
from ipy_inplace.torch_api.operations import plain_name, tensors_in
from ipy_inplace.torch_api.tensors import storage_of

_MOST_LOOKS = 20
_UPDATES = re.compile(r"step|update\w*|load_state_dict|reset_parameters|copy_to|restore")
"""Methods with which a library writes to the tensors that an object holds."""


class Doubt(IntEnum):
    """Whether some code may have run in the user's run otherwise than in the re-run."""

    NONE = 0
    LOOP = 1
    """Only if a loop around it made no pass in the re-run."""
    CHOICE = 2

    @classmethod
    def of(cls, conditions: Collection[Condition]) -> Doubt:
        if all(map(is_loop, conditions)):
            return cls.LOOP if conditions else cls.NONE
        return cls.CHOICE


class _Rival(NamedTuple):
    site: Site
    line: LineKey
    doubt: Doubt


class Rivals(Observer[list[Site]]):
    """Stops at the write of a finding, and reads the code that could have run in its place.

    Its result is None if the run did not make that write again, or there is too much to read.
    """

    def __init__(
        self, finding: Finding, choices: Choices, original: Original, lines: Lines
    ) -> None:
        """`lines` has to observe the same run."""
        self._lines = lines
        self._finding, self._choices, self._original = finding, choices, original
        self._levels = choices.levels(finding)
        self._older_functions = live_functions()

    @contextlib.contextmanager
    def watch(self, live: LiveRun) -> Iterator[None]:
        self._found: dict[object, _Rival] | None = None
        self._looks = 0
        self._live = live
        try:
            yield
        finally:
            del self._live

    def result(self, live: LiveRun, error: BaseException | None) -> list[Site] | None:
        if self._found is None or live.tracker.own_error is not None:
            return None
        ran = self._lines.result(live, error).ran
        real = (r for r in self._found.values() if r.doubt is Doubt.CHOICE or r.line not in ran)
        return list(dict.fromkeys(rival.site for rival in real))

    def before_write(self, history: StorageHistory) -> None:
        live = self._live
        sources, storage, real = live.sources, history(), self._original.storage
        if self._looks >= _MOST_LOOKS or storage is None:
            return
        if real is not None and real.nbytes() != storage.nbytes():
            return
        with line_events.unheard():
            site = sources.site(live.tracker.stacks.take(sys._getframe()).instructions, live.cell)
            if (
                not site
                or not self._finding.written
                or _places(site) != _places(self._finding.written)
            ):
                return
            self._looks += 1
            functions = [*self._older_functions, *live_functions()]
            evaluator = Evaluator(sources, self._choices, functions)
            search = _Search(evaluator, self._finding, self._original, storage)
            scopes = _running_scopes(sources, live.cell)
            try:
                self._found = (self._found or {}) | search.through(self._levels, scopes)
            except TooMuchCode:
                self._found, self._looks = None, _MOST_LOOKS


class Original(NamedTuple):
    """What is known of the write in the user's own run."""

    storage: torch.UntypedStorage | None
    producer: str | None
    """The node that torch's message names. If the write was recorded, it is the write's."""
    has_as_many_writes: bool
    """The tensor's version moved as far as in the re-run."""


class _Search:
    """One look at the code around a write."""

    def __init__(
        self,
        evaluator: Evaluator,
        finding: Finding,
        original: Original,
        storage: torch.UntypedStorage,
    ) -> None:
        self._evaluator, self._original = evaluator, original
        self._sources, self._choices = evaluator.sources, evaluator.choices
        self._storages = {id(storage), id(original.storage or storage)}
        self._written = finding.written
        operation = plain_name(finding.write_operation or "?")
        is_recorded = operation.replace("_", "") in (original.producer or "").lower()
        self._operation = operation if is_recorded else None
        self._found: dict[object, _Rival] = {}
        self._entered: set[tuple[object, ...]] = set()

    def through(
        self, levels: Sequence[Level], scopes: Mapping[ast.AST, Scope]
    ) -> dict[object, _Rival]:
        for depth, level in enumerate(levels):
            scope = scopes.get(level.scope)
            if scope is None:  # a caller of the step that was re-run
                continue
            is_avoidable_within = level.has_chosen_callee or any(
                deeper.is_choice for deeper in levels[depth + 1 :]
            )
            ours = conditions_of(level.source, level.node)
            for node in _within_reach(level, with_own_block=is_avoidable_within):
                theirs = conditions_of(level.source, node)
                doubt = (
                    Doubt.of(theirs - ours) if self._original.has_as_many_writes else Doubt.CHOICE
                )
                # Where the choice also covers the save, another branch makes its own tensor.
                is_twin = level.save is not None and (
                    node is level.node is level.save or _are_apart(level, theirs)
                )
                is_chosen = level.has_chosen_callee if node is level.node else None
                self._visit(node, scope, doubt, is_twin, is_chosen)
        return self._found

    def _visit(
        self, node: ast.AST, scope: Scope, doubt: Doubt, is_twin: bool, is_chosen: bool | None
    ) -> None:
        """Note a write that may hit the tensor, or follow a call.

        Code without a doubt has run in the re-run too, and so did not make the write.
        """
        if target := _target(node):
            may_hit = is_twin or self._may_be_it(self._evaluator.values(target, scope))
            if doubt and may_hit and self._operation in (None, _operation(node)):
                self._note(scope.source, node, doubt)
        elif isinstance(node, ast.Call):
            if is_chosen is None:
                # Any other call matters as a choice only if it is given the tensor.
                is_chosen = self._may_be_it(self._evaluator.arguments(node, scope))
                is_chosen = is_chosen and not self._is_fixed(node, scope)
            is_twin = is_twin and (doubt is Doubt.CHOICE or is_chosen)
            for callee in self._evaluator.callees(node, scope, is_chosen):
                self._follow(callee, node, scope, Doubt.CHOICE if is_chosen else doubt, is_twin)

    def _is_fixed(self, call: ast.Call, scope: Scope) -> bool:
        """Whether a call always reaches the same function, as a tensor's own methods do."""
        owners = self._evaluator.values(getattr(call.func, "value", None), scope)
        is_method = is_method_call(call) and bool(tensors_in(owners))
        return is_method or self._choices.is_fixed(scope.source, call.func, not scope.depth)

    def _follow(
        self, callee: Callee, call: ast.Call, scope: Scope, doubt: Doubt, is_twin: bool
    ) -> None:
        inner = self._evaluator.enter(callee, call, scope)
        if inner is None:
            if doubt and self._library_may_write(callee, call, scope):
                self._note(scope.source, call, doubt)
            return
        given = frozenset(id(value) for values in inner.arguments.values() for value in values)
        if (key := (inner.node, given, doubt, is_twin)) in self._entered:
            return
        self._entered.add(key)
        for node in own_nodes(inner.node):
            if _target(node) or isinstance(node, ast.Call):
                own = Doubt.of(conditions_of(inner.source, node))
                self._visit(node, inner, max(doubt, own), is_twin, None)

    def _library_may_write(self, callee: Callee, call: ast.Call, scope: Scope) -> bool:
        given = [v for v in self._evaluator.arguments(call, scope) if v is not ANYTHING]
        if _UPDATES.fullmatch(called_name(call) or "") and self._operation is None:
            holders = [each for each in (callee.owner, *given) if not _is_scheduler(each)]
            return self._may_be_it(tensors_within(holders) or [])
        if issubclass(type(callee.owner), torch.nn.Module):
            return attribute_of(callee.owner, "inplace") is True and self._may_be_it(given)
        home = getattr(callee.function, "__module__", None)
        is_own = is_users_module(sys.modules.get(home or ""))
        is_known = home is None or is_own or Packages().trust(home) is Trust.BASE
        return not is_known and self._may_be_it(given)

    def _may_be_it(self, values: Iterable[object]) -> bool:
        values = list(values)
        is_it = (id(storage_of(tensor)) in self._storages for tensor in tensors_in(values))
        return any(value is ANYTHING for value in values) or any(is_it)

    def _note(self, source: Source, node: ast.AST, doubt: Doubt) -> None:
        site = self._sources.site_of(source, node)
        # An earlier run of the same cell has the same line under another number.
        if self._written and (site.code, site.line) != (self._written.code, self._written.line):
            self._found[site.code, site.line, doubt] = _Rival(site, (source.key, site.line), doubt)


def _within_reach(level: Level, with_own_block: bool) -> Iterator[ast.AST]:
    """Yield the writes and calls of a function that can run between the save and the failure.

    What follows the write in its own block runs only if the write did, unless that is avoidable.
    """
    source = level.source
    own = source.statement(level.node)
    first, last = 0, math.inf
    if level.save and level.save.lineno <= own.end_lineno:  # type: ignore[attr-defined]
        shared = conditions_of(source, level.backward) if level.backward else set()
        branches = [branch for branch, _ in conditions_of(source, level.save) - shared]
        first = min(getattr(n, "lineno", 0) for n in (source.statement(level.save), *branches))
    if level.backward and level.backward.lineno >= own.lineno:  # type: ignore[attr-defined]
        last = source.statement(level.backward).end_lineno
    block = source.block(own)
    later = range(0) if with_own_block else range(own.end_lineno + 1, block[-1].end_lineno + 1)
    for node in own_nodes(level.scope):
        line = getattr(node, "lineno", -1)
        is_work = _target(node) or isinstance(node, ast.Call)
        if is_work and first <= line <= last and line not in later:
            yield node


def _are_apart(level: Level, conditions: set[Condition]) -> bool:
    """Whether code under these conditions runs just when the save does not."""
    of_save = conditions_of(level.source, level.save) if level.save else set()
    return any((branch, not arm) in conditions for branch, arm in of_save)


def _target(node: ast.AST) -> ast.AST | None:
    """Return what a node itself writes to in place."""
    if isinstance(node, ast.Assign):
        return next((t for t in node.targets if isinstance(t, ast.Subscript)), None)
    return written_expression(node) if isinstance(node, (ast.AugAssign, ast.Call)) else None


def _operation(node: ast.AST) -> str:
    """Return `mul` for both `x *= y` and `x.mul_(y)`."""
    if isinstance(node, ast.AugAssign):
        return type(node.op).__name__.lower().replace("mult", "mul")
    return plain_name(called_name(node) or "__setitem__")


def _is_scheduler(value: object) -> bool:
    return issubclass(type(value), torch.optim.lr_scheduler.LRScheduler)


def _places(site: Site) -> list[object]:
    return [(frame.code, frame.line) for frame in site.own_frames]


def _running_scopes(sources: SourceIndex, cell: int | None) -> dict[ast.AST, Scope]:
    scopes = {}
    for frame in own_frames(sys._getframe()):
        site = sources.site([(frame.f_code, frame.f_lasti)], cell)
        if site and (node := sources.node(site)):
            source = sources.source_of(site)
            scopes[source.scope(node)] = Scope(source, source.scope(node), variables_of(frame))
    return scopes

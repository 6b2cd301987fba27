"""A custom Function whose backward is not the derivative of its forward.

It keeps copies of the inputs that the user's Functions get. Once the run has ended, it calls the
Functions on those in the sandbox.
"""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import inspect
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from ipy_inplace.checks.check import Check, Seen, Tools
from ipy_inplace.checks.tools.differences import DerivativeCheck, compare
from ipy_inplace.core.causes import WrongDerivative
from ipy_inplace.core.coverage import Coverage, Gap, Limit, RightDerivatives
from ipy_inplace.core.journal import replaced
from ipy_inplace.core.places import Site
from ipy_inplace.core.records import Finding, TensorInfo
from ipy_inplace.diagnosis.context import DiagnosisContext, Fault
from ipy_inplace.observe.events import Backward
from ipy_inplace.observe.next_call import on_next_call
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.sandbox.outcomes import OutOfTimeError, RefusedError
from ipy_inplace.sandbox.run import OnCopy, Sandbox
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.ownership import is_users_module
from ipy_inplace.source.text import FUNCTIONS
from ipy_inplace.torch_api import gradients
from ipy_inplace.torch_api.nodes import Node, is_custom
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.private import MissingInternal, private_function

_SECONDS = 20
_MOST_ELEMENTS = 1 << 23
_MOST_PLACES = 2


class FunctionCall(NamedTuple):
    arguments: tuple[Any, ...]
    """With copies of the tensors."""
    wanted: tuple[int, ...]
    """The positions of those that require grad."""


class Derivatives(Check):
    """Of each place it keeps the first call and a late one: first inputs are often all zero."""

    outlasts_errors = True

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self.calls: dict[Any, dict[tuple[Stack, bool], FunctionCall]] = {}
        """A Function whose inputs were too large to copy, or out of sight, has none."""
        self._counts: Counter[tuple[Any, Stack]] = Counter()
        self._wrong: list[tuple[Any, FunctionCall, DerivativeCheck]] = []
        self._right: list[str] = []
        self._gaps: dict[Limit, set[str]] = defaultdict(set)

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        """Meet each `ctx` as it is made, which is before `forward` can change an input."""
        try:
            owner, _ = private_function("function")
        except MissingInternal as missing:
            self.tracker.missing["the derivatives of custom Functions"] = str(missing)
            yield
            return
        earlier = vars(owner).get("__init__")

        def made(node: Node) -> None:
            if earlier:
                earlier(node)
            if not is_compiling():
                self.tracker.guarded(self._note, node, sys._getframe(1))

        with replaced(owner, "__init__", made):
            yield

    def before_backward(self, backward: Backward) -> None:
        for node in filter(is_custom, backward.nodes) if self.flow.is_new_shape else ():
            function = gradients.function_of(node)
            if not _is_users(function) and not function.__module__.startswith("torch."):
                self._gaps[Limit.LIBRARY_FUNCTION].add(function.__name__)
            elif _is_users(function):
                self.calls.setdefault(function, {})
                if backward.call.creates_graph:
                    self._gaps[Limit.SECOND_DERIVATIVE].add(function.__name__)

    def compare_on_copies(self, sandbox: Sandbox) -> None:
        """This calls the user's Functions, and frees the copies of their inputs."""
        calls = {function: [*each.values()] for function, each in self.calls.items()}
        self.calls = {}
        results: dict[tuple[Any, int], DerivativeCheck | None] = {}

        def job(on_copy: OnCopy) -> None:
            for function, each in calls.items():
                for number, call in enumerate(each):

                    def check(key: Any = (function, number), call: FunctionCall = call) -> None:
                        results[key] = compare(*on_copy.copy((key[0], call.arguments)), call.wanted)

                    on_copy.attempt(check)

        with contextlib.suppress(OutOfTimeError, RefusedError):
            sandbox.run(job, seconds=_SECONDS)
        for function, each in calls.items():
            done = [(c, r) for n, c in enumerate(each) if (r := results.get((function, n)))]
            if wrong := [(call, result) for call, result in done if result.mismatches]:
                self._wrong.append((function, *min(wrong, key=lambda pair: pair[1].is_doubtful)))
            elif any(result.is_surrogate for _, result in done):
                self._gaps[Limit.SURROGATE].add(function.__name__)
            elif done:
                self._right.append(function.__name__)
            else:
                self._gaps[Limit.UNREPEATABLE_FUNCTION].add(function.__name__)

    def conclusions(self, context: DiagnosisContext) -> Iterator[Seen]:
        wrong, self._wrong = self._wrong, []
        if not self.tracker.running:
            self._gaps[Limit.NO_RERUN].update(function.__name__ for function in self.calls)
            self.calls = {}
        for function, call, result in wrong:
            fault = _fault(function, call, result, context.sources, context.cell)
            yield Seen(fault, not result.is_doubtful)

    def coverage(self) -> Iterator[Coverage]:
        if self._right:
            yield RightDerivatives(tuple(self._right))
        yield from (
            Gap(limit, tuple(sorted(names))) for limit, names in self._gaps.items() if names
        )

    def _note(self, node: Node, caller: FrameType) -> None:
        function = gradients.function_of(node)
        if not _is_users(function) or not torch.is_grad_enabled():
            return
        if gradients.is_transformed() or gradients.has_dispatch_mode():
            return
        stack = self.tracker.stacks.take(caller)
        self._counts[function, stack] += 1
        count, calls = self._counts[function, stack], self.calls.get(function, {})
        is_due = not count & (count - 1)  # a power of two
        if not is_due or len({stack, *(place for place, _ in calls)}) > _MOST_PLACES:
            return
        # From torch 2.14 on `apply` is native code, so only `forward` shows the arguments.
        if code := getattr(function.forward, "__code__", None):
            keep = functools.partial(self.tracker.guarded, self._keep, node, (stack, count > 1))
            on_next_call(code, caller, keep)

    def _keep(self, node: Node, key: tuple[Stack, bool], arguments: list[Any]) -> None:
        # Without the `ctx`, and without the defaults that `apply` did not get.
        arguments = [each for each in arguments if each is not node][: len(node.needs_input_grad)]
        wanted = tuple(i for i, value in enumerate(arguments) if _requires_grad(value))
        if wanted and sum(tensor.numel() for tensor in tensors_in(arguments)) <= _MOST_ELEMENTS:
            call = FunctionCall(tuple(map(_copied, arguments)), wanted)
            self.calls.setdefault(gradients.function_of(node), {})[key] = call


def _is_users(function: Any) -> bool:
    module = sys.modules.get(function.__module__)
    return module is None or is_users_module(module)


def _requires_grad(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and gradients.is_readable(value)


def _copied(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _fault(
    function: Any,
    call: FunctionCall,
    result: DerivativeCheck,
    sources: SourceIndex,
    cell: int | None,
) -> Fault:
    worst, *others = result.mismatches
    tensor = call.arguments[worst.position]
    cause = WrongDerivative(
        function.__name__,
        worst.element,
        worst.value,
        worst.returned,
        worst.expected,
        others=tuple(_argument_name(function, other.position) for other in others),
        ignores_incoming=result.ignores_incoming,
        is_swapped=result.is_swapped,
        is_doubtful=result.is_doubtful,
    )
    name, dtype = _argument_name(function, worst.position), str(tensor.dtype)
    finding = Finding(
        cause=cause,
        evidence="observed",
        tensor=TensorInfo(name, tuple(tensor.shape), dtype.removeprefix("torch.")),
        written=_backward_line(function, sources, cell),
        node=f"{function.__name__}Backward",
    )
    return Fault(finding)


def _argument_name(function: Any, position: int) -> str:
    code = inspect.unwrap(function.forward).__code__
    has_ctx = "setup_context" not in {name for cls in function.__mro__[:-1] for name in _own(cls)}
    names = code.co_varnames[has_ctx : code.co_argcount]
    return names[position] if position < len(names) else f"argument {position + 1}"


def _own(cls: type) -> list[str]:
    return [] if cls.__module__.startswith("torch.") else [*vars(cls)]


def _backward_line(function: Any, sources: SourceIndex, cell: int | None) -> Site | None:
    """Its `return`, which is where the wrong value is handed over; with several, its `def`."""
    defined = {name for cls in function.__mro__ for name in _own(cls)}
    code = inspect.unwrap(function.vjp if "vjp" in defined else function.backward).__code__
    last = [step for step in dis.get_instructions(code) if step.opname.startswith("RETURN")]
    site = sources.site([(code, last[-1].offset)], cell) if last else None
    node = sources.node(site) if site else None
    if site is None or node is None:
        return site
    source = sources.source_of(site)
    scope = node if isinstance(node, FUNCTIONS) else source.scope(node)
    returns = [n for n in ast.walk(scope) if isinstance(n, ast.Return) and source.scope(n) is scope]
    if len(returns) == 1:
        return sources.site_of(source, returns[0])
    header = ast.Pass(
        lineno=scope.lineno,
        end_lineno=scope.lineno,
        col_offset=scope.col_offset,
        end_col_offset=len(source.lines[scope.lineno - 1].rstrip().encode()),
    )
    return sources.site_of(source, header)

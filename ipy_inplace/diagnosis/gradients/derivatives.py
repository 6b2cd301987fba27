"""Check the user's custom Functions on the inputs that they got, in the sandbox."""

from __future__ import annotations

import ast
import contextlib
import dis
import inspect
from dataclasses import dataclass, field
from typing import Any

from ipy_inplace.core.causes import WrongDerivative
from ipy_inplace.core.places import Site
from ipy_inplace.core.records import Finding, TensorInfo
from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.diagnosis.gradients.differences import DerivativeCheck, compare
from ipy_inplace.observe.gradients.functions import FunctionCall, FunctionCalls
from ipy_inplace.sandbox.outcomes import OutOfTimeError, RefusedError
from ipy_inplace.sandbox.run import OnCopy, Sandbox
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.text import FUNCTIONS

_SECONDS = 20


@dataclass
class Derivatives:
    faults: list[Fault] = field(default_factory=list)
    hazards: list[Fault] = field(default_factory=list)
    right: list[str] = field(default_factory=list)
    surrogates: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    """The names of Functions, like `right` and `surrogates`."""


def check_derivatives(
    recorded: FunctionCalls, sandbox: Sandbox, sources: SourceIndex, cell: int | None
) -> Derivatives:
    """It takes the copies of the inputs out of `recorded`, so that they are freed."""
    calls = {function: [*each.values()] for function, each in recorded.calls.items()}
    recorded.calls = {}
    results: dict[tuple[Any, int], DerivativeCheck | None] = {}

    def job(on_copy: OnCopy) -> None:
        for function, each in calls.items():
            for number, call in enumerate(each):

                def check(key: Any = (function, number), call: FunctionCall = call) -> None:
                    results[key] = compare(*on_copy.copy((key[0], call.arguments)), call.wanted)

                on_copy.attempt(check)

    with contextlib.suppress(OutOfTimeError, RefusedError):
        sandbox.run(job, seconds=_SECONDS)
    found = Derivatives()
    for function, each in calls.items():
        done = [(c, r) for n, c in enumerate(each) if (r := results.get((function, n)))]
        wrong = [(call, result) for call, result in done if result.mismatches]
        if any(result.is_surrogate for _, result in done) and not wrong:
            found.surrogates.append(function.__name__)
        elif wrong:
            call, result = min(wrong, key=lambda pair: pair[1].is_doubtful)
            fault = _fault(function, call, result, sources, cell)
            (found.hazards if result.is_doubtful else found.faults).append(fault)
        else:
            (found.right if done else found.unchecked).append(function.__name__)
    return found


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

"""What an expression of code that did not run may stand for.

It starts from the values of a re-run that stands at its write, and runs none of the user's code.
"""

from __future__ import annotations

import ast
import builtins
import functools
import gc
import inspect
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType, MethodType, ModuleType
from typing import NamedTuple, cast

import torch

from ipy_inplace.core.journal import ABSENT
from ipy_inplace.diagnosis.lookup import attribute_of, items_of, tensors_within
from ipy_inplace.reproduce.choices import Choices
from ipy_inplace.sandbox.owners import is_users_class
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.ownership import is_users_function, is_users_module
from ipy_inplace.source.syntax.calls import called_name, is_method_call, is_module_function
from ipy_inplace.source.syntax.variables import assignments, own_nodes, parameter_names
from ipy_inplace.source.syntax.writes import VIEWS, is_in_place_call
from ipy_inplace.source.text import Source

ANYTHING = object()
"""A value of which nothing is known."""

_DEEPEST = 8
_MOST_STEPS = 100_000
_LOOK_UP_BY_TEXT = ("getattr", "globals", "vars", "eval")
_MAY_RETURN_ITSELF = frozenset({"to", "cpu", "cuda", "float", "double", "half", "type", "type_as"})


class TooMuchCode(Exception):
    """Reading on would take too long, so nothing can be ruled out."""


@dataclass(frozen=True)
class Scope:
    """A function or a cell, with what is known of its variables."""

    source: Source
    node: ast.AST
    variables: Mapping[str, object]
    arguments: Mapping[str, Sequence[object]] = field(default_factory=dict)
    """For a function that is not running: what each parameter may be."""
    depth: int = 0
    known: dict[str, list[object]] = field(default_factory=dict)
    """The variables that have been worked out, or are being."""


class Callee(NamedTuple):
    function: object
    owner: object = ABSENT
    """What it is a method of."""


class Evaluator:
    """Gives the objects that an expression may stand for. A new tensor is none of them."""

    def __init__(self, sources: SourceIndex, choices: Choices, functions: Sequence[Callee]) -> None:
        """`functions` are all that a chosen call might reach."""
        self.sources, self.choices, self._functions = sources, choices, functions
        self._steps = 0
        self._assignments = functools.cache(lambda node: list(assignments(node)))

    def values(self, node: ast.AST | None, scope: Scope) -> list[object]:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise TooMuchCode
        match node:
            case ast.Name(id=name):
                return self._variable(name, scope)
            case ast.Attribute(value=owner, attr=name):
                return [v for each in self.values(owner, scope) for v in _attribute(each, name)]
            case ast.Subscript(value=inner) | ast.Starred(value=inner):
                return _unpacked(self.values(inner, scope))
            case ast.IfExp(body=first, orelse=second):
                return self._all([first, second], scope)
            case ast.BoolOp(values=parts) | ast.Tuple(elts=parts) | ast.List(elts=parts):
                return self._all(parts, scope)
            case ast.ListComp(elt=inner) | ast.GeneratorExp(elt=inner) | ast.NamedExpr(value=inner):
                return self.values(inner, scope)
            case ast.Call():
                return self._result(node, scope)
        return []

    def arguments(self, call: ast.Call, scope: Scope) -> list[object]:
        return self._all([*call.args, *(keyword.value for keyword in call.keywords)], scope)

    def callees(self, call: ast.Call, scope: Scope, is_chosen: bool) -> list[Callee]:
        """Return what a call may reach. A chosen one may also reach what is handed around."""
        if isinstance(call.func, ast.Attribute):
            name, owners = call.func.attr, self.values(call.func.value, scope)
            found = [Callee(attribute_of(owner, name), owner) for owner in owners]
        else:
            found = [*map(Callee, self.values(call.func, scope))]
        found = [part for callee in found for part in _resolved(callee)]
        return found + self._others(call, scope, is_blind=not found) if is_chosen else found

    def enter(self, callee: Callee, call: ast.Call, caller: Scope) -> Scope | None:
        """Return the scope of a function of the user's, as the call would start it."""
        function = callee.function
        if type(function) is not FunctionType or caller.depth >= _DEEPEST:
            return None
        source, node = self.sources.definition(function.__code__) or (None, None)
        if source is None or node is None:
            return None
        given = [self.values(argument, caller) for argument in call.args]
        if callee.owner is not ABSENT:
            given.insert(0, [callee.owner])
        names = parameter_names(node)
        defaults = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
        arguments = {name: [defaults[name]] if name in defaults else [] for name in names}
        arguments.update(zip(names, given, strict=False))
        arguments.update((k.arg, self.values(k.value, caller)) for k in call.keywords if k.arg)
        if rest := function.__code__.co_flags & inspect.CO_VARARGS and node.args.vararg:
            arguments[rest.arg] = [value for values in given[len(names) :] for value in values]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        closure = {name: value for name, cell in cells for value in gc.get_referents(cell)}
        variables = ChainMap(closure, function.__globals__, vars(builtins))
        return Scope(source, node, variables, arguments, caller.depth + 1)

    def _all(self, nodes: Iterable[ast.AST], scope: Scope) -> list[object]:
        return list({id(v): v for node in nodes for v in self.values(node, scope)}.values())

    def _variable(self, name: str, scope: Scope) -> list[object]:
        """Return its present value, and whatever else the scope may assign to it."""
        if name in scope.known:
            return scope.known[name]
        bindings = [b for b in self._assignments(scope.node) if getattr(b[0], "id", None) == name]
        is_local = scope.depth and (bindings or name in scope.arguments)
        found = scope.known[name] = list(scope.arguments.get(name, ()))
        if not is_local and name in scope.variables:
            found.append(scope.variables[name])
        for _, value, by_loop in bindings:
            values = self.values(value, scope)
            found += _unpacked(values) if by_loop else list(values)
        found[:] = {id(value): value for value in found}.values()
        return found

    def _result(self, call: ast.Call, scope: Scope) -> list[object]:
        name = called_name(call)
        if name in VIEWS or name in _MAY_RETURN_ITSELF or is_in_place_call(call):
            if is_method_call(call) and not is_module_function(call):
                return self.values(call.func.value, scope)  # type: ignore[attr-defined]
            return self._all(call.args[:1], scope)
        found: list[object] = []
        for callee in self.callees(call, scope, is_chosen=False):
            if inner := self.enter(callee, call, scope):
                returns = (
                    n for n in own_nodes(inner.node) if isinstance(n, (ast.Return, ast.Yield))
                )
                found += self._all([n.value for n in returns if n.value], inner)
            elif _hands_back_parts(callee):
                given = [callee.owner, *self._all(call.args, scope)]
                tensors = tensors_within(given)
                found += [*_unpacked(given), *([ANYTHING] if tensors is None else tensors)]
        return found

    def _others(self, call: ast.Call, scope: Scope, is_blind: bool) -> list[Callee]:
        """Return the live functions that another state than the present one could lead to."""
        wanted = self.choices.handed_around | {"<lambda>", "__call__", called_name(call)}
        wanted |= {"forward"} if is_blind else set()
        look_ups = [part for part in ast.walk(call.func) if called_name(part) in _LOOK_UP_BY_TEXT]
        # `getattr(updates, name)` gives any method of `updates`, `globals()[name]` any function.
        owners = [v for part in look_ups for v in self._all(getattr(part, "args", [])[:1], scope)]
        kinds = {type(ABSENT) if type(owner) is ModuleType else type(owner) for owner in owners}
        return [
            callee
            for callee in self._functions
            if cast(FunctionType, callee.function).__name__ in wanted
            or (look_ups and (not kinds or type(callee.owner) in kinds))
            if _accepts(callee, call)
        ]


def live_functions() -> list[Callee]:
    """Return the user's functions, and each method with every instance of its class.

    Within a re-run, the collector lists only the objects that are new.
    """
    everything = gc.get_objects()
    kinds = {kind for kind in set(map(type, everything)) if is_users_class(kind)}
    methods = [
        Callee(member, instance)
        for instance in everything
        if type(instance) in kinds
        for base in type(instance).__mro__
        for member in vars(base).values()
        if is_users_function(member)
    ]
    unbound = {id(callee.function) for callee in methods}
    functions = [each for each in everything if type(each) is FunctionType]
    plain = (each for each in functions if is_users_function(each) and id(each) not in unbound)
    return [*map(Callee, plain), *methods]


def _accepts(callee: Callee, call: ast.Call) -> bool:
    """Whether a function could be called with as many arguments as the call has."""
    if any(isinstance(a, ast.Starred) for a in call.args) or any(not k.arg for k in call.keywords):
        return True
    count = len(call.args) + (callee.owner is not ABSENT)
    signature = inspect.signature(cast(FunctionType, callee.function), follow_wrapped=False)
    try:
        signature.bind(*range(count), **{str(keyword.arg): None for keyword in call.keywords})
    except TypeError:
        return False
    return True


def _attribute(owner: object, name: str) -> list[object]:
    if owner is ANYTHING:
        return [ANYTHING]
    if issubclass(type(owner), torch.Tensor):
        # A write through `.data` is not counted, so it cannot have raised the error.
        is_view = name in VIEWS and name != "data"
        return [cast(torch.Tensor, owner).grad] if name == "grad" else [owner] if is_view else []
    value = attribute_of(owner, name)
    return [ANYTHING] if type(value) is property else [] if value is ABSENT else [value]


def _unpacked(values: Iterable[object]) -> list[object]:
    """Return the items of each container. Any other value, such as a tensor, stands for itself."""
    return [item for value in values for item in items_of(value) or [value]]


def _resolved(callee: Callee) -> Iterator[Callee]:
    """Yield the functions behind a method, a `partial`, a decorator, a module or an object."""
    function, kind = callee.function, type(callee.function)
    if kind is MethodType:
        yield from _resolved(Callee(function.__func__, function.__self__))  # type: ignore[attr-defined]
    elif kind in (staticmethod, classmethod, functools.partial):
        inner = function.func if kind is functools.partial else function.__func__  # type: ignore[attr-defined]
        yield from _resolved(Callee(inner, callee.owner if kind is classmethod else ABSENT))
    elif kind is FunctionType:
        is_stored = is_users_module(callee.owner) or issubclass(type(callee.owner), type)
        own = inspect.unwrap(cast(FunctionType, function))
        yield Callee(own, ABSENT if is_stored else callee.owner)
    elif issubclass(kind, torch.nn.Sequential):
        yield from (part for layer in items_of(function) for part in _resolved(Callee(layer)))
    elif is_users_class(kind) or issubclass(kind, torch.nn.Module):
        name = "forward" if issubclass(kind, torch.nn.Module) else "__call__"
        yield Callee(attribute_of(kind, name), function)
    elif function is not ABSENT:
        yield callee


def _hands_back_parts(callee: Callee) -> bool:
    """Whether a library's function may return something that it was given, as `next` does."""
    function, owner = callee
    if issubclass(type(owner), torch.Tensor) or getattr(function, "__name__", "") == "forward":
        return False
    is_maths = type(owner) is ModuleType and owner.__name__.startswith(("torch", "numpy", "math"))
    return not is_maths and not any(function is each for each in (float, int, len, sum, range))

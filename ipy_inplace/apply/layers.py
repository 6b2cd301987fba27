"""Bring an edited setting, such as a dropped `inplace=True`, to the layers that exist already."""

from __future__ import annotations

import ast
import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ipy_inplace.apply.holdings import is_a
from ipy_inplace.diagnosis.names import reachable
from ipy_inplace.source.ownership import is_library
from ipy_inplace.source.syntax.calls import called_name
from ipy_inplace.source.syntax.variables import parameter_names
from ipy_inplace.source.text import FUNCTIONS, Source

_CONTAINERS = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)
_SWITCHES = ("inplace", "broadcast_buffers")
"""Arguments that a module merely keeps, under the same name, and reads at each call."""


Scopes = Sequence[tuple[Source, dict[str, Any]]]
"""Cells and files, each with its globals."""


class Switch(NamedTuple):
    layer: torch.nn.Module
    name: str


class Edited(NamedTuple):
    """A statement that ran when something was built, before and after an edit."""

    source: Source
    """Where `old` stands."""
    old: ast.stmt
    new: ast.stmt | None
    scope: dict[str, object]


def switches(edited: Edited, everywhere: Scopes) -> list[Switch] | None:
    """Return what to switch off in existing modules.

    Return None if the edit does more than that, or if it is unclear which modules are meant.

    `everywhere` has all the user's code as the fix leaves it.
    """
    if edited.old is None or edited.new is None:
        return None
    old, new = (
        [node for node in _in_order(statement) if isinstance(node, ast.Call)]
        for statement in (edited.old, edited.new)
    )
    if target := _assigned_switch(edited):
        return [Switch(each, target.attr) for each in _values(edited, target.value) or ()] or None
    if _without_switches(edited.old) != _without_switches(edited.new):
        return None
    found = []
    for name in _SWITCHES:
        for kind in {called_name(call) or "" for call in old}:
            pairs = zip(old, new, strict=True)
            alike = [(a, b) for a, b in pairs if called_name(a) == kind and _is_on(a, name)]
            turned_off = [not _is_on(after, name) for _, after in alike]
            if any(turned_off):
                layers = _built_by(edited, kind, name, turned_off, everywhere)
                if layers is None:
                    return None
                found += [Switch(layer, name) for layer in layers]
    return found


def _is_on(call: ast.Call, name: str) -> bool:
    """Whether the call may build a module with this switch on."""
    given = next((k.value for k in call.keywords if k.arg == name), None)
    if name == "broadcast_buffers":
        is_wrapper = called_name(call) in ("DistributedDataParallel", "DDP")
        return is_wrapper and getattr(given, "value", True) is not False
    given = given or _positional(call)
    return given is not None and getattr(given, "value", True) is not False


def _positional(call: ast.Call) -> ast.expr | None:
    """Return the `True` in `nn.ReLU(True)`, if a call has such an argument."""
    layer = getattr(torch.nn, called_name(call) or "", None)
    names = list(inspect.signature(layer).parameters) if inspect.isclass(layer) else []
    return dict(zip(names, call.args, strict=False)).get("inplace")


def _in_order(statement: ast.AST) -> list[ast.expr]:
    located = (node for node in ast.walk(statement) if isinstance(node, ast.expr))
    return sorted(located, key=lambda node: (node.lineno, node.col_offset))


def _without_switches(statement: ast.AST) -> str:
    tree = ast.parse(ast.unparse(statement))
    for call in [node for node in ast.walk(tree) if isinstance(node, ast.Call)]:
        call.args = [argument for argument in call.args if argument is not _positional(call)]
        call.keywords = [keyword for keyword in call.keywords if keyword.arg not in _SWITCHES]
    return ast.dump(tree)


def _assigned_switch(edited: Edited) -> Any:
    """Return the target of a new `layer.inplace = False`."""
    if isinstance(new := edited.new, ast.Assign) and getattr(new.value, "value", 1) is False:
        return new.targets[0] if getattr(new.targets[0], "attr", None) in _SWITCHES else None
    return None


def _built_by(
    edited: Edited, kind: str, name: str, turned_off: list[bool], everywhere: Scopes
) -> list[torch.nn.Module] | None:
    """Return the layers that the edited calls built, or None if they cannot be told from others.

    `turned_off` has an entry for each call in the statement that turned the switch on.
    """

    def among(modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
        names = {kind, "DistributedDataParallel" if kind == "DDP" else kind}
        return [m for m in modules if type(m).__name__ in names and vars(m).get(name)]

    holders = _holders(edited)
    if holders is None:
        # Switching off a layer of some other line could change what the model computes.
        others = _built_elsewhere(kind, name, everywhere)
        if others is None:
            return None
        return [layer for layer in among(_own_layers(edited.scope)) if id(layer) not in others]
    layers = []
    for holder in holders:
        inside = among(_built_in_place(holder))
        if len(inside) == len(turned_off):
            layers += [layer for layer, is_off in zip(inside, turned_off, strict=True) if is_off]
        elif inside and not all(turned_off):
            return None
        else:
            layers += inside
    return layers


def _holders(edited: Edited) -> list[Any] | None:
    targets = getattr(edited.old, "targets", ())
    return _values(edited, targets[0]) if targets else None


def _built_elsewhere(kind: str, name: str, everywhere: Scopes) -> set[int] | None:
    """Return the ids of the modules from the lines that keep the switch on.

    Return None if that is unknown.
    """
    found: set[int] = set()
    for source, scope in everywhere:
        for call in source.nodes if kind in source.text else ():
            if isinstance(call, ast.Call) and called_name(call) == kind and _is_on(call, name):
                holders = _holders(Edited(source, source.statement(call), None, scope))
                if holders is None:
                    return None
                found.update(id(layer) for holder in holders for layer in _built_in_place(holder))
    return found


def _built_in_place(value: Any) -> Iterator[torch.nn.Module]:
    """Yield the modules that one expression built.

    A class of the user's builds its parts elsewhere.
    """
    if isinstance(value, torch.nn.Module):
        yield value
    is_dict = type(value) is dict
    if isinstance(value, _CONTAINERS) or is_dict or type(value) in (list, tuple):
        parts = value.children() if isinstance(value, _CONTAINERS) else value
        for part in value.values() if is_dict else parts:
            yield from _built_in_place(part)


def _own_layers(scope: dict[str, object]) -> list[torch.nn.Module]:
    """Return every module but the parts of a library's model, which the user did not build."""
    modules = {id(m): m for m in _everything(scope) if issubclass(type(m), torch.nn.Module)}
    foreign = {
        id(part)
        for module in modules.values()
        if not isinstance(module, _CONTAINERS) and _is_from_library(type(module))
        if not type(module).__module__.startswith("torch.")
        for part in module.children()
    }
    return [module for key, module in modules.items() if key not in foreign]


def _is_from_library(kind: type) -> bool:
    code = getattr(kind.__init__, "__code__", None)  # type: ignore[misc]
    return code is None or is_library(code.co_filename)


def _everything(scope: dict[str, object]) -> Iterator[Any]:
    main = vars(sys.modules["__main__"])
    return (value for _, value in reachable([scope, main], with_private=True))


def _values(edited: Edited, node: ast.AST) -> list[Any] | None:
    """Return what a variable, or an attribute of `self`, holds in each instance.

    Return None if unknown.
    """
    if isinstance(node, ast.Attribute):
        owners = _values(edited, node.value)
        found = owners and [getattr(owner, node.attr, None) for owner in owners]
        return None if found is None else [value for value in found if value is not None]
    if not isinstance(node, ast.Name):
        return None
    function = edited.source.scope(edited.old)
    if not isinstance(function, FUNCTIONS):
        return [edited.scope[node.id]] if node.id in edited.scope else []
    is_method = isinstance(edited.source.parent(function), ast.ClassDef)
    if is_method and node.id in parameter_names(function)[:1]:
        owner = edited.source.parent(function).name
        return list({id(v): v for v in _everything(edited.scope) if is_a(v, owner)}.values())
    return None

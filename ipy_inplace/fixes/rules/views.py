"""Rules for views from iteration, `unbind`, `chunk` and `split`, which autograd protects.

The same views may be written to when taken one by one. Unlike a copy, they keep passing the write
on to their base.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ipy_inplace.diagnosis import names
from ipy_inplace.fixes.editing import (
    Candidate,
    FixContext,
    Replacement,
    SourceNode,
    is_read_later,
    method_name,
    reads,
)
from ipy_inplace.records import quoted


class _Form(NamedTuple):
    base: str
    replacement: Replacement
    changes: str | None = None

    def candidate(self) -> Candidate:
        title = f"Take views that may be written to, so that the write reaches {quoted(self.base)}"
        return Candidate(title, [self.replacement], self.changes)


def writable_views(context: FixContext) -> Iterator[Candidate]:
    return (form.candidate() for form in _forms(context.save))


def writable_views_of_used_base(context: FixContext) -> Iterator[Candidate]:
    """Where later lines read the base, a copy would keep the write from them."""
    for form in _forms(context.save):
        if context.write and is_read_later(context.write, form.base):
            yield form.candidate()


def _forms(origin: SourceNode | None) -> Iterator[_Form]:
    if origin is None:
        return
    name = method_name(origin.node)
    if name in ("unbind", "chunk", "split"):
        yield from _instead_of_call(origin)
        return
    for node in origin.node.args if name in ("enumerate", "zip") else [origin.node]:
        if names.is_variable(node):
            base, i = origin.at(node).text, _index_name(node)
            yield _Form(
                base, origin.at(node).replace(f"({base}[{i}] for {i} in range(len({base})))")
            )


def _instead_of_call(call: SourceNode) -> Iterator[_Form]:
    is_method = names.is_method_call(call.node) and not names.is_module_function(call.node)
    arguments = [call.node.func.value] if is_method else []
    arguments += call.node.args
    arguments += [k.value for k in sorted(call.node.keywords, key=lambda k: k.arg == "dim")]
    if not arguments or not names.is_variable(arguments[0]):
        return
    base, *rest = (call.at(argument).text for argument in arguments)
    if method_name(call.node) == "unbind":
        dim, i = (*rest, "0")[0], _index_name(call.node)
        selected = f"[{base}.select({dim}, {i}) for {i} in range({base}.size({dim}))]"
        yield _Form(base, call.replace(selected))
    elif rest and method_name(call.node) == "split":
        size, dim = (*rest, "0")[:2]
        starts = f"list(range({size}, {base}.size({dim}), {size}))"
        yield _Form(base, call.replace(f"{base}.tensor_split({starts}, {dim})"))
    elif rest:
        count, dim = (*rest, "0")[:2]
        changes = f"The parts get other sizes if the length is no multiple of {quoted(count)}."
        yield _Form(base, call.replace(f"{base}.tensor_split({count}, {dim})"), changes)


def _index_name(node: ast.AST) -> str:
    name = "i"
    while name in reads(node):
        name += "i"
    return name

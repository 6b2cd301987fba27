"""Rules for views from iteration, `unbind`, `chunk` and `split`, which autograd protects.

The same views may be written to when taken one by one. Unlike a copy, they keep passing the write
on to their base.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from ipy_inplace.core.remedies import Alteration, Remedy, action
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.source.syntax.calls import called_name, is_method_call, is_module_function
from ipy_inplace.source.syntax.editing import Replacement, SourceNode, is_read_later
from ipy_inplace.source.syntax.variables import is_variable, reads


class _Form(NamedTuple):
    base: str
    replacement: Replacement
    parts: str | None = None
    """The number of chunks, whose sizes may now be other ones."""

    def candidate(self) -> Candidate:
        if self.parts:
            does = action(Alteration.UNEVEN_VIEWS, self.base, self.parts)
        else:
            does = action(Remedy.WRITABLE_VIEWS, self.base)
        return Candidate(does, [self.replacement])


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
    name = called_name(origin.node)
    if name in ("unbind", "chunk", "split"):
        yield from _instead_of_call(origin)
        return
    for node in origin.node.args if name in ("enumerate", "zip") else [origin.node]:
        if is_variable(node):
            base, i = origin.at(node).text, _index_name(node)
            yield _Form(
                base, origin.at(node).replace(f"({base}[{i}] for {i} in range(len({base})))")
            )


def _instead_of_call(call: SourceNode) -> Iterator[_Form]:
    is_method = is_method_call(call.node) and not is_module_function(call.node)
    arguments = [call.node.func.value] if is_method else []
    arguments += call.node.args
    arguments += [k.value for k in sorted(call.node.keywords, key=lambda k: k.arg == "dim")]
    if not arguments or not is_variable(arguments[0]):
        return
    base, *rest = (call.at(argument).text for argument in arguments)
    if called_name(call.node) == "unbind":
        dim, i = (*rest, "0")[0], _index_name(call.node)
        selected = f"[{base}.select({dim}, {i}) for {i} in range({base}.size({dim}))]"
        yield _Form(base, call.replace(selected))
    elif rest and called_name(call.node) == "split":
        size, dim = (*rest, "0")[:2]
        starts = f"list(range({size}, {base}.size({dim}), {size}))"
        yield _Form(base, call.replace(f"{base}.tensor_split({starts}, {dim})"))
    elif rest:
        count, dim = (*rest, "0")[:2]
        yield _Form(base, call.replace(f"{base}.tensor_split({count}, {dim})"), count)


def _index_name(node: ast.AST) -> str:
    name = "i"
    while name in reads(node):
        name += "i"
    return name

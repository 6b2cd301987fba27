"""Rules for module hooks, where the write or the view is not the hook's to simply drop."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ipy_inplace.core.remedies import Alteration, Remedy, action
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.fixes.rules.write import without_write
from ipy_inplace.source.syntax.calls import called_name
from ipy_inplace.source.syntax.editing import SourceNode
from ipy_inplace.source.syntax.variables import parameter_names
from ipy_inplace.source.syntax.writes import underlying, written_expression
from ipy_inplace.source.text import FUNCTIONS


def return_from_hook(context: FixContext) -> Iterator[Candidate]:
    """A hook that returns nothing acts only through its write, so it must return the new value."""
    write, written = context.write, context.fault.finding.written
    if not write or not written or not isinstance(hook := write.scope, FUNCTIONS):
        return
    caller = written.stack[written.stack.index(written.own_frames[-1]) - 1]
    returns = any(isinstance(node, ast.Return) for node in ast.walk(hook))
    target = written_expression(write.node)
    variable = target and underlying(target)
    if returns or not (
        caller.library and "hook(" in caller.code and isinstance(variable, ast.Name)
    ):
        return
    parameters = [name for name in parameter_names(hook) if name != "self"]
    name, last = variable.id, write.at(hook.body[-1])
    if name in parameters[2:3]:
        result = name
    elif len(parameters) == 2 and _is_first_of(hook, name, parameters[1]):
        result = f"({name}, *{parameters[1]}[1:])"
    else:
        return
    does = action(Remedy.RETURN_FROM_HOOK, name)
    edits = without_write(write, target) if target is variable else None
    if (
        edits
        and isinstance(write.node, ast.AugAssign)
        and write.node is last.node
        and result == name
    ):
        yield Candidate(does, [write.replace(edits[0].text.replace(f"{name} =", "return", 1))])
    else:
        edits = edits or [write.statement.insert_before(f"{name} = {name}.clone()")]
        yield Candidate(does, [*edits, last.insert_after(f"return {result}")])


def _is_first_of(function: ast.AST, name: str, arguments: str) -> bool:
    forms = (f"{name} = {arguments}[0]", f"{name}, = {arguments}")
    return any(ast.unparse(node) in forms for node in ast.walk(function))


def tensor_hook_for_module_hook(context: FixContext) -> Iterator[Candidate]:
    """A full backward hook makes the module's output a view; a hook on that tensor does not."""
    calls = [
        located
        for located in context.everywhere(ast.Call)
        if called_name(located.node) == "register_full_backward_hook"
        and len(located.node.args) == 1
    ]
    for call in calls:
        hook: SourceNode = call.at(call.node.args[0])
        owner = call.at(call.node.func.value).text
        helper = (
            "def watch_output(module, args, output):\n"
            f"    hook = {hook.text}\n"
            "    if output.requires_grad:\n"
            "        output.register_hook(lambda grad: hook(module, (), (grad,)))\n"
        )
        yield Candidate(
            action(Alteration.HOOK_ON_OUTPUT, owner),
            [
                call.statement.insert_before(helper),
                call.replace(f"{owner}.register_forward_hook(watch_output)"),
            ],
            rebuilds=True,
            is_search=len(calls) > 1,
        )

"""Rules that cut the graph of an earlier step off a value, and keep the value."""

from __future__ import annotations

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ipy_inplace.core.remedies import Alteration, action
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.fixes.rules.old_graph import is_in_step, loop_of_step, without_retain_graph
from ipy_inplace.source.syntax.calls import called_name
from ipy_inplace.source.syntax.editing import Replacement, SourceNode
from ipy_inplace.source.syntax.variables import assigned_text, binds, reads
from ipy_inplace.source.syntax.writes import underlying, written_expression
from ipy_inplace.source.text import FUNCTIONS


def cut_carried_state(context: FixContext) -> Iterator[Candidate]:
    """Detach a hidden state, reset a running loss or clear a list, once backward is done."""
    step = loop_of_step(context)
    if not step or not is_in_step(context, step[0]):
        return
    loop, backward = step
    appended = {
        ast.unparse(located.node.func.value)
        for located in context.everywhere(ast.Call)
        if called_name(located.node) == "append" and isinstance(located.node.func, ast.Attribute)
    }
    cuts: dict[str, tuple[Alteration, str]] = {}
    for path, is_scalar in context.fault.holders.items():
        name = re.sub(r"(\[\d+\].*)", "", path)
        if name in cuts or not _is_carried(name, loop):
            continue
        if name == path and is_scalar and _is_running_sum(context, name):
            cuts[name] = Alteration.RESET_SUM, f"{name} = 0"
        elif name == path:
            cuts[name] = Alteration.DETACH_STATE, f"{name} = {name}.detach()"
        elif any(tail.rpartition(".")[2] == name.rpartition(".")[2] for tail in appended):
            # Lists that grow in step with it, such as rewards, have to go too.
            uses = (s for s in context.everywhere(ast.Assign) if name in reads(s.node))
            partners = sorted({other for use in uses for other in reads(use.node) & appended})
            cuts[name] = (
                Alteration.CLEAR_LIST,
                "\n".join(f"{n}.clear()" for n in dict.fromkeys([name, *partners])),
            )
        else:
            cuts[name] = (
                Alteration.DETACH_STATE,
                f"{name} = tuple(part.detach() for part in {name})",
            )
    groups = [[name] for name in cuts]
    if len(cuts) > 1:
        groups.append(list(cuts))
    for group in groups:
        names_by_cut = defaultdict(list)
        for name in group:
            names_by_cut[cuts[name][0]].append(name)
        actions = [action(cut, *names) for cut, names in names_by_cut.items()]
        lines = "\n".join(cuts[name][1] for name in group)
        yield from without_retain_graph(context, actions, [backward.insert_after(lines)])


def _is_running_sum(context: FixContext, name: str) -> bool:
    """As opposed to state, such as a moving average, whose value has to be kept."""
    for located in context.everywhere((ast.Assign, ast.AugAssign)):
        if name in binds(located.node) and name in reads(located.node):
            update = located.node if isinstance(located.node, ast.AugAssign) else located.node.value
            if name in map(ast.unparse, _terms(update)):
                return True
    return False


def _terms(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Sub)):
        return _terms(node.left) + _terms(node.right)
    if isinstance(node, ast.AugAssign) and isinstance(node.op, (ast.Add, ast.Sub)):
        return [node.target]
    return [node]


def _is_carried(name: str, loop: SourceNode) -> bool:
    """Whether a pass of the loop reads the variable before giving it a new value."""
    for statement in loop.node.body:
        if isinstance(statement, ast.Assign) and name in binds(statement):
            return name in reads(statement)
        if name in reads(statement):
            inner = (n for n in ast.walk(statement) if isinstance(n, ast.stmt))
            touching = (n for n in inner if not hasattr(n, "body") and name in reads(n) | binds(n))
            first = min(touching, key=lambda n: n.lineno, default=statement)
            return name in reads(first)
    return True  # only functions that the loop calls touch it


def detach_where_read(context: FixContext) -> Iterator[Candidate]:
    """A layer carries state in an attribute. A cut there serves every loop that calls it."""
    held = {re.sub(r"\[.*", "", path).rpartition(".")[2]: path for path in context.fault.holders}
    calls = [n for site in context.fault.carried_uses for n in context.nodes_on(site)[::-1]]
    methods = {n.scope: n for n in (*calls, *context.saves[::-1]) if isinstance(n.scope, FUNCTIONS)}
    for scope, call in methods.items():
        names = [n for n in sorted(binds(scope) & reads(scope)) if n.removeprefix("self.") in held]
        text = call.at(scope).text
        if names := [n for n in names if n.startswith("self.") and f"{n}.detach()" not in text]:
            first = next(node for node in scope.body if reads(node).intersection(names))
            paths = (held[name.removeprefix("self.")] for name in names)
            code = "\n".join(map(partial(_detaching, context, call), names, paths))
            does = action(Alteration.DETACH_BEFORE_USE, *names)
            for candidate in without_retain_graph(
                context, [does], [call.at(first).insert_before(code)]
            ):
                yield replace(candidate, keeps_first_step=True)


def _detaching(context: FixContext, place: SourceNode, name: str, path: str) -> str:
    """Return code that detaches an attribute, also where that starts as `None` or as a number."""
    if path.endswith("]"):
        return f"{name} = None if {name} is None else tuple(part.detach() for part in {name})"
    attribute = name.rpartition(".")[2]
    setting = re.compile(
        rf"""\.{attribute}\b[^=\n]*= *(None|\d[\d.]*) *($|[,#;])|["']{attribute}["'], *None""", re.M
    )
    if any(setting.search(source.text.replace("\r", "")) for source in context.editable):
        return f"if torch.is_tensor({name}):\n" + place.indent(f"{name} = {name}.detach()")
    return f"{name} = {name}.detach()"


def detach_at_reset(context: FixContext) -> Iterator[Candidate]:
    """`state.zero_()` gives the state new values, and keeps its graph."""
    resets = {
        reset.at(underlying(target)).text: reset.statement
        for reset in filter(None, map(context.node_at, context.fault.resets))
        if (target := written_expression(reset.node)) and "grad" not in reset.text
    }
    # Only those that were seen in the graph are all known to be needed.
    groups = [] if context.fault.finding.reset else [[name] for name in resets]
    for names in [*groups, list(resets)] if resets else ():
        does = action(Alteration.DETACH_AT_RESET, *names)
        for form in ("{0}.detach_()", "{0} = {0}.detach()"):  # a view takes only the second
            edits = [resets[name].insert_after(form.format(name)) for name in names]
            for candidate in without_retain_graph(context, [does], edits):
                yield replace(candidate, is_last_resort=candidate.is_last_resort or "=" in form)


def make_constant(context: FixContext) -> Iterator[Candidate]:
    """An old result is only compared with. Computing it again would cancel the gradient."""
    found = list(filter(None, map(context.node_at, context.fault.constants)))
    if found and len(found) == len(context.fault.constants):
        does = action(Alteration.MAKE_CONSTANT, *dict.fromkeys(map(_result_name, found)))
        yield from without_retain_graph(context, [does], list(map(_without_graph, found)))


def _result_name(made: SourceNode) -> str:
    return assigned_text(made.source.parent(made.node)) or made.text


def _without_graph(made: SourceNode) -> Replacement:
    """A call may give several results, and a statement such as `x -= y` gives none to detach."""
    targets = getattr(made.source.parent(made.node), "targets", ())
    if isinstance(made.node, ast.expr) and not any(isinstance(t, ast.Tuple) for t in targets):
        return made.call("detach")
    return made.statement.wrap("with torch.no_grad():")

"""Rules that compute again what outlived its step. A copy would only hide that fault."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ipy_inplace.core.causes import SecondBackward
from ipy_inplace.core.remedies import Action, Alteration, Remedy, action
from ipy_inplace.fixes.context import Candidate, FixContext
from ipy_inplace.fixes.moving import side_by_side, statements_from
from ipy_inplace.fixes.rules.order import dependents
from ipy_inplace.source.syntax.calls import called_name, keyword
from ipy_inplace.source.syntax.editing import Replacement, SourceNode
from ipy_inplace.source.syntax.variables import assigned_text, binds, parameter_names, reads
from ipy_inplace.source.text import FUNCTIONS


def loop_of_step(context: FixContext) -> tuple[SourceNode, SourceNode] | None:
    """The innermost loop around the backward call, and the statement in it that leads there."""
    for located in context.backwards[::-1]:
        if loops := located.source.loops(located.node):
            return located.at(loops[0]), located.statement
    return None


def without_retain_graph(
    context: FixContext,
    actions: Sequence[Action],
    replacements: list[Replacement],
    rebuilds: bool = False,
) -> Iterator[Candidate]:
    """Yield the edit, first without `retain_graph=True`, which only postponed the error."""
    first, *also = actions
    plain = Candidate(first, replacements, tuple(also), is_root_cause=True, rebuilds=rebuilds)
    call = context.backwards[-1]
    if (retained := keyword(call.node, "retain_graph")) and not _has_other_backward(context):
        yield replace(
            plain,
            replacements=[*replacements, call.remove_argument(retained)],
            also=(*also, action(Remedy.DROP_RETAIN_GRAPH)),
        )
        plain = replace(plain, is_last_resort=True)
    yield plain


def _has_other_backward(context: FixContext) -> bool:
    """Whether the step has another backward call. It may need the graph even if it did not run."""
    step = loop_of_step(context)
    start = next(
        (i + 1 for i, n in enumerate(context.backwards) if step and step[0].contains(n)), 0
    )
    inside = context.backwards[start:]
    bodies = [*([step[0].node] if step else []), *(located.scope for located in inside)]
    calls = (node for body in bodies for node in ast.walk(body) if isinstance(node, ast.Call))
    own = {located.node for located in context.backwards}
    return any(called_name(call) in ("backward", "grad") and call not in own for call in calls)


def is_in_step(context: FixContext, loop: SourceNode) -> bool:
    return any(loop.contains(save) for save in context.saves)


def compute_in_loop(context: FixContext) -> Iterator[Candidate]:
    """Something was computed once, before the loop."""
    step = loop_of_step(context)
    if not step or is_in_step(context, step[0]):
        return
    loop = step[0]
    for save in context.saves:
        first = save.statement
        if not isinstance(first.node, ast.Assign):
            continue
        in_reach = first.scope is loop.scope or isinstance(first.scope, ast.Module)
        again = dependents(statements_from(context, first, loop)) if in_reach else [first]
        code = "\n".join(located.lines for located in again)
        for parameter, attribute in () if in_reach else _stored_parameters(first):
            code = re.sub(rf"(?<![\w.]){parameter}\b", attribute, code)
        name = ", ".join(sorted(binds(again[-1].node)))
        held = {re.sub(r"\[.*", "", path) for path in context.fault.holders}
        if held.isdisjoint(set().union(*(binds(located.node) for located in again))):
            continue
        if not in_reach and "." not in name:
            continue
        if not context.fault.is_trained and isinstance(context.fault.cause, SecondBackward):
            # What is built on the result may be no tensor, but a data set or a loader.
            yield from map(_detached, again[::-1])
        insertion = loop.at(loop.node.body[0]).insert_before(code)
        does = action(Alteration.COMPUTE_IN_LOOP, name)
        yield from without_retain_graph(context, [does], [insertion])


def _detached(assignment: SourceNode) -> Candidate:
    return Candidate(
        action(Alteration.DETACH_UNTRAINED, ", ".join(sorted(binds(assignment.node)))),
        [assignment.at(assignment.node.value).call("detach")],
        is_root_cause=True,
    )


def _stored_parameters(statement: SourceNode) -> Iterator[tuple[str, str]]:
    """`l2` and `self.l2`, where the same method has `self.l2 = l2`."""
    for node in ast.walk(statement.scope):
        if isinstance(node, ast.Assign):
            targets, values = (
                getattr(side, "elts", [side]) for side in (node.targets[0], node.value)
            )
            for target, value in zip(targets, values, strict=False):
                if isinstance(target, ast.Attribute) and isinstance(value, ast.Name):
                    yield value.id, ast.unparse(target)


def recompute_stored_loss(context: FixContext) -> Iterator[Candidate]:
    """The loop goes through `(loss, sample)` pairs that were all computed before it."""
    step = loop_of_step(context)
    targets = getattr(getattr(step[0].node, "target", None), "elts", None) if step else None
    if not step or not targets or is_in_step(context, step[0]):
        return
    loop = step[0]
    for save in context.saves:
        pair = next((n for n in save.source.ancestors(save.node) if isinstance(n, ast.Tuple)), None)
        if pair is None or len(pair.elts) != len(targets):
            continue
        partners = list(zip(pair.elts, targets, strict=True))
        value, target = next((v, t) for v, t in partners if save.at(v).contains(save))
        renamed = {v.id: loop.at(t).text for v, t in partners if isinstance(v, ast.Name)}
        code = re.sub(r"(?<![\w.])\w+", lambda m: renamed.get(m[0], m[0]), save.at(value).text)  # noqa: B023
        name = loop.at(target).text
        insertion = loop.at(loop.node.body[0]).insert_before(f"{name} = {code}")
        does = action(Alteration.COMPUTE_BEFORE_BACKWARD, name)
        yield from without_retain_graph(context, [does], [insertion])


def compute_where_used(context: FixContext) -> Iterator[Candidate]:
    """A method stored a result as an attribute once, and the loop is somewhere else."""
    for save in context.saves[::-1]:
        stored = save.statement
        attribute = assigned_text(stored.node) or ""
        owner = next(
            (n for n in save.source.ancestors(save.node) if isinstance(n, ast.ClassDef)), None
        )
        if not attribute.startswith("self.") or owner is None or attribute in reads(stored.node):
            continue
        uses = [
            save.at(node)
            for node in ast.walk(owner)
            if isinstance(node, ast.Attribute) and ast.unparse(node) == attribute
            if save.source.scope(node) is not stored.scope
        ]
        if not uses or any(isinstance(use.node.ctx, ast.Store) for use in uses):
            continue
        arguments = set(parameter_names(stored.scope))
        variables = reads(stored.node.value) & (binds(stored.scope) | arguments)
        kept = sorted(name for name in variables - {"self"} if name.isidentifier())
        code = stored.at(stored.node.value).operand
        for name in kept:
            code = re.sub(rf"(?<![\w.]){name}\b(?!=)", f"self.{name}", code)
        lines = "\n".join(f"self.{name} = {name}" for name in kept)
        edits = [stored.rewrite(lines) if kept else stored.remove()]
        edits += [use.replace(code) for use in uses]
        does = action(Alteration.COMPUTE_WHERE_USED, attribute)
        yield from without_retain_graph(context, [does], edits, rebuilds=True)


def recompute_after_step(context: FixContext) -> Iterator[Candidate]:
    """A value that the next pass uses was computed before this pass's step."""
    pair = side_by_side(context.saves, context.writes)
    if (
        pair
        and isinstance(pair[0].node, ast.Assign)
        and not reads(pair[0].node) & binds(pair[0].node)
    ):
        save, step = pair
        does = action(Alteration.COMPUTE_AFTER_STEP, ", ".join(sorted(binds(save.node))))
        yield from without_retain_graph(context, [does], [step.insert_after(save.lines)])


def stop_caching(context: FixContext) -> Iterator[Candidate]:
    for save in context.saves[::-1]:
        for decorator in save.scope.decorator_list if isinstance(save.scope, FUNCTIONS) else ():
            located, name = save.at(decorator), save.scope.name
            if located.text.endswith("cached_property"):
                edit = located.replace("property")
            elif re.search(r"\b(lru_)?cache\b", located.text):
                edit = located.remove_lines()
            else:
                continue
            does = action(Alteration.STOP_CACHING, name)
            yield from without_retain_graph(context, [does], [edit], rebuilds=True)

"""Rules for a graph that outlives its step. A copy would only hide that; these change training."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from ipy_inplace.diagnosis import names
from ipy_inplace.fixes.editing import (
    Candidate,
    FixContext,
    Replacement,
    SourceNode,
    binds,
    keyword,
    method_name,
    reads,
)
from ipy_inplace.fixes.rules.order import dependents, side_by_side, statements_from
from ipy_inplace.records import quoted
from ipy_inplace.source.text import FUNCTIONS

_TRUNCATED = (
    "Each backward now covers only the work since the previous one, and no longer reaches into "
    "earlier steps."
)
_FRESH = "{} is now computed in each step from the current weights, not once from the first ones."


def _step(context: FixContext) -> tuple[SourceNode, SourceNode] | None:
    """The innermost loop around the backward call, and the statement in it that leads there."""
    for spot in context.backwards[::-1]:
        if loops := spot.unit.loops(spot.node):
            return spot.at(loops[0]), spot.statement
    return None


def _candidates(
    context: FixContext, title: str, replacements: list[Replacement], changes: str, **more: bool
) -> Iterator[Candidate]:
    """With `retain_graph=True` dropped if it can be, since it only postponed the error."""
    call = context.backwards[-1]
    if (retained := keyword(call.node, "retain_graph")) and not _is_followed_by_backward(context):
        both = [*replacements, call.remove_argument(retained)]
        yield Candidate(f"{title}, and drop `retain_graph`", both, changes, True, **more)
    yield Candidate(title, replacements, changes, True, **more)


def _is_followed_by_backward(context: FixContext) -> bool:
    """Whether the same step goes on to another backward, which may need the graph."""
    step = _step(context)
    spots = [spot for spot in context.backwards if not step or not spot.contains(step[0])]
    later = (
        n
        for spot in spots
        for s in statements_from(context, spot.statement)[1:]
        for n in ast.walk(s.node)
    )
    return any(isinstance(node, ast.Call) and method_name(node) == "backward" for node in later)


def _is_in_step(context: FixContext, loop: SourceNode) -> bool:
    return any(loop.contains(save) for save in context.saves)


def cut_carried_state(context: FixContext) -> Iterator[Candidate]:
    """Detach a hidden state, reset a running loss or clear a list, once backward is done."""
    step = _step(context)
    if not step or not _is_in_step(context, step[0]):
        return
    loop, backward = step
    appended = {
        ast.unparse(spot.node.func.value)
        for spot in context.everywhere(ast.Call)
        if method_name(spot.node) == "append" and isinstance(spot.node.func, ast.Attribute)
    }
    cuts: dict[str, tuple[str, str]] = {}
    for path, is_scalar in context.fault.holders.items():
        name = re.sub(r"(\[\d+\].*)", "", path)
        if name in cuts or not _is_carried(name, loop):
            continue
        if name == path and is_scalar and _is_running_sum(context, name):
            cuts[name] = "reset", f"{name} = 0"
        elif name == path:
            cuts[name] = "detach", f"{name} = {name}.detach()"
        elif any(tail.rpartition(".")[2] == name.rpartition(".")[2] for tail in appended):
            # Lists that grow in step with it, such as rewards, have to go too.
            uses = (s for s in context.everywhere(ast.Assign) if name in reads(s.node))
            partners = sorted({other for use in uses for other in reads(use.node) & appended})
            cuts[name] = (
                "clear",
                "\n".join(f"{n}.clear()" for n in dict.fromkeys([name, *partners])),
            )
        else:
            cuts[name] = "detach", f"{name} = tuple(part.detach() for part in {name})"
    groups = [[name] for name in cuts] + [list(cuts)] * (len(cuts) > 1)
    for group in groups:
        title = ", ".join(f"{cuts[name][0]} {quoted(name)}" for name in group)
        yield from _candidates(
            context,
            f"{title[0].upper()}{title[1:]} after each backward",
            [backward.insert_after("\n".join(cuts[name][1] for name in group))],
            _TRUNCATED,
        )


def _is_running_sum(context: FixContext, name: str) -> bool:
    """As opposed to state, such as a moving average, whose value has to be kept."""
    for spot in context.everywhere((ast.Assign, ast.AugAssign)):
        if name in binds(spot.node) and name in reads(spot.node):
            update = spot.node if isinstance(spot.node, ast.AugAssign) else spot.node.value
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


def compute_in_loop(context: FixContext) -> Iterator[Candidate]:
    """Something was computed once, before the loop."""
    step = _step(context)
    if not step or _is_in_step(context, step[0]):
        return
    loop = step[0]
    for save in context.saves:
        first = save.statement
        if not isinstance(first.node, ast.Assign):
            continue
        in_reach = first.scope is loop.scope or isinstance(first.scope, ast.Module)
        again = dependents(statements_from(context, first, loop)) if in_reach else [first]
        code = "\n".join(spot.lines for spot in again)
        for parameter, attribute in () if in_reach else _stored_parameters(first):
            code = re.sub(rf"(?<![\w.]){parameter}\b", attribute, code)
        name = quoted(", ".join(sorted(binds(again[-1].node))))
        held = {re.sub(r"\[.*", "", path) for path in context.fault.holders}
        if held.isdisjoint(set().union(*(binds(spot.node) for spot in again))):
            continue
        if not in_reach and "." not in name:
            continue
        if not context.fault.is_trained and context.fault.finding.kind == "twice":
            # What is built on the result may be no tensor, but a data set or a loader.
            yield from map(_detached, again[::-1])
        insertion = loop.at(loop.node.body[0]).insert_before(code)
        title = f"Compute {name} inside the loop"
        yield from _candidates(context, title, [insertion], _FRESH.format(name))


def _detached(assignment: SourceNode) -> Candidate:
    name = quoted(", ".join(sorted(binds(assignment.node))))
    return Candidate(
        f"Detach {name}, which the loop treats as a constant",
        [assignment.at(assignment.node.value).call("detach")],
        f"No gradient flows into what made {name}; no step updates that part.",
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
    step = _step(context)
    targets = getattr(getattr(step[0].node, "target", None), "elts", None) if step else None
    if not step or not targets or _is_in_step(context, step[0]):
        return
    loop = step[0]
    for save in context.saves:
        pair = next((n for n in save.unit.ancestors(save.node) if isinstance(n, ast.Tuple)), None)
        if pair is None or len(pair.elts) != len(targets):
            continue
        partners = list(zip(pair.elts, targets, strict=True))
        value, target = next((v, t) for v, t in partners if save.at(v).contains(save))
        renamed = {v.id: loop.at(t).text for v, t in partners if isinstance(v, ast.Name)}
        code = re.sub(r"(?<![\w.])\w+", lambda m: renamed.get(m[0], m[0]), save.at(value).text)  # noqa: B023
        name = loop.at(target).text
        insertion = loop.at(loop.node.body[0]).insert_before(f"{name} = {code}")
        title = f"Compute {quoted(name)} again just before its backward"
        yield from _candidates(context, title, [insertion], _FRESH.format(quoted(name)))


def compute_where_used(context: FixContext) -> Iterator[Candidate]:
    """A method stored a result as an attribute once, and the loop is somewhere else."""
    for save in context.saves[::-1]:
        stored = save.statement
        attribute = names.assigned_text(stored.node) or ""
        owner = next(
            (n for n in save.unit.ancestors(save.node) if isinstance(n, ast.ClassDef)), None
        )
        if not attribute.startswith("self.") or owner is None or attribute in reads(stored.node):
            continue
        uses = [
            save.at(node)
            for node in ast.walk(owner)
            if isinstance(node, ast.Attribute) and ast.unparse(node) == attribute
            if save.unit.scope(node) is not stored.scope
        ]
        if not uses or any(isinstance(use.node.ctx, ast.Store) for use in uses):
            continue
        arguments = {argument.arg for argument in stored.scope.args.args}
        variables = reads(stored.node.value) & (binds(stored.scope) | arguments)
        kept = sorted(name for name in variables - {"self"} if name.isidentifier())
        code = stored.at(stored.node.value).operand
        for name in kept:
            code = re.sub(rf"(?<![\w.]){name}\b(?!=)", f"self.{name}", code)
        lines = "\n".join(f"self.{name} = {name}" for name in kept)
        edits = [stored.rewrite(lines) if kept else stored.remove()]
        edits += [use.replace(code) for use in uses]
        title = f"Compute {quoted(attribute)} where it is used"
        changes = _FRESH.format(quoted(attribute))
        yield from _candidates(context, title, edits, changes, rebuilds=True)


def recompute_after_step(context: FixContext) -> Iterator[Candidate]:
    """A value that the next pass uses was computed before this pass's step."""
    pair = side_by_side(context.saves, context.writes)
    if (
        pair
        and isinstance(pair[0].node, ast.Assign)
        and not reads(pair[0].node) & binds(pair[0].node)
    ):
        save, step = pair
        name = quoted(", ".join(sorted(binds(save.node))))
        changes = f"The next pass gets {name} from the updated weights."
        title = f"Compute {name} again after the step"
        yield from _candidates(context, title, [step.insert_after(save.lines)], changes)


def detach_where_read(context: FixContext) -> Iterator[Candidate]:
    """A method carries state in an attribute, and the loop that calls it may be a library's."""
    held = {re.sub(r"\[.*", "", path).rpartition(".")[2]: path for path in context.fault.holders}
    for save in (spot for spot in context.saves[::-1] if isinstance(spot.scope, FUNCTIONS)):
        for name in sorted(binds(save.scope) & reads(save.scope)):
            path = held.get(name.removeprefix("self.")) if name.startswith("self.") else None
            if path is None:
                continue
            cut = (
                f"tuple(part.detach() for part in {name})"
                if path.endswith("]")
                else f"{name}.detach()"
            )
            first = next(node for node in save.scope.body if name in reads(node))
            code = f"{name} = None if {name} is None else {cut}"
            title = f"Detach {quoted(name)} before each use"
            yield from _candidates(context, title, [save.at(first).insert_before(code)], _TRUNCATED)


def stop_caching(context: FixContext) -> Iterator[Candidate]:
    for save in context.saves[::-1]:
        for decorator in save.scope.decorator_list if isinstance(save.scope, FUNCTIONS) else ():
            spot, name = save.at(decorator), quoted(save.scope.name)
            if spot.text.endswith("cached_property"):
                edit = spot.replace("property")
            elif re.search(r"\b(lru_)?cache\b", spot.text):
                edit = spot.remove_lines()
            else:
                continue
            title = f"Do not cache {name}"
            yield from _candidates(context, title, [edit], _FRESH.format(name), rebuilds=True)

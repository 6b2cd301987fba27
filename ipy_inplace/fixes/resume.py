"""What is left to run once a fix is applied, so that training goes on with the same weights."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ipy_inplace.fixes.editing import SourceNode
from ipy_inplace.fixes.handover import models_built_by
from ipy_inplace.fixes.holdings import Holdings
from ipy_inplace.records import Finding, Fix, NextRun
from ipy_inplace.source import flow, versions
from ipy_inplace.source.text import Source

_EACH_STEP = re.compile(r".*\.(zero_grad\(.*\)|train\(\)|eval\(\)|grad = None)")


@dataclass
class Unfinished:
    """What applying a fix could not bring to the objects that exist."""

    statements: set[Any] = field(default_factory=set)
    """Edited ones at the top level of a cell."""
    definitions: set[str] = field(default_factory=set)
    """Functions and classes whose old code has made something that is still in use."""
    variables: set[str] = field(default_factory=set)
    """Those that hold such a thing."""
    reload: bool = False


def next_run(
    fix: Fix,
    findings: Sequence[Finding],
    cells: Sequence[Source],
    unfinished: Unfinished,
    holdings: Holdings,
) -> NextRun:
    """`cells` have the fix's text by now."""
    shown = versions.on_screen(cells)

    def current(numbers: Collection[int]) -> set[Source]:
        return {versions.newest(cells, cell) for cell in cells if cell.cell in numbers}

    chosen, by_hand = current(fix.graph_cells), current(fix.rerun)
    edited = {cell for cell in shown if unfinished.statements.intersection(flow.statements(cell))}
    if unfinished.definitions or edited - chosen:
        chosen |= by_hand
    for name in unfinished.variables:
        binders = [c for c in shown if any(name in flow.bound(s) for s in flow.statements(c))]
        chosen.update(binders[-1:])
    ordered = [cell for cell in shown if cell in chosen]
    definitions = flow.Definitions(shown)
    skipped = _skipped(ordered, findings, unfinished, definitions, holdings)
    if skipped is None or unfinished.reload:
        ordered = [cell for cell in shown if cell in chosen | by_hand]
        builds = tuple(models_built_by(ordered, holdings))
        return NextRun(cells=_numbers(ordered), builds=builds, reload=unfinished.reload)
    builds = tuple(name for s in skipped for name in sorted(holdings.models(flow.made(s))))
    # Nor can a cell run as it is if it defines the model's class, or has deleted its own input.
    if not builds and not any(isinstance(s, (ast.ClassDef, ast.Delete)) for s in skipped):
        return NextRun(cells=_numbers(ordered))
    parts = (_without(cell, skipped, is_first=cell is ordered[0]) for cell in ordered)
    code = "\n\n".join(filter(None, parts))
    return NextRun(cells=_numbers(ordered), code=code, builds=tuple(dict.fromkeys(builds)))


def _numbers(cells: Sequence[Source]) -> tuple[int, ...]:
    return tuple(cell.cell for cell in cells if cell.cell)


def _skipped(
    cells: Sequence[Source],
    findings: Sequence[Finding],
    unfinished: Unfinished,
    definitions: flow.Definitions,
    holdings: Holdings,
) -> list[Any] | None:
    """The statements that make or set up a model; None if the fix needs one of them to run."""
    involved = set(_statements_at(cells, findings))
    failing = set(_statements_at(cells[-1:], findings[:1], only_the_failure=True))
    body = [statement for cell in cells for statement in flow.statements(cell)]
    # What comes after the failure has never run.
    end = next((n for n, statement in enumerate(body) if statement in failing), len(body))
    renewed, skipped, has_begun = set(unfinished.definitions), [], False
    kept_models: set[str] = set()
    gone = {name for statement in body[:end] for name in flow.deleted(statement)}
    gone.difference_update(holdings.names)
    for statement in body[:end]:
        if gone & (flow.used(statement) | flow.deleted(statement)) - flow.bound(statement):
            skipped.append(statement)
            continue
        gone -= flow.bound(statement)
        reads, is_edited = definitions.reached(statement), statement in unfinished.statements
        if built := holdings.models(flow.made(statement)):
            if is_edited or reads & renewed or built & unfinished.variables:
                return None
            skipped.append(statement)
            kept_models |= built
            continue
        names = flow.bound(statement) | flow.used(statement)
        is_definition = isinstance(statement, flow.DEFINITIONS)
        is_needed = is_edited or statement in involved or bool(names & unfinished.variables)
        is_needed |= not is_definition and bool(holdings.graphs(names) or reads & renewed)
        if is_edited and not is_definition:
            renewed |= flow.bound(statement)
        if isinstance(statement, ast.ClassDef):
            skipped += [statement] if holdings.models(holdings.instances(statement.name)) else []
        elif not (has_begun or is_needed) and _prepares(statement, kept_models):
            skipped.append(statement)
        has_begun |= is_needed and bool(holdings.models(reads))
    return skipped


def _prepares(statement: Any, models: set[str]) -> bool:
    """Like initialising or loading weights, adding a hook, or an earlier training."""
    if isinstance(statement, flow.DEFINITIONS) or _EACH_STEP.fullmatch(ast.unparse(statement)):
        return False
    return bool(flow.used(statement) & models)


def _statements_at(
    cells: Sequence[Source], findings: Sequence[Finding], only_the_failure: bool = False
) -> Iterator[Any]:
    """The top-level statements under which the findings' lines ran."""
    for finding in findings:
        others = () if only_the_failure else (finding.saved, finding.written)
        for site in filter(None, (finding.backward or finding.needed, *others)):
            top = next(iter(site.own_frames), site)
            for cell in (cell for cell in cells if cell.cell == top.cell):
                before = cell.replaces.text if cell.replaces else cell.text
                moved = Source(before).edited(cell.text).original_lines
                line = max((new for new, old in moved.items() if old <= top.line), default=1)
                exact = moved.get(line) == top.line
                # A line that the fix has replaced lies just after the last one that it kept.
                found = (s for s in flow.statements(cell) if s.end_lineno >= line + (not exact))
                sharing = list(found)[: None if exact else 1]
                on_line = [s for s in sharing if s.lineno <= line] or sharing[:1]
                yield from on_line[-1:] if only_the_failure else on_line


def _without(cell: Source, skipped: Sequence[Any], is_first: bool) -> str:
    text = cell.text
    for statement in reversed(flow.statements(cell)):
        if statement in skipped:
            node = SourceNode(cell, statement)
            _, start, end, rest = (
                node.remove_lines() if node.has_own_lines else node.replace("pass")
            )
            for decorator in getattr(statement, "decorator_list", ())[:1]:
                start = cell.offset((decorator.lineno, 0))
            text = text[:start] + rest + text[end:]
    if not is_first and cell.plain.headers:  # a cell magic has to be on the first line
        text = text[cell.offset((cell.plain.headers[-1] + 1, 0)) :]
    return text.strip("\r\n")

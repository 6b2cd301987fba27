"""What is left to run once a fix is applied, so that training goes on with the same weights."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ipy_inplace.apply.handover import cell_numbers, models_built_by
from ipy_inplace.apply.holdings import Holdings
from ipy_inplace.core.outcomes import NextRun
from ipy_inplace.core.records import Finding, Fix
from ipy_inplace.source import versions
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.syntax.editing import SourceNode
from ipy_inplace.source.syntax.statements import DEFINITIONS, IMPORTS, top_statements
from ipy_inplace.source.syntax.variables import (
    Definitions,
    bound_names,
    deleted_names,
    made_names,
    read_first,
    used_names,
)
from ipy_inplace.source.text import Source

_EACH_STEP = re.compile(r".*\.(zero_grad\(.*\)|train\(\)|eval\(\)|grad = None)")
_CONVERSION = re.compile(r"[\w, ()]+ = .*\.(to|cuda|cpu|float|long|half|double)\(.*\)")


@dataclass
class Unfinished:
    """What applying a fix could not bring to the objects that exist."""

    statements: set[ast.stmt] = field(default_factory=set)
    """Edited ones at the top level of a cell."""
    definitions: set[str] = field(default_factory=set)
    """Functions and classes whose old code has made something that is still in use."""
    variables: set[str] = field(default_factory=set)
    """Those that hold such a thing."""
    has_old_hook: bool = False
    """The fix replaces a hook that the model still has."""
    reload: bool = False


def next_run(
    fix: Fix,
    findings: Sequence[Finding],
    sources: SourceIndex,
    unfinished: Unfinished,
    holdings: Holdings,
) -> NextRun:
    """Return what is left to run. The cells of `sources` have the fix's text by now."""
    shown = versions.on_screen(sources.cells)
    definitions = Definitions(shown)
    graph, by_hand = (
        {versions.newest(sources.cells, cell) for cell in sources.cells if cell.cell in numbers}
        for numbers in (fix.graph_cells, fix.rerun)
    )
    edited = {cell for cell in shown if unfinished.statements.intersection(top_statements(cell))}
    chosen = graph | by_hand if unfinished.definitions or edited - graph else graph
    starts = _starts(chosen, shown, unfinished.variables, holdings)
    cells = [cell for cell in shown if cell in chosen or cell in starts.values()]
    body = [statement for cell in cells for statement in top_statements(cell)]
    skipped = _skipped(cells, findings, unfinished, definitions, holdings)
    if skipped is None or unfinished.has_old_hook or unfinished.reload:
        cells = _with_dependents({*cells, *by_hand}, shown, holdings)
        builds = tuple(models_built_by(cells, holdings))
        return NextRun(cells=cell_numbers(cells), builds=builds, reload=unfinished.reload)
    if builds := tuple(models_built_by(_scripts(findings, sources), holdings)):
        return NextRun(cells=cell_numbers(cells), builds=builds)
    # Of those cells nothing else may run: it might load the data again, or split it anew.
    others = (s for cell in cells if cell not in chosen for s in top_statements(cell))
    skipped += [statement for statement in others if statement not in starts]
    kept = [statement for statement in body if statement not in skipped]
    reached = {name for statement in kept for name in definitions.reached(statement)}
    models = holdings.models(reached)
    remade = {name for statement in kept for name in made_names(statement, in_loops=True)}
    setting = [
        each
        for each in fix.weight_sources or ()
        if any(statement in kept for statement in _statements_on(cells, each.cell, each.line))
    ]
    is_seen = fix.weight_sources is not None and not setting
    left = NextRun(
        cells=cell_numbers(cells),
        keeps_weights=is_seen and bool(models) and not models & remade,
        makes_weights=any(each.is_new for each in setting),
    )
    rebound = {name for statement in kept for name in bound_names(statement)}
    cuts = holdings.clean_up(reached - rebound, "\n".join(edit.source for edit in fix.edits))
    if not skipped and not cuts:
        return left
    builds = tuple(name for s in skipped for name in sorted(holdings.models(made_names(s))))
    parts = [_without(cell, skipped, is_first=cell is cells[0] and not cuts) for cell in cells]
    code = "\n\n".join(filter(None, ["\n".join(cuts), *parts]))
    return replace(left, code=code, builds=tuple(dict.fromkeys(builds)))


def _scripts(findings: Sequence[Finding], sources: SourceIndex) -> list[Source]:
    """Return the files that `%run` starts from their top."""
    frames = [frame for f in findings[:1] if f.needed for frame in f.needed.own_frames]
    files = (sources.file(frame.file) for frame in frames if frame.file and not frame.function)
    return list(filter(None, files))


def _starts(
    chosen: set[Source], shown: Sequence[Source], stale: set[str], holdings: Holdings
) -> dict[ast.stmt, Source]:
    """Return the statements of other cells that start what has gone stale, like a state."""
    body = [s for cell in shown if cell in chosen for s in top_statements(cell)]
    others = [(s, cell) for cell in shown if cell not in chosen for s in top_statements(cell)]
    starts: dict[ast.stmt, Source] = {}
    for name in stale | holdings.graphs(read_first(body)):
        binders = [(s, cell) for s, cell in others if name in bound_names(s) - read_first([s])]
        starts.update(binders[-1:])
    return starts


def _with_dependents(
    chosen: set[Source], shown: Sequence[Source], holdings: Holdings
) -> list[Source]:
    """Add the cells that make optimizers for rebuilt models, which would train the old ones."""
    cells: list[Source] = []
    for cell in shown:
        built = set(models_built_by(cells, holdings))
        makers = (s for s in top_statements(cell) if holdings.models(made_names(s)))
        if cell in chosen or any(used_names(statement) & built for statement in makers):
            cells.append(cell)
    return cells


def _skipped(
    cells: Sequence[Source],
    findings: Sequence[Finding],
    unfinished: Unfinished,
    definitions: Definitions,
    holdings: Holdings,
) -> list[ast.stmt] | None:
    """Return the statements that must not run twice; None if the fix needs a model built anew."""
    involved = set(_statements_at(cells, findings))
    failing = set(_statements_at(cells[-1:], findings[:1], only_the_failure=True))
    body = [statement for cell in cells for statement in top_statements(cell)]
    # What comes after the failure has never run.
    done = list(itertools.takewhile(lambda statement: statement not in failing, body))
    renewed, skipped = set(unfinished.definitions), []
    before_forward: list[ast.stmt] = []
    kept_models: set[str] = set()
    has_begun = False
    for statement in done:
        reads, is_edited = definitions.reached(statement), statement in unfinished.statements
        if built := holdings.models(made_names(statement)):
            if is_edited or reads & renewed or built & unfinished.variables:
                return None
            skipped.append(statement)
            kept_models |= built
        elif isinstance(statement, ast.ClassDef):  # it would no longer be that of its instances
            skipped += [statement] if holdings.models(holdings.instances(statement.name)) else []
        elif not isinstance(statement, (*DEFINITIONS, *IMPORTS)):
            names = bound_names(statement) | used_names(statement)
            is_stale = names & unfinished.variables or reads & renewed or holdings.graphs(names)
            renewed |= bound_names(statement) if is_edited else set()
            if is_edited or is_stale or statement in involved:
                has_begun |= bool(holdings.models(reads))
            elif not has_begun and not _EACH_STEP.fullmatch(ast.unparse(statement)):
                # Like initialising or loading weights, adding a hook, or an earlier training.
                (skipped if used_names(statement) & kept_models else before_forward).append(
                    statement
                )
    skipped = list(dict.fromkeys([*skipped, *_used_up(before_forward, holdings)]))
    # What only goes into a skipped statement need not be made, and may reset what that has built.
    for statement in reversed(before_forward):
        rest = (s for s in body if s not in skipped and s is not statement)
        wanted = {name for s in rest for name in definitions.reached(s)}
        names = bound_names(statement)
        if not names & wanted and any(names & used_names(s) for s in skipped):
            skipped += [] if statement in skipped else [statement]
    # An optimizer that is kept would go on training a model that a loop has replaced.
    kept = (statement for statement in done if statement not in skipped)
    remade = holdings.models({name for s in kept for name in made_names(s, in_loops=True)})
    return None if any(used_names(statement) & remade for statement in skipped) else skipped


def _used_up(statements: Sequence[ast.stmt], holdings: Holdings) -> Sequence[ast.stmt]:
    """Return the leading statements that cannot run twice, as they overwrite their inputs."""
    inputs, end = read_first(statements), 0
    for number, statement in enumerate(statements, 1):
        is_conversion = _CONVERSION.fullmatch(ast.unparse(statement))
        replaced = set() if is_conversion else bound_names(statement)
        if inputs & (replaced | deleted_names(statement).difference(holdings.names)):
            end = number
    return statements[:end]


def _statements_at(
    cells: Sequence[Source], findings: Sequence[Finding], only_the_failure: bool = False
) -> Iterator[ast.stmt]:
    """Yield the top-level statements under which the findings' lines ran."""
    for finding in findings:
        others = () if only_the_failure else (finding.saved, finding.written)
        for site in filter(None, (finding.backward or finding.needed, *others)):
            top = next(iter(site.own_frames), site)
            on_line = _statements_on(cells, top.cell, top.line)
            yield from on_line[-1:] if only_the_failure else on_line


def _statements_on(cells: Sequence[Source], number: int | None, old_line: int) -> list[ast.stmt]:
    """Return the top-level statements that now stand where a line stood before the fix."""
    cell = next((cell for cell in cells if cell.cell == number), None)
    if cell is None:
        return []
    before = cell.replaces.text if cell.replaces else cell.text
    moved = Source(before).edited(cell.text).original_lines
    line = max((new for new, old in moved.items() if old <= old_line), default=1)
    exact = moved.get(line) == old_line
    # A line that the fix has replaced lies just after the last one that it kept.
    found = (s for s in top_statements(cell) if s.end_lineno >= line + (not exact))
    sharing = list(found)[: None if exact else 1]
    return [s for s in sharing if s.lineno <= line] or sharing[:1]


def _without(cell: Source, skipped: Sequence[ast.stmt], is_first: bool) -> str:
    text = cell.text
    for statement in reversed(top_statements(cell)):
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

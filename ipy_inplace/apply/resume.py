"""What is left to run once a fix is applied, so that training goes on with the same weights."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import replace

from ipy_inplace.apply.by_hand import models_built_by
from ipy_inplace.apply.cell_text import LineMap, cell_to_go_on, code_without, statements_of
from ipy_inplace.apply.holdings import Holdings
from ipy_inplace.apply.plan import cell_numbers
from ipy_inplace.apply.progress import Stop, is_running_scheduler
from ipy_inplace.apply.skipping import Unfinished, skipped_statements
from ipy_inplace.core.outcomes import NextRun
from ipy_inplace.core.records import Finding, Fix
from ipy_inplace.source.syntax.statements import top_statements
from ipy_inplace.source.syntax.variables import (
    bound_names,
    made_names,
    read_first,
    used_names,
)
from ipy_inplace.source.text import Source


def next_run(
    fix: Fix,
    findings: Sequence[Finding],
    lines: LineMap,
    unfinished: Unfinished,
    holdings: Holdings,
    stop: Stop | None,
    scripts: Sequence[Source],
) -> NextRun:
    """Return what is left to run. `scripts` are the files that the failing cell starts."""
    notebook, shown = lines.after, lines.after.cells
    graph, by_hand = (set(notebook.now(numbers)) for numbers in (fix.graph_cells, fix.rerun))
    edited = {cell for cell in shown if unfinished.statements.intersection(statements_of(cell))}
    chosen = graph | by_hand if unfinished.definitions or edited - graph else graph
    going_on = stop.resumption if stop else None
    feeds = going_on.feeds if going_on else None
    starts = _starts(chosen, shown, unfinished.variables, holdings, feeds)
    cells = [cell for cell in shown if cell in chosen or cell in starts.values()]
    skipped = skipped_statements(cells, findings, lines, unfinished, holdings, stop)
    if skipped is None or unfinished.has_old_hook or unfinished.reload:
        cells = _with_dependents({*cells, *by_hand}, shown, holdings)
        builds = tuple(models_built_by(cells, holdings))
        return NextRun(cells=cell_numbers(cells), builds=builds, reload=unfinished.reload)
    if builds := tuple(models_built_by(scripts, holdings)):
        return NextRun(cells=cell_numbers(cells), builds=builds)
    # Of those cells nothing else may run: it might load the data again, or split it anew.
    others = (s for cell in cells if cell not in chosen for s in statements_of(cell))
    skipped += [statement for statement in others if statement not in starts]
    kept = [s for cell in cells for s in statements_of(cell) if s not in skipped]
    reached = {name for statement in kept for name in notebook.definitions.reached(statement)}
    rebound = {name for statement in kept for name in bound_names(statement)}
    left = _with_weights(
        NextRun(cells=cell_numbers(cells)), fix, kept, lines, holdings.models(reached)
    )
    if going_on:
        left = replace(left, goes_on_at=going_on.progress)
    elif stop and stop.is_in_loop:
        schedulers = holdings.holding(reached - rebound, is_running_scheduler)
        left = replace(left, starts_over=True, schedulers=tuple(sorted(schedulers)))
    cuts = holdings.clean_up(reached - rebound, "\n".join(edit.source for edit in fix.edits))
    if not (skipped or cuts or going_on):
        return left
    builds = tuple(name for s in skipped for name in sorted(holdings.models(made_names(s))))
    parts = (code_without(cell, skipped, [going_on.edit] if going_on else []) for cell in cells)
    code = cell_to_go_on(["\n".join(cuts), *parts], cells[-1])
    return replace(left, code=code, builds=tuple(dict.fromkeys(builds)))


def _with_weights(
    left: NextRun, fix: Fix, kept: Sequence[ast.stmt], lines: LineMap, models: set[str]
) -> NextRun:
    """Add what a run of the statements was seen to do to the weights of the `models`."""
    remade = {name for statement in kept for name in made_names(statement, in_loops=True)}
    setting = [
        each
        for each in fix.weight_sources or ()
        if any(statement in kept for statement in lines.on(each.cell, each.line))
    ]
    is_seen = fix.weight_sources is not None and not setting
    return replace(
        left,
        keeps_weights=is_seen and bool(models) and not models & remade,
        makes_weights=any(each.is_new for each in setting),
    )


def _starts(
    chosen: set[Source],
    shown: Sequence[Source],
    stale: set[str],
    holdings: Holdings,
    feeds: set[str] | None,
) -> dict[ast.stmt, Source]:
    """Return the statements of other cells that start what has gone stale, like a state."""
    inputs = read_first(s for cell in shown if cell in chosen for s in statements_of(cell))
    others = [(s, cell) for cell in shown if cell not in chosen for s in statements_of(cell)]
    starts: dict[ast.stmt, Source] = {}
    for name in stale | holdings.graphs(inputs if feeds is None else inputs & feeds):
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

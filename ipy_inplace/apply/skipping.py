"""Which statements must not run a second time when training goes on."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ipy_inplace.apply.cell_text import LineMap, statements_of
from ipy_inplace.apply.holdings import Holdings
from ipy_inplace.apply.progress import Stop
from ipy_inplace.core.records import Finding
from ipy_inplace.source.syntax.statements import DEFINITIONS, IMPORTS
from ipy_inplace.source.syntax.variables import (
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


def skipped_statements(
    cells: Sequence[Source],
    findings: Sequence[Finding],
    lines: LineMap,
    unfinished: Unfinished,
    holdings: Holdings,
    stop: Stop | None,
) -> list[ast.stmt] | None:
    """Return the statements that must not run twice; None if the fix needs a model built anew.

    If a loop goes on where it stopped, that is all before it, less what it needs made anew.
    """
    feeds = stop.resumption.feeds if stop and stop.resumption else None
    sites = (site for f in findings for site in (f.backward or f.needed, f.saved, f.written))
    involved, definitions = lines.under(sites), lines.after.definitions
    body = [statement for cell in cells for statement in statements_of(cell)]
    # What comes after the failure has never run.
    done = list(itertools.takewhile(lambda each: not stop or each is not stop.statement, body))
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
            graphs = holdings.graphs(names if feeds is None else names & feeds)
            is_stale = names & unfinished.variables or reads & renewed or graphs
            renewed |= bound_names(statement) if is_edited else set()
            if is_edited or is_stale or statement in involved:
                has_begun |= bool(holdings.models(reads))
            elif _EACH_STEP.fullmatch(ast.unparse(statement)):
                continue
            elif feeds is not None:
                skipped.append(statement)
            elif not has_begun:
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

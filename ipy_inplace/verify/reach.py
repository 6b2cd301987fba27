"""Whether the code that an edit touches has run."""

from __future__ import annotations

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ipy_inplace.diagnosis.errors import is_in_place_message
from ipy_inplace.observe.progress import Coverage, LineKey
from ipy_inplace.run.execution import Edits
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.ownership import is_users_module
from ipy_inplace.source.syntax.calls import called_name, is_module_function
from ipy_inplace.source.syntax.editing import SourceNode, is_read_later
from ipy_inplace.source.syntax.statements import (
    changed_statements,
    head,
    head_lines,
    qualified_name,
)
from ipy_inplace.source.syntax.variables import binds, bound_names, reads
from ipy_inplace.source.text import Source
from ipy_inplace.verify.alignment import Statement
from ipy_inplace.verify.operations import Operation, Operations
from ipy_inplace.verify.runs import Observed, Trial, UnrunCall


def unreached_edits(trial: Trial) -> list[str]:
    """Return the places of the new statements that did not run in the trial."""
    return _unreached(_touched(trial, is_new=True), trial.run, is_new=True)


def unreached_originals(reference: Observed, trial: Trial) -> list[str]:
    """Return the places of the removed or changed statements that did not run as written."""
    return _unreached(_touched(trial, is_new=False), reference, is_new=False)


def unrun_readers(trial: Trial) -> list[str]:
    """Return the places of statements that did not run, and read what an edit moves or removes."""
    affected: dict[tuple[str, str], set[str]] = defaultdict(set)
    new = list(_touched(trial, is_new=True))
    texts = {ast.dump(statement) for _, statement in new}
    for source, statement in _touched(trial, is_new=False):
        scope = _scope(source, statement)
        replacements = (s for other, s in new if _scope(other, s) == scope)
        still_bound = (
            set() if ast.dump(statement) in texts else set().union(*map(binds, replacements))
        )
        affected[scope] |= binds(head(statement)) - still_bound
    return [
        _label(source, statement)
        for source in (trial.edits.values() if any(affected.values()) else ())
        for statement in source.statements
        if not _has_run(source, statement, trial)
        if reads(head(statement)) & affected[_scope(source, statement)]
    ]


def loop_variables(trial: Trial) -> dict[str, bool]:
    """Return what the loops with an edited head bind, and whether other code could read it."""
    return {
        name: isinstance(edited.scope(new), ast.Module)
        or is_read_later(SourceNode(edited, new), name)
        for edited in trial.edits.values()
        for old, new in changed_statements(edited.original or edited, edited)
        if isinstance(old, ast.For) and isinstance(new, ast.For)
        for name in bound_names(new)
    }


def unrun_callers(edits: Edits, coverage: Coverage, sources: SourceIndex) -> list[UnrunCall]:
    """Return the calls of edited functions, by their name, that a trial did not reach."""
    bodies: dict[str, set[Statement]] = defaultdict(set)
    for edited in edits.values():
        original = edited.original or edited
        names = {
            name
            for old, new in changed_statements(original, edited)
            for name in (qualified_name(original, old) if old else qualified_name(edited, new))[-1:]
        }
        for statement, number in original.statements.items():
            function = original.scope(statement)
            if (name := getattr(function, "name", "")) in names and _is_called_by_name(function):
                bodies[name].add(Statement(original.key, number))
    everything = _sources_in_use(coverage, sources) if bodies else []
    return [
        UnrunCall(_label(source, source.statement(node)), bodies[name])
        for source in (edits.get(each.key, each) for each in everything)
        for node in (source.nodes if any(name in source.text for name in bodies) else ())
        if isinstance(node, ast.Call) and (name := called_name(node) or "") in bodies
        if coverage.ran.isdisjoint(_lines(source, source.statement(node)))
        if not _is_library_call(sources.bound(source), node)
    ]


def _is_called_by_name(function: ast.FunctionDef) -> bool:
    """Torch itself calls a model's `forward`, and the `backward` of a custom Function."""
    is_static = any(ast.unparse(each) == "staticmethod" for each in function.decorator_list)
    return function.name != "forward" and not (function.name == "backward" and is_static)


def _sources_in_use(coverage: Coverage, sources: SourceIndex) -> list[Source]:
    """Return the cells, the files that ran, and the files that any of those names.

    The process may hold others, such as the modules that a library has generated.
    """
    ran, found = {key for key, _ in coverage.ran}, list(sources.notebook.cells)
    unnamed: dict[str, list[Source]] = defaultdict(list)
    for file in sources.users_files():
        module = Path(file.key.removesuffix("__init__.py")).stem
        (found if file.key in ran else unnamed[module]).append(file)
    for source in found:
        for name in sorted(unnamed.keys() & set(re.findall(r"\w+", source.text))):
            found += unnamed.pop(name)
    return found


def _is_library_call(source: Source, call: ast.Call) -> bool:
    """Whether a call is like `os.environ.update()`, and so reaches no function of the user."""
    if not is_module_function(call):
        return False
    owner = ast.unparse(call.func).partition(".")[0]
    module = sys.modules.get(source.modules[owner])
    return module is not None and not is_users_module(module)


def relying_callers(
    reference: Operations, redirected: Iterable[tuple[Operation, int]], calls: Sequence[UnrunCall]
) -> list[str]:
    """Return the unrun calls of a function that no longer writes to a tensor from outside it."""
    born = (
        {use.storage: op.place.statements for op in reference.log for use in op.made}
        if calls
        else {}
    )
    labels = {
        call.label: None
        for write, storage in redirected
        for call in calls
        if not call.body.isdisjoint(write.place.statements)
        if call.body.isdisjoint(born.get(storage, ()))
    }
    return list(labels)


def has_failed_edit(trial: Trial) -> bool:
    """Whether a new statement raised, even if the error was caught, or had to be left out."""
    raised = trial.run.coverage.raised
    lines = (line for pair in _touched(trial, is_new=True) for line in _lines(*pair))
    messages = (raised[line] for line in lines if line in raised)
    return trial.has_left_out_edit or not all(map(is_in_place_message, messages))


def _unreached(
    statements: Iterable[tuple[Source, ast.stmt]], run: Observed, is_new: bool
) -> list[str]:
    def is_reached(source: Source, statement: ast.stmt) -> bool:
        if getattr(source.parent(statement), "lineno", None) != statement.lineno:
            return not run.coverage.ran.isdisjoint(_lines(source, statement))
        # In `if late: x += 1`, that the line ran says nothing of the body.
        wanted = Statement(source.key, source.statements[statement], is_new)
        return any(wanted in operation.place.statements for operation in run.operations.log)

    return [_label(*pair) for pair in statements if not is_reached(*pair)]


def _has_run(source: Source, statement: ast.stmt, trial: Trial) -> bool:
    lines = _lines(source, statement)
    return trial.left_out.isdisjoint(lines) and not trial.run.coverage.ran.isdisjoint(lines)


def _scope(source: Source, statement: ast.stmt) -> tuple[str, str]:
    return source.key, ".".join(qualified_name(source, statement))


def _label(source: Source, statement: ast.stmt) -> str:
    return f"{source.label}:{statement.lineno}"


def _touched(trial: Trial, is_new: bool) -> Iterator[tuple[Source, ast.stmt]]:
    """Yield the statements that the edits add, or those that they remove."""
    for edited in trial.edits.values():
        original = edited.original or edited
        for old, new in changed_statements(original, edited):
            statement, other = (new, old) if is_new else (old, new)
            # Where only the head of a block has changed, its body is compared by itself.
            is_whole = statement is not None and type(statement) is not type(other)
            for part in ast.walk(statement) if is_whole else [statement]:
                if isinstance(part, ast.stmt) and not _does_nothing(part):
                    yield edited if is_new else original, part


def _does_nothing(statement: ast.stmt) -> bool:
    is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_text or isinstance(statement, (ast.Pass, ast.Global, ast.Nonlocal))


def _lines(source: Source, statement: ast.stmt) -> set[LineKey]:
    return {(source.key, line) for line in head_lines(statement)}

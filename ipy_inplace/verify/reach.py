"""Whether the code that an edit touches has run."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ipy_inplace.diagnosis.errors import is_in_place_message
from ipy_inplace.observe.progress import LineKey
from ipy_inplace.source.syntax.statements import changed_statements, head
from ipy_inplace.source.text import Source
from ipy_inplace.verify.runs import Trial


def unreached_edits(trial: Trial) -> list[str]:
    """Return the places of the new statements that did not run in the trial."""
    return [
        f"{source.label}:{statement.lineno}"
        for source, statement in _touched(trial, is_new=True)
        if trial.run.coverage.ran.isdisjoint(_lines(source, statement))
    ]


def has_failed_edit(trial: Trial) -> bool:
    """Whether a new statement raised, even if the error was caught, or had to be left out."""
    raised = trial.run.coverage.raised
    lines = (line for pair in _touched(trial, is_new=True) for line in _lines(*pair))
    messages = (raised[line] for line in lines if line in raised)
    return trial.has_left_out_edit or not all(map(is_in_place_message, messages))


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
    """Return the lines of a statement, less those of the statements in it."""
    ends = (getattr(part, "end_lineno", 0) for part in ast.iter_child_nodes(head(statement)))
    last = max([statement.lineno, *ends])
    return {(source.key, line) for line in range(statement.lineno, last + 1)}

"""Re-run a step that the guard has stopped, to see where its non-finite value was born.

The weights are still those that made it. A re-run counts as the same failure only if it is
non-finite just where the user's run was: in the loss, and in each variable that both have.
"""

from __future__ import annotations

import ast
import contextlib
import traceback
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

import torch

from ipy_inplace.checks.nonfinite import NonfiniteGradients
from ipy_inplace.checks.suite import Checks
from ipy_inplace.checks.tools import extremes
from ipy_inplace.core.nonfinite import BadValue, Nonfinite
from ipy_inplace.core.outcomes import Declined, Ending, MatchLevel, Obstacle, OutOfTime, Raised
from ipy_inplace.diagnosis.diagnose import Diagnosis
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.observe.events import Backward, Step
from ipy_inplace.observe.observer import LiveRun
from ipy_inplace.reproduce.certainty import Certainty
from ipy_inplace.reproduce.moments import LOSS, Moment, match_of, moment_of
from ipy_inplace.reproduce.reproduction import Reproduction
from ipy_inplace.reproduce.sighting import CheckingObserver
from ipy_inplace.run.cell_snapshot import RandomStates
from ipy_inplace.run.cells import Cells
from ipy_inplace.run.execution import Program
from ipy_inplace.run.runner import Runner
from ipy_inplace.run.steps import Call, Resumed, steps_of
from ipy_inplace.run.stopped import Evidence
from ipy_inplace.sandbox.unwinding import user_frames
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.syntax.calls import called_name, last_name
from ipy_inplace.source.syntax.variables import assignments, bound_names, read_first
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.tensors import grad_fn_of, unobserved

_KEEPING_VALUES = ("to", "cuda", "cpu", "float", "half", "view", "reshape", "flatten", "contiguous")
_MOST_ERRORS = 5
_TRIES_FOR_A_BETTER_MATCH = 2
_SECONDS_FOR_AN_ORIGIN = 2


@dataclass(frozen=True)
class _Sighting:
    diagnosis: Diagnosis
    moment: Moment
    """When the gradients turned non-finite or the code raised, or else at the last backward."""


class _Pass(CheckingObserver[_Sighting]):
    """Runs under the check for non-finite values, and ends at the first that reaches a gradient."""

    needs_values = True

    def __init__(
        self, random: RandomStates | None, keeps_weights: bool, real: Container[int]
    ) -> None:
        """`real` has the ids of the user's own tensors. The sandbox does not see what we do."""
        self._real = real
        self._random, self._keeps_weights = random, keeps_weights

    @contextlib.contextmanager
    def watch(self, live: LiveRun) -> Iterator[None]:
        self._live, self._moment = live, Moment()
        self._cleared: set[int] = set()
        if self._random:
            self._random.restore()
        try:
            with extremes.waiting(), self.checking(Checks(live.tracker, only=NonfiniteGradients)):
                yield
        finally:
            del self._live

    def around_backward(self, backward: Backward) -> contextlib.AbstractContextManager[object]:
        """This comes before the check looks at the old gradients."""
        self._live.tracker.guarded(self._clear_refused, backward)
        return contextlib.nullcontext()

    def _clear_refused(self, backward: Backward) -> None:
        """The copies start with the gradients that the guard has refused."""
        for leaf in backward.leaves if backward.call.accumulates else ():
            if id(leaf) not in self._cleared:
                self._cleared.add(id(leaf))
                self._clear(leaf)

    def after_backward(self, backward: Backward) -> None:
        if backward.call.accumulates and not backward.is_nested:
            loss = next(iter(tensors_in(backward.call.roots)), None)
            self._moment = moment_of(user_frames()[::-1], loss)
            if self.checks[NonfiniteGradients].has_reached(backward.stack):
                self._live.stop()

    def before_step(self, step: Step) -> None:
        if self.checks[NonfiniteGradients].has_reached(step.stack):
            self._live.stop()
        # The steps that came before the failure have had their effect already.
        for parameter in step.parameters if self._keeps_weights and not step.has_closure else ():
            self._clear(parameter)

    def _clear(self, leaf: torch.Tensor) -> None:
        if id(leaf) not in self._real:
            leaf.grad = None

    def result(self, live: LiveRun, error: BaseException | None) -> _Sighting:
        if error is not None:  # the user's run may have ended so too
            with unobserved():
                self._moment = moment_of(
                    (f for f, _ in traceback.walk_tb(error.__traceback__)), None
                )
        diagnosis = self.conclude(live, None, ended_well=error is None)
        return _Sighting(diagnosis, self._moment)


class StoppedStep:
    """Tries the smallest programs first. `obstacle` says why none failed alike."""

    def __init__(
        self, runner: Runner, failure: Failure, evidence: Evidence, block: Resumed | None
    ) -> None:
        self.obstacle: Obstacle | Ending = Obstacle.NO_MATCH
        self.was_finite_here = False
        """A re-run had the very same values, and finite gradients."""
        self.is_unrelated = False
        """A re-run has raised the user's own error, and had tested no bad value."""
        self._error_name = None if failure.is_guards_error else type(failure.error).__name__
        self._runner, self._evidence, self._block = runner, evidence, block
        frozen = self._evidence.frames
        self._frames = cast(list[Any], frozen or failure.frames)
        self._path = [(f.f_code, f.f_lasti) for f in frozen] if frozen else failure.path
        with unobserved():
            self._original = moment_of(self._frames, self._evidence.loss)

    def spoiled_state(self) -> set[str]:
        """Return the non-finite variables that the innermost loop carries into its next step."""
        steps = (program for program, _ in self._programs())
        loop = next((step for step in steps if isinstance(step, Resumed) and step.is_loop), None)
        if loop is None:
            return set()
        drawn = bound_names(loop.node.target) if isinstance(loop.node, ast.For) else set()
        bad = {name for (_, name, _), values in self._original.items() if values.bad}
        return bad & _carried(loop, self._runner.sources) - drawn

    def search(self) -> Reproduction | None:
        """After the first match, a few wider programs may still give a better one."""
        best, tries_left = None, _TRIES_FOR_A_BETTER_MATCH
        for program, random in self._programs():
            # A quick look for where an input was made; often it is just so in the data.
            is_aside = best is not None and best.match is MatchLevel.SAME_VALUES
            found = self._attempt(program, random, _SECONDS_FOR_AN_ORIGIN if is_aside else None)
            tries_left -= best is not None
            best = max(filter(None, [best, found]), key=_merits, default=None)
            if (best and all(_merits(best))) or tries_left <= 0:
                break
            if self.was_finite_here or self.is_unrelated or isinstance(self.obstacle, OutOfTime):
                break
        return best

    def _programs(self) -> Iterator[tuple[Program, RandomStates | None]]:
        runner, frames = self._runner, self._frames
        # A frozen cell has the variables of its own moment.
        tops = [f.f_locals for f in self._evidence.frames or () if f.f_globals is runner.namespace]
        then = (
            {n: v for n, v in tops[0].items() if runner.namespace.get(n) is not v} if tops else {}
        )
        where = runner.sources, runner.cell
        for step in steps_of(
            frames, self._path, *where, _has_graph, self._block, in_libraries=True
        ):
            for random in self._evidence.random or [RandomStates.now()]:
                yield replace(step, passes=1, bindings=then), random
        if self._block:
            yield self._block, None
        elif runner.history and (runner.history[-1].seconds or 0) < runner.budget.remaining:
            yield Cells((runner.history[-1],)), None

    def _attempt(
        self, program: Program, random: RandomStates | None, limit: float | None
    ) -> Reproduction | None:
        runner, is_whole = self._runner, isinstance(program, Cells) or program is self._block
        observer = _Pass(random, not is_whole, runner.sandbox.real_tensors)
        left_out = dict(runner.left_out.reasons)
        limit = limit or (None if is_whole else runner.budget.seconds / 3)
        for _ in range(_MOST_ERRORS):
            run = runner.run(program, observers=[observer], limit=limit)
            if not (isinstance(run.ending, Raised) and runner.leave_out_error(run)):
                break
        if seen := run[observer]:
            match, found = (
                match_of(self._original, seen.moment, _carried(program, runner.sources)),
                seen.diagnosis,
            )
            faults = [
                each for each in found.faults + found.hazards if isinstance(each.cause, Nonfinite)
            ]
            if faults and match is not MatchLevel.OTHER:
                diagnosis = Diagnosis(faults[:1], events=found.events)
                return Reproduction(program, diagnosis, match, 1, run.deviations, Certainty(True))
            is_same_error = isinstance(run.ending, Raised) and run.ending.name == self._error_name
            # A smaller program may lack the test, as a lone `raise` does.
            has_test = is_whole or (isinstance(program, Resumed) and program.is_loop)
            self.is_unrelated |= is_same_error and has_test and not faults
            loss = seen.moment.get(LOSS)
            self.was_finite_here |= match is MatchLevel.SAME_VALUES and bool(loss and not loss.bad)
        runner.left_out.reasons = left_out
        is_out_of_time = isinstance(run.ending, OutOfTime) and runner.budget.remaining < 1
        is_first_refusal = isinstance(run.ending, Declined) and self.obstacle is Obstacle.NO_MATCH
        if is_out_of_time or is_first_refusal:
            self.obstacle = run.ending
        return None


def _merits(found: Reproduction) -> tuple[bool, bool]:
    """Whether it has seen the value being made, and whether it had the user's very values."""
    cause = found.diagnosis.faults[0].cause
    is_given = isinstance(cause, BadValue) and cause.is_given
    return not is_given, found.match is MatchLevel.SAME_VALUES


def _has_graph(value: Any) -> bool:
    with unobserved():
        return issubclass(type(value), torch.Tensor) and grad_fn_of(value) is not None


def _carried(program: Program, sources: SourceIndex) -> set[str]:
    """Return the inputs that a step overwrites, so that its re-run does not start as it did."""
    body: list[ast.stmt] = []
    if isinstance(program, Resumed):
        body = program.node.body if program.is_loop else [program.node]
    elif isinstance(program, Call) and (found := sources.definition(program.frame.f_code)):
        body = [] if isinstance(found[1], ast.Lambda) else found[1].body
    pairs = ((target, value) for target, value, _ in assignments(ast.Module(body, [])))
    changed = (t for t, value in pairs if called_name(value) not in _KEEPING_VALUES)
    return read_first(body) & {name for target in changed if (name := last_name(target))}

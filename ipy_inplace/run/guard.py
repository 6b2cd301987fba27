"""The guard: an optimizer's step that would read a non-finite gradient raises instead.

It tracks nothing. It notes only what a re-run of that step could not have otherwise: the random
state, and where gradients accumulate, the variables of the pass that spoiled them.
"""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.compiler import is_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from ipy_inplace.core.nonfinite import EVIDENCE, GUARD_PHRASE, CaughtStops
from ipy_inplace.core.own_errors import own_errors_as_one_line
from ipy_inplace.run.cell_snapshot import RandomStates
from ipy_inplace.run.optimizers import backup, is_finite, may_cope, parameters_of
from ipy_inplace.run.stopped import (
    Evidence,
    FrozenFrame,
    RandomNotes,
    frames_above,
    may_be_about_nan,
)
from ipy_inplace.run.unguarded import UnseenUpdates
from ipy_inplace.sandbox.membership import current
from ipy_inplace.torch_api import gradients, graph
from ipy_inplace.torch_api.backward import BackwardCall, around_backward
from ipy_inplace.torch_api.parts import first_step_post_hook, has_step_hooks
from ipy_inplace.torch_api.tensors import unobserved

Optimizer = torch.optim.Optimizer
_MOST_PLACES = 100
_BLOCKED = (
    "ipy_inplace: the guard has stopped a step, and the code has gone on without clearing the "
    "gradients. No step can pass until they are cleared."
)
_NOTHING = contextlib.nullcontext()


class Guard:
    """`steps` guards the optimizers. While `passes` lasts too, a re-run has more to go by."""

    def __init__(self) -> None:
        self.checked_steps = self._stopped = self._blocked = 0
        self._left: set[int] | None = set()
        """The ids of the leaves whose gradients were non-finite before backward.

        It is None while there is no cause to look, which is from the first look that finds none.
        """
        self._after_step: weakref.WeakKeyDictionary[Optimizer, RandomStates] = (
            weakref.WeakKeyDictionary()
        )
        self._random = RandomNotes()
        self._latest = Evidence()
        """Of the pass that is under way, or has just ended."""
        self._pass_start: list[RandomStates] = []
        """The random state after the last step, or after a backward call that may accumulate."""
        self._spoiling: Evidence | None = None
        """Of the pass that made accumulated gradients non-finite."""
        self._places: set[int] = set()
        """Of the backward calls since the last step."""
        self._on_trial: dict[Optimizer, Callable[[], None]] = {}
        """Those that step on bad gradients, since they may cope, with what takes the step back."""
        self._unseen = UnseenUpdates()
        self._calls = 0
        self._has_failed = False
        self._has_several_calls = self._accumulates = False
        self._last_hooks = contextlib.ExitStack()

    @contextlib.contextmanager
    def steps(self) -> Iterator[None]:
        with (
            register_optimizer_step_pre_hook(self._before_step),
            register_optimizer_step_post_hook(self._note_step),
            self._last_hooks,
        ):
            yield

    @contextlib.contextmanager
    def passes(self) -> Iterator[None]:
        self._random = RandomNotes()
        self._start_step()
        self._places, self._calls = set(), 0
        self.checked_steps = self._stopped = self._blocked = 0
        self._left, self._unseen = set(), UnseenUpdates()
        try:
            with around_backward(self._backward):
                yield
        finally:
            self._latest, self._spoiling, self._on_trial = Evidence(), None, {}
            self._last_hooks.close()

    @property
    def caught_stops(self) -> CaughtStops | None:
        """For a run that has not ended in the guard's error."""
        if not self._stopped:
            return None
        return CaughtStops(stopped=self._stopped, steps=self.checked_steps, blocked=self._blocked)

    def claim(self, error: BaseException | None) -> None:
        """Prepare a re-run if a NaN has made the code raise, before any step could be stopped."""
        if isinstance(error, Exception) and EVIDENCE not in vars(error):
            with contextlib.suppress(RuntimeError):  # the device is full, or has failed
                if may_be_about_nan(error):
                    vars(error)[EVIDENCE] = Evidence(self._latest.random)

    def _start_step(self) -> RandomStates:
        state = self._random.take()
        self._latest, self._pass_start, self._spoiling = Evidence([state]), [state], None
        return state

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        __tracebackhide__ = True
        if is_compiling() or current():
            return None
        self._unseen.is_settled = True
        # A loss scaler hands its verdict to a fused optimizer, which then skips the step.
        if getattr(optimizer, "found_inf", None) is not None:
            return None
        closure = kwargs.get("closure") or next(filter(callable, args[1:]), None)
        if closure is not None:
            checked = self._checked(optimizer, closure)
            args = tuple(checked if value is closure else value for value in args)
            return args, {key: checked if v is closure else v for key, v in kwargs.items()}
        if has_step_hooks(optimizer):  # one of them may clean the gradients, so go after them
            self._last_hooks.enter_context(optimizer.register_step_pre_hook(self._check))
        else:
            self._check(optimizer)
        return None

    def _checked(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
        """With a closure, the gradients come into being within the step."""
        restore = backup(optimizer) if isinstance(optimizer, torch.optim.LBFGS) else None

        def checked() -> Any:
            __tracebackhide__ = True
            loss = closure()
            try:
                self._check(optimizer)
            except FloatingPointError:
                if restore:  # it calls the closure again after it has moved the weights
                    restore()
                raise
            return loss

        return checked

    def _check(self, optimizer: Optimizer, *_: Any) -> None:
        __tracebackhide__ = True
        if current():
            return
        self.checked_steps += 1
        if self._are_finite(parameters_of([optimizer])):
            return
        if optimizer in self._on_trial:  # its own step has called torch's
            return
        if may_cope(optimizer):
            with contextlib.suppress(RuntimeError):  # no room for the copies
                self._on_trial[optimizer] = backup(optimizer)
                self._last_hooks.enter_context(first_step_post_hook(optimizer, self._end_trial))
                return
        self._stop(optimizer)

    def _end_trial(self, optimizer: Optimizer, *_: Any) -> None:
        __tracebackhide__ = True
        restore = self._on_trial.pop(optimizer, None)
        if restore and not is_finite(optimizer):
            restore()
            self._stop(optimizer)

    def _stop(self, optimizer: Optimizer) -> NoReturn:
        __tracebackhide__ = True
        self._last_hooks.close()
        evidence = self._spoiling if self._spoiling and self._accumulates else self._latest
        # With several optimizers, the loop's body began after this one's last step.
        if evidence is self._latest and (own := self._after_step.get(optimizer)):
            evidence.random += [] if any(own is each for each in evidence.random) else [own]
        self._start_step()
        weights = list(parameters_of([optimizer]))
        evidence.was_left = any(id(weight) in (self._left or ()) for weight in weights)
        with contextlib.suppress(RuntimeError), unobserved():
            evidence.largest_weight = gradients.largest(weights)
        if evidence.was_left and self._stopped:
            self._blocked += 1
            if self._blocked == 1:  # the job may run for hours before it can be told otherwise
                print(_BLOCKED, file=sys.stderr)
        self._stopped, self._left = self._stopped + 1, set()
        error = FloatingPointError(f"{GUARD_PHRASE}. It has changed no weight.")
        setattr(error, EVIDENCE, evidence)
        raise error

    def _note_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if not (is_compiling() or current()):
            if has_step_hooks(optimizer):
                self._last_hooks.close()
            self._after_step[optimizer] = self._start_step()
            self._places, self._calls, self._left = set(), 0, None

    def _backward(self, call: BackwardCall) -> AbstractContextManager[None]:
        if current() or not call.accumulates or gradients.current_node() is not None:
            return _NOTHING
        with unobserved():
            loss = call.roots[0] if len(call.roots) == 1 else None
            is_number = type(loss) is torch.Tensor and not loss.dim()
            self._latest.loss = loss.detach() if loss is not None and is_number else None
        self._on_trial.clear()  # a step on trial may have ended in an error of its own
        # Before the first step, neither the weights are known nor whether gradients accumulate.
        is_early = not self._unseen.is_settled and self._calls < _MOST_PLACES
        is_due = self._unseen.count_call()
        leaves: list[torch.Tensor] = []
        if is_early or is_due or self._left is not None:
            with own_errors_as_one_line("read the weights"), unobserved():
                leaves = graph.leaves(graph.nodes_run_by(call))
                self._look_at_old_gradients(leaves)
                if is_due:
                    self._unseen.compare(leaves)
        self._calls += 1
        self._has_several_calls |= self._calls > 1
        may_accumulate = is_early or (self._has_several_calls and self._calls < _MOST_PLACES)
        if may_accumulate and not self._accumulates:
            place = _place_of(sys._getframe(2))
            self._accumulates = place in self._places
            self._places.add(place)
        if self._accumulates or is_early:
            weights = [*leaves, *parameters_of(list(self._after_step))]
            return self._accumulating(sys._getframe(2), weights)
        return _NOTHING

    def _look_at_old_gradients(self, leaves: list[torch.Tensor]) -> None:
        if self._left is not None:
            self._left -= set(map(id, leaves))
            if not self._are_finite(leaves):
                self._left |= {id(leaf) for leaf in leaves if not self._are_finite([leaf])}
            self._left = self._left or None

    @contextlib.contextmanager
    def _accumulating(self, caller: FrameType, weights: list[torch.Tensor]) -> Iterator[None]:
        """By the time of the step, the loop's variables will be those of another batch."""
        __tracebackhide__ = True
        if self._spoiling and self._are_finite(weights):  # the code has cleared them
            self._spoiling = None
        yield
        if not self._spoiling and not self._are_finite(weights):
            frames = [*map(FrozenFrame.of, frames_above(caller))]
            self._spoiling = Evidence(self._pass_start, self._latest.loss, frames)
        self._pass_start = [self._random.take()]

    def _are_finite(self, weights: Iterable[torch.Tensor]) -> bool:
        """If gradients cannot be read, that is said once, and the training goes on."""
        if self._has_failed:
            return True
        try:
            with unobserved():
                found = [weight.grad for weight in weights]
                return gradients.are_finite([each for each in found if each is not None])
        except Exception:
            self._has_failed = True
            with own_errors_as_one_line("read the gradients, and has turned the guard off"):
                raise
            return True


def _place_of(frame: FrameType | None) -> int:
    """Return a hash of the call stack. Lines, since Python changes the instructions as it runs."""
    lines = []
    while frame is not None:
        lines.append(frame.f_lineno)
        frame = frame.f_back
    return hash(tuple(lines))

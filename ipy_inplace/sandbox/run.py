"""Close the doors, swap in copies, run, and put everything back."""

from __future__ import annotations

import contextlib
import contextvars
import gc
import time
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import FunctionType, MappingProxyType
from typing import Any, Generic, TypeVar

import torch

from ipy_inplace.core.journal import Journal
from ipy_inplace.core.outcomes import Reason, Refusal
from ipy_inplace.sandbox.adapters import distributed, loaders
from ipy_inplace.sandbox.aftercheck import Aftercheck
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.copy import finalizers
from ipy_inplace.sandbox.copy.memory import Lessons, Memory
from ipy_inplace.sandbox.copy.parking import Parking
from ipy_inplace.sandbox.copy.placeholders import Placeholder
from ipy_inplace.sandbox.copy.read_only import ReadOnly
from ipy_inplace.sandbox.copy.swap import Swap
from ipy_inplace.sandbox.effects.imports import guard_imports
from ipy_inplace.sandbox.effects.muting import mute_output
from ipy_inplace.sandbox.effects.other_threads import hold_other_threads
from ipy_inplace.sandbox.effects.refusals import refuse_outside_effects
from ipy_inplace.sandbox.effects.settings import keep_settings
from ipy_inplace.sandbox.effects.switches import judge_first_call
from ipy_inplace.sandbox.effects.threads import Threads
from ipy_inplace.sandbox.membership import current, member_of
from ipy_inplace.sandbox.outcomes import OUT_OF_MEMORY, RefusedError, Restart
from ipy_inplace.sandbox.packages import Packages
from ipy_inplace.sandbox.unwinding import Abort
from ipy_inplace.source.ownership import is_users_function
from ipy_inplace.torch_api.compiler import without_compiling
from ipy_inplace.torch_api.modes import mode_stack, restore_modes
from ipy_inplace.torch_api.state import is_out_of_memory

T = TypeVar("T")

_CLOSING_SECONDS = 1.0
_NOTHING: Mapping[str, object] = MappingProxyType({})


@dataclass
class OnCopy:
    """What a job can do while the namespace holds copies."""

    control: Control
    memory: Memory
    _journal: Journal
    _swap: Swap
    _guard: ReadOnly

    def attempt(self, code: Callable[[], object]) -> BaseException | None:
        """Run user code under the guards and the deadline, and return what it raised.

        A refusal, the deadline and an interrupt are not returned: they end `Sandbox.run`.
        """
        error = self.control.attempt(code)
        self._guard.check_error(error)
        if error and is_out_of_memory(error):
            traceback.clear_frames(error.__traceback__)
            self.control.give_up(OUT_OF_MEMORY)
        self._swap.show_copies()
        return error

    def copy(self, value: T, name: str | None = None) -> T:
        """The re-run's own version of something that no global leads to."""
        return self._swap.take(value, name)

    def set(self, target: object, attribute: str, value: object) -> None:
        """`setattr`, undone with everything else."""
        self._journal.set(target, attribute, value)

    def unavailable(self, reason: Reason) -> Any:
        """A value that stops the re-run if it is used."""
        control = self.control
        return Placeholder(lambda: control.refuse(reason) if current() is control else None)


class Sandbox:
    """Runs jobs on copies of one namespace, and remembers what each has shown of its needs.

    It holds every tensor that exists, so it must not outlive the investigation.
    """

    def __init__(self, namespace: dict[str, Any], allowed: Collection[str] = ()) -> None:
        self.namespace = namespace
        self.packages = Packages(allowed)
        self.lessons = Lessons()
        self.broken_imports: set[str] = set()
        self.to_park: list[torch.UntypedStorage] = []
        """Device memory that is moved to the host during each run."""
        kinds = FunctionType, torch.Tensor, torch.optim.Optimizer, torch.nn.Module
        functions, tensors, *holders = _instances_of(*kinds)
        self.real_tensors = {id(tensor): tensor for tensor in tensors}
        self.real_functions: dict[int, list[FunctionType]] = {}
        """The user's, by the id of their code."""
        for function in filter(is_users_function, functions):
            self.real_functions.setdefault(id(function.__code__), []).append(function)
        self.aftercheck = Aftercheck(tensors, *holders)

    def run(
        self,
        job: Callable[[OnCopy], T],
        *,
        seconds: float,
        bindings: Mapping[str, object] = _NOTHING,
        on_function: Callable[[FunctionType], object] = lambda function: None,
        on_progress: Callable[[float], None] | None = None,
    ) -> T:
        """Call `job` while the namespace holds copies and the outside is closed.

        `bindings` override the values of globals. `on_function` may change the code of each of the
        user's functions that the job can reach. `job` starts again if more has to be copied, and
        `on_progress` is called on another thread. Raises `RefusedError` or `OutOfTimeError`.
        """
        if current() is not None:
            raise RefusedError(Reason(Refusal.OTHER_RERUN))
        started = time.monotonic()
        while True:
            control = Control(started, seconds, self.packages)
            try:
                return _Pass(self, control, job, bindings, on_function).run(on_progress)
            except Restart as restart:
                restart.widen()


def _instances_of(*classes: type) -> list[list[Any]]:
    everything = gc.get_objects()
    present = set(map(type, everything))
    kinds = [{kind for kind in present if type.__subclasscheck__(cls, kind)} for cls in classes]
    wanted = set().union(*kinds)
    found = [each for each in everything if type(each) in wanted]
    return [[each for each in found if type(each) in kind] for kind in kinds]


@dataclass
class _Pass(Generic[T]):
    """One go at a job. Whatever happens, all that it changes is undone."""

    _sandbox: Sandbox
    _control: Control
    _job: Callable[[OnCopy], T]
    _bindings: Mapping[str, object]
    _on_function: Callable[[FunctionType], object]

    def run(self, on_progress: Callable[[float], None] | None) -> T:
        control = self._control
        self._errors: list[BaseException] = []
        self._swaps, self._threads = Journal(), Threads(control)
        try:
            control.keep_watch(on_progress)
            hold_other_threads(control.journal, control.swapped_packages)
            self._parking = Parking(self._sandbox.to_park, control.journal)
            keep_settings(control)
            mute_output(control)
            refuse_outside_effects(control)
            distributed.refuse_collectives(control)
            loaders.load_in_this_process(control)
            self._threads.install()
            self._new_objects = finalizers.NewObjects(control.journal)
            with member_of(control):  # until the last copy is gone, for its finalizers
                self._run_job()
                self._errors[:0] = filter(None, [control.ending])
                self._put_back()
        finally:
            self._errors += control.journal.undo()
            control.replacements.clear()
            control.on_audit_event = None
        if isinstance(control.ending, KeyboardInterrupt):  # it may have come while restoring
            self._errors.insert(0, control.ending)
        control.ending = None
        try:
            if self._errors:
                raise self._errors[0]
            return self._result
        finally:
            self._errors.clear()  # a traceback holds this frame

    def _run_job(self) -> None:
        control, sandbox, swaps = self._control, self._sandbox, self._swaps
        try:
            memory = Memory(sandbox.lessons, self._parking)
            swap = Swap(control, swaps, memory, loaders.RULES, sandbox.real_functions)
            swap.on_function = self._on_function
            control.on_first_call = lambda f: swap.on_first_call(f) and judge_first_call(control, f)
            guard_imports(control, swaps, swap.take, sandbox.broken_imports)
            self._threads.guard = guard = ReadOnly(control, swap, sandbox.real_tensors)
            swap.begin(sandbox.namespace, self._bindings)
            swaps.on_undo(restore_modes, mode_stack())
            guard.install(swaps)
            # On this thread, backward's hooks stay under the guards on any device.
            with guard, without_compiling(), torch.autograd.set_multithreading_enabled(False):
                try:
                    control.interruptible = True
                    if not control.ending:
                        on_copy = OnCopy(control, memory, swaps, swap, guard)
                        self._result: T = contextvars.copy_context().run(self._job, on_copy)
                finally:
                    control.interruptible = False
        except Abort:
            pass
        except BaseException as error:
            self._errors.append(error)

    def _put_back(self) -> None:
        # The journal takes these in reverse, each whatever became of the one before.
        self._swaps.on_undo(self._finalize)
        self._swaps.on_undo(self._threads.end)
        self._errors += self._swaps.undo()
        self._threads.guard = contextlib.nullcontext()
        self._control.on_first_call = None
        gc.collect()

    def _finalize(self) -> None:
        """Give the finalizers of what the re-run made their last chance to see the copies."""
        control = self._control
        for error in self._errors:
            traceback.clear_frames(error.__traceback__)
        if paused := finalizers.disarm_all(self._new_objects.all()):
            if not isinstance(control.ending, KeyboardInterrupt):
                control.ending = None
            control.deadline = time.monotonic() + _CLOSING_SECONDS
            control.run_guarded(lambda: finalizers.close_generators(paused))

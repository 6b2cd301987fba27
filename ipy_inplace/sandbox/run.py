"""Copy, swap, run, restore."""

from __future__ import annotations

import contextlib
import contextvars
import gc
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType, MappingProxyType
from typing import Any, Generic, NoReturn, TypeVar

import torch

from ipy_inplace.sandbox import finalizers, loaders, torch_state, trackers
from ipy_inplace.sandbox.capacity import in_units
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.files import Files, Strays
from ipy_inplace.sandbox.journal import Journal
from ipy_inplace.sandbox.libraries import Libraries
from ipy_inplace.sandbox.membership import current, member_of
from ipy_inplace.sandbox.memory import Memory, Written
from ipy_inplace.sandbox.monkeypatches import Monkeypatches
from ipy_inplace.sandbox.muting import mute_output
from ipy_inplace.sandbox.outcomes import Declined, Restart
from ipy_inplace.sandbox.refusals import refuse_outside_effects
from ipy_inplace.sandbox.scopes import Missed, Swap
from ipy_inplace.sandbox.settings import keep_settings
from ipy_inplace.sandbox.shared_data import SharedData
from ipy_inplace.sandbox.threads import Threads
from ipy_inplace.sandbox.unwinding import Abort
from ipy_inplace.source.ownership import is_users_module, module_globals

T = TypeVar("T")

_CLOSING_SECONDS = 1.0
_NOTHING: Mapping[str, object] = MappingProxyType({})


class Stage:
    """What a job can do while the namespace holds copies."""

    def __init__(self, control: Control, swaps: Journal, files: Files) -> None:
        self.extras: dict[str, object] = {}
        """The copies of the `extras`."""
        self.functions: list[FunctionType] = []
        """Every function of the user's own code that the copy reached."""
        self.notes: list[str] = control.notes
        """Sentences for the report, on what was diverted."""
        self._control = control
        self._swaps = swaps
        self._files = files
        self._shared: SharedData | None = None
        self._files_note: str | None = None

    def attempt(self, code: Callable[[], object]) -> BaseException | None:
        """Run user code under the deadline, and return what it raised.

        A refusal, the deadline and an interrupt are not returned: they end `run_on_copy`.
        """
        error = self._control.attempt(code)
        if self._shared:
            self._shared.check_error(error)
        if self._files_note in self.notes:
            self.notes.remove(self._files_note)
        self._files_note = self._files.summary()
        if self._files_note:
            self.notes.append(self._files_note)
        return error

    def stop(self) -> NoReturn:
        """End the current `attempt`, from inside it. That then returns None."""
        self._control.stop()

    def set(self, target: object, attribute: str, value: object) -> None:
        """`setattr`, undone with everything else."""
        self._swaps.set(target, attribute, value)


def run_on_copy(
    job: Callable[[Stage], T],
    *,
    namespace: dict[str, Any],
    names: Collection[str],
    bindings: Mapping[str, object] = _NOTHING,
    extras: Mapping[str, object] = _NOTHING,
    seconds: float,
    on_progress: Callable[[float], None] | None = None,
) -> T:
    """Call `job` while `namespace` holds copies and outside effects are contained.

    `names` are the globals that the code to be run mentions, `bindings` override their values,
    and `extras` are copied along with them. `job` is called again from the start if more has to
    be copied. `on_progress` is called on another thread. Raises `Declined` or `OutOfTime`.
    """
    if current() is not None:
        raise Declined("another re-run is in progress")
    request = _Request(job, namespace, names, bindings, extras)
    started = time.monotonic()
    while True:
        try:
            return _Pass(request, Control(started, seconds)).run(on_progress)
        except Restart as restart:
            restart.widen()


@dataclass
class _Request(Generic[T]):
    job: Callable[[Stage], T]
    namespace: dict[str, Any]
    names: Collection[str]
    bindings: Mapping[str, object]
    extras: Mapping[str, object]
    missed: Missed = field(default_factory=Missed)
    written: Written = field(default_factory=Written)
    strays: Strays = field(default_factory=Strays)


class _Pass(Generic[T]):
    _result: T

    def __init__(self, request: _Request[T], control: Control) -> None:
        self._request = request
        self._control = control
        self._errors: list[BaseException] = []
        self._swaps = Journal()
        self._files = Files(control, request.strays)
        self._libraries = Libraries(control, self._files)
        self._threads = Threads(control)
        self._stage = Stage(control, self._swaps, self._files)

    def run(self, on_progress: Callable[[float], None] | None) -> T:
        control = self._control
        with control.watching(on_progress):
            try:
                self._install_guards()
                with member_of(control):  # until the last copy is gone, for its finalizers
                    self._run_job()
                    self._errors[:0] = filter(None, [control.ending])
                    self._put_back()
            finally:
                self._errors += control.journal.undo()
                control.replacements.clear()
        if isinstance(control.ending, KeyboardInterrupt):  # it may have come while restoring
            self._errors.insert(0, control.ending)
        control.ending = None
        try:
            if self._errors:
                raise self._errors[0]
            return self._result
        finally:
            self._errors.clear()  # a traceback holds this frame

    def _install_guards(self) -> None:
        control = self._control
        keep_settings(control.journal)
        mute_output(control)
        refuse_outside_effects(control)
        self._files.install()
        self._threads.install()
        self._libraries.install()
        finalizers.track_new_objects(control.journal)

    def _run_job(self) -> None:
        control = self._control
        try:
            try:
                guard = self._swap_in_copies()
                self._swaps.on_undo(torch_state.restore_modes, torch_state.modes())
                guard.__enter__()
                # On this thread, backward's hooks stay under the guards on any device.
                with torch.autograd.set_multithreading_enabled(False):
                    control.interruptible = True
                    if not control.ending:
                        context = contextvars.copy_context()
                        self._result = context.run(self._request.job, self._stage)
            finally:
                control.interruptible = False
        except Abort:
            pass
        except BaseException as error:
            self._errors.append(error)

    def _swap_in_copies(self) -> contextlib.AbstractContextManager[Any]:
        control, request, stage = self._control, self._request, self._stage
        with warnings.catch_warnings(action="ignore"), torch_state.plain_torch():
            swap = self._copy(Memory())
            if layout := swap.copier.memory.revised_layout(request.written):
                del swap
                stage.extras = {}
                gc.collect()
                swap = self._copy(Memory(layout))
        stage.functions = swap.functions
        monkeypatches = Monkeypatches(self._swaps, swap.libraries)
        swap.apply(self._swaps)

        def expect(*codes: CodeType) -> None:
            monkeypatches.expect(*codes)
            swap.expect(*codes)

        expect(*(function.__code__ for function in swap.functions))
        control.listen("exec", expect)
        self._swaps.on_undo(swap.copier.memo.clear)  # until then, weak references stay alive
        self._watch_imports(swap.whole_modules)
        memory = swap.copier.memory
        if memory.shared:
            size = in_units(sum(block.size for block in memory.shared))
            control.note(f"{size} of data was shared with the re-run, protected against writes.")
            stage._shared = SharedData(control, memory, request.written)
            stage._shared.install()
            self._libraries.when_imported(torch_state.COMPILER, stage._shared.copy_all_to_compile)
            self._threads.guard = stage._shared.guard
        return self._threads.guard()

    def _copy(self, memory: Memory) -> Swap:
        request = self._request
        swap = Swap(self._control, memory, request.missed, loaders.RULES | trackers.RULES)
        self._stage.extras = swap.prepare(
            request.namespace, request.names, request.bindings, request.extras
        )
        return swap

    def _watch_imports(self, swapped: set[int]) -> None:
        """An import can reach one of the user's modules that no variable leads to."""
        control, request, known = self._control, self._request, set(sys.modules)

        def on_import(name: str) -> None:
            module = sys.modules.get(name)
            if name not in known or name == "__main__" or id(module) in swapped:
                return
            if module and is_users_module(module):
                if module_globals(module) is not request.namespace:
                    control.end(Restart(lambda: request.missed.modules.append(module)))
            else:
                known.discard(name)

        self._libraries.on_import = on_import

    def _put_back(self) -> None:
        stage = self._stage
        stage.extras, stage.functions, stage._shared = {}, [], None
        # The journal takes these in reverse, each whatever became of the one before.
        self._swaps.on_undo(self._finalize)
        self._swaps.on_undo(self._threads.end)
        self._errors += self._swaps.undo()
        self._threads.guard = contextlib.nullcontext
        self._libraries.on_import = lambda name: None
        self._control.listeners.pop("exec", None)
        gc.collect()

    def _finalize(self) -> None:
        """Give the finalizers of what the re-run made their last chance to see the copies."""
        control = self._control
        for error in self._errors:
            traceback.clear_frames(error.__traceback__)
        if paused := finalizers.disarm_new_objects():
            if not isinstance(control.ending, KeyboardInterrupt):
                control.ending = None
            control.deadline = time.monotonic() + _CLOSING_SECONDS
            control.run_guarded(lambda: finalizers.close_generators(paused))

"""What the guard leaves on its error, for the re-run of the step that it has stopped."""

from __future__ import annotations

import math
import pickle
import re
import traceback
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import torch

from ipy_inplace.run.cell_snapshot import RandomStates
from ipy_inplace.source.bytecode import instructions_of, is_top_level, opname_at
from ipy_inplace.source.ownership import is_library
from ipy_inplace.torch_api import gradients
from ipy_inplace.torch_api.tensors import grad_fn_of, unobserved

_STEPS_PER_LOOK = 32
_LARGEST = 1 << 24
_REFUSED_BY_TORCH = "input should be between 0 and 1|probability tensor contains|non-finite values"


@dataclass(frozen=True, eq=False)
class FrozenFrame:
    """Stands for a frame as it was at one moment, since the real one has gone on."""

    f_code: CodeType
    f_lasti: int
    f_globals: dict[str, Any]
    f_locals: dict[str, Any]

    @classmethod
    def of(cls, frame: FrameType) -> FrozenFrame:
        return cls(frame.f_code, frame.f_lasti, frame.f_globals, dict(frame.f_locals))


@dataclass
class Evidence:
    """Of one forward and backward pass."""

    random: list[RandomStates] = field(default_factory=list)
    """The states that it may have begun with, the likeliest first."""
    loss: torch.Tensor | None = None
    frames: list[FrozenFrame] | None = None
    """At its backward call, outermost first. Without them, the error's own frames are its."""
    was_left: bool = False
    """A gradient was non-finite before backward added to it."""
    largest_weight: float = 0

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A worker process may send the error on, and frames cannot be pickled."""
        return Evidence, ()


class RandomNotes:
    """Python's and NumPy's states are slow to read, so they are left out while they stand still."""

    def __init__(self) -> None:
        self._count = 0
        self._last_look: bytes | None = None
        self._have_moved = False

    def take(self) -> RandomStates:
        self._count += 1
        if self._have_moved:
            return RandomStates.now()
        if self._count > 2 and self._count % _STEPS_PER_LOOK:
            return RandomStates.now(only_torch=True)
        states = RandomStates.now()
        look = pickle.dumps((states.python, states.numpy))
        self._have_moved, self._last_look = self._last_look not in (None, look), look
        return states


def frames_above(innermost: FrameType) -> list[FrameType]:
    """Return the frames from the cell or the script inwards, as a traceback would have them."""
    frames = [frame for frame, _ in traceback.walk_stack(innermost)][::-1]
    own = (n for n, frame in enumerate(frames) if not is_library(frame.f_code.co_filename))
    return frames[next(own, 0) :]


def speaks_of_nan(error: BaseException) -> bool:
    return _says(error, r"\bnan\b")


def may_be_about_nan(error: BaseException) -> bool:
    """Whether torch has refused a value, or the code holds a NaN that it may have tested."""
    if isinstance(error, RuntimeError) and _says(error, _REFUSED_BY_TORCH):
        return True
    is_named = speaks_of_nan(error) or _says(error, "finite")
    if not (is_named or _is_users_raise(error)):
        return False
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    with unobserved():
        return any(_holds_nan(value, is_named) for f in frames for value in _variables_in_use(f))


def _says(error: BaseException, pattern: str) -> bool:
    return any(re.search(pattern, text, re.I) for text in error.args if isinstance(text, str))


def _holds_nan(value: Any, may_be_data: bool) -> bool:
    if issubclass(type(value), float):
        return math.isnan(value)
    if type(value) is not torch.Tensor or not (may_be_data or grad_fn_of(value) is not None):
        return False
    is_readable = gradients.can_read_now(value) and value.numel() <= _LARGEST
    return is_readable and bool(value.detach().isnan().any())


def _is_users_raise(error: BaseException) -> bool:
    """An `assert` counts too."""
    return any(
        not is_library(code.co_filename) and opname_at(code, offset) == "RAISE_VARARGS"
        for code, offset in instructions_of(error.__traceback__)[-1:]
    )


def _variables_in_use(frame: FrameType) -> list[object]:
    """A cell's frame has the whole notebook's variables."""
    code, variables = frame.f_code, frame.f_locals
    names = code.co_names if is_top_level(code) else list(variables)
    return [variables.get(name) for name in names]

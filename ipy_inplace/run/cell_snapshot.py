"""What is noted before each cell, so that a re-run can start where the cell started.

This runs for every cell, so it imports nothing heavy and never walks the namespace.
"""

from __future__ import annotations

import random
import sys
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ipy_inplace.source.text import Source

UNBOUND = object()
_ATOMS = (bool, int, float, complex, type(None), range)
_SMALL_BYTES = 1 << 20
_SMALL_LENGTH = 64


@dataclass(frozen=True)
class RandomStates:
    python: Any
    numpy: Any = None
    torch: Any = None
    devices: dict[str, list[Any]] = field(default_factory=dict)

    @classmethod
    def now(cls) -> RandomStates:
        numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
        devices = {}
        if torch and torch.cuda.is_initialized():
            devices["cuda"] = torch.cuda.get_rng_state_all()
        if torch and torch.backends.mps.is_built() and torch.mps.current_allocated_memory():
            devices["mps"] = [torch.mps.get_rng_state()]
        return cls(
            random.getstate(),
            numpy and numpy.get_state(legacy=False),
            torch and torch.get_rng_state(),
            devices,
        )

    def restore(self) -> None:
        import torch

        random.setstate(self.python)
        if self.numpy is not None:
            sys.modules["numpy.random"].set_state(self.numpy)
        if self.torch is None:  # torch was imported later, and started from its seed
            torch.manual_seed(torch.initial_seed())
        else:
            torch.set_rng_state(self.torch)
        for kind, states in self.devices.items():
            for index, state in enumerate(states):
                getattr(torch, kind).set_rng_state(state, index)


@dataclass(eq=False)
class CellRun:
    """One run of a cell. Of a cell that ran before the extension was loaded, only the text."""

    unit: Source
    random: RandomStates | None = None
    first_node: int | None = None
    """The sequence number of the first autograd node that it could make."""
    seconds: float | None = None
    failed: bool = False
    _plain: dict[str, object] = field(default_factory=dict)
    _weak: dict[str, weakref.ref[object]] = field(default_factory=dict)
    _during: list[object] = field(default_factory=list)

    @classmethod
    def before(cls, unit: Source, names: Iterable[str], namespace: Mapping[str, object]) -> CellRun:
        run = cls(unit, RandomStates.now(), _next_node())
        for name in names:
            value = namespace.get(name, UNBOUND)
            if value is UNBOUND or _is_plain(value):
                run._plain[name] = value
            # `Module.to` may swap a parameter, which torch refuses if it has a weak reference.
            elif type(value).__weakrefoffset__ and type(value).__name__ != "Parameter":
                run._weak[name] = weakref.ref(value)
                run._during += [value] * _is_small_tensor(value)
        return run

    def bindings(self) -> dict[str, object]:
        """What its names were bound to beforehand, as far as those objects still exist."""
        alive = {name: reference() for name, reference in self._weak.items()}
        return self._plain | {name: value for name, value in alive.items() if value is not None}

    def release(self) -> None:
        """Let go of the small tensors, which were kept in case the cell rebound them."""
        self._during.clear()

    def forget(self) -> None:
        self.random, self._plain, self._weak = None, {}, {}


def _next_node() -> int | None:
    if "torch" not in sys.modules:
        return 0
    from ipy_inplace.torch_api.internals import next_sequence_number

    return next_sequence_number()


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return len(value) <= _SMALL_LENGTH and all(map(_is_plain, value))
    return type(value) in _ATOMS or (type(value) is str and len(value) < _SMALL_BYTES)


def _is_small_tensor(value: Any) -> bool:
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if numpy and type(value) is numpy.ndarray:
        return value.base is None and value.nbytes <= _SMALL_BYTES
    if not torch or type(value) is not torch.Tensor or value.layout is not torch.strided:
        return False
    # A graph may be large however small its output is.
    return not value.requires_grad and value.untyped_storage().nbytes() <= _SMALL_BYTES

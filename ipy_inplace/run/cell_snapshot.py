"""What is noted before each cell, so that a re-run can start where the cell started.

This runs for every cell, so it imports nothing heavy and never walks the namespace.
"""

from __future__ import annotations

import functools
import os
import random
import sys
import time
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import psutil

from ipy_inplace.source.text import Source

UNBOUND = object()
_ATOMS = (bool, int, float, complex, type(None), range)
_SMALL_BYTES = 1 << 20
_SMALL_LENGTH = 64
_SECONDS_PER_MODULE = 0.02
"""To import one, at most, from a slow disk."""


_process = functools.cache(psutil.Process)


def memory_in_use() -> int:
    """Return how many bytes of the host's memory this process has."""
    return _process(os.getpid()).memory_info().rss


@dataclass(frozen=True)
class RandomStates:
    """Of Python, NumPy, torch and CUDA. Asking MPS would start and configure its allocator."""

    python: Any
    numpy: Any = None
    torch: Any = None
    devices: dict[str, list[Any]] = field(default_factory=dict)

    @classmethod
    def now(cls, only_torch: bool = False) -> RandomStates:
        numpy, torch = sys.modules.get("numpy.random"), sys.modules.get("torch")
        devices = {}
        if torch and torch.cuda.is_initialized():
            devices["cuda"] = torch.cuda.get_rng_state_all()
        own = torch and torch.get_rng_state()
        if only_torch:
            return cls(None, None, own, devices)
        return cls(random.getstate(), numpy and numpy.get_state(legacy=False), own, devices)

    def restore(self) -> None:
        import torch

        if self.python is not None:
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

    source: Source
    random: RandomStates | None = None
    first_node: int | None = None
    """The sequence number of the first autograd node that it could make."""
    seconds: float | None = None
    """How long it would take again, as far as is known."""
    growth: int | None = None
    """How many bytes the process grew by while it ran, if that is known."""
    failed: bool = False
    _plain: dict[str, object] = field(default_factory=dict)
    _weak: dict[str, weakref.ref[object]] = field(default_factory=dict)
    _tensors: dict[str, tuple[int, weakref.ref[object]]] = field(default_factory=dict)
    """By id and storage: a weak reference to a tensor would make `swap_tensors` refuse it."""
    _arrays: dict[str, tuple[int, object]] = field(default_factory=dict)
    """By id, with a copy: any reference to an array would make `resize` refuse it."""
    _during: list[object] = field(default_factory=list)
    _started: float = field(default_factory=time.monotonic)
    _memory: int = 0
    _modules: int = field(default_factory=sys.modules.__len__)

    @classmethod
    def before(
        cls, source: Source, names: Iterable[str], namespace: Mapping[str, object]
    ) -> CellRun:
        run = cls(source, RandomStates.now(), _next_node(), _memory=memory_in_use())
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        for name in names:
            value: Any = namespace.get(name, UNBOUND)
            if value is UNBOUND or _is_plain(value):
                run._plain[name] = value
            elif torch and issubclass(type(value), torch.Tensor):
                run._note_tensor(name, value)
            elif numpy and issubclass(type(value), numpy.ndarray):
                if type(value) is numpy.ndarray and value.nbytes <= _SMALL_BYTES // 4:
                    run._arrays[name] = id(value), value.copy()
            elif type(value).__weakrefoffset__:
                run._weak[name] = weakref.ref(value)
        return run

    def note_cost(self) -> None:
        """Note the memory and time that the cell would take again, with its imports cached."""
        self.growth = max(0, memory_in_use() - self._memory)
        importing = max(0, len(sys.modules) - self._modules) * _SECONDS_PER_MODULE
        self.seconds = max(0, time.monotonic() - self._started - importing)

    def _note_tensor(self, name: str, tensor: Any) -> None:
        from ipy_inplace.torch_api.tensors import storage_of, unobserved

        with unobserved():
            if (storage := storage_of(tensor)) is not None:
                self._tensors[name] = id(tensor), weakref.ref(storage)
                # A graph may be large however small its output is.
                if not tensor.requires_grad and storage.nbytes() <= _SMALL_BYTES:
                    self._during.append(tensor)

    def bindings(
        self, namespace: Mapping[str, object], tensors: Mapping[int, Any]
    ) -> dict[str, object]:
        """Return what its names were bound to beforehand, as far as those objects still exist.

        `tensors` are all that exist, by id.
        """

        found = {name: reference() for name, reference in self._weak.items()}
        from ipy_inplace.torch_api.tensors import storage_of, unobserved

        with unobserved():
            for name, (key, storage) in self._tensors.items():
                is_same = key in tensors and storage_of(tensors[key]) is storage()
                found[name] = tensors[key] if is_same else None
        for name, (key, copy) in self._arrays.items():
            found[name] = None if id(namespace.get(name)) == key else copy
        return self._plain | {name: value for name, value in found.items() if value is not None}

    def release(self) -> None:
        """Let go of the small tensors and arrays, which were kept in case the cell rebound them."""
        self._during.clear()
        self._arrays.clear()

    def forget(self) -> None:
        self.random, self._plain, self._weak, self._tensors = None, {}, {}, {}


def _next_node() -> int | None:
    if "torch" not in sys.modules:
        return 0
    from ipy_inplace.torch_api.nodes import next_sequence_number

    return next_sequence_number()


def _is_plain(value: object) -> bool:
    if type(value) is tuple:
        return len(value) <= _SMALL_LENGTH and all(map(_is_plain, value))
    return type(value) in _ATOMS or (type(value) is str and len(value) < _SMALL_BYTES)

"""Put the settings of the process back as they were."""

from __future__ import annotations

import contextlib
import locale
import logging
import os
import random
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from ipy_inplace.core.journal import Journal, refill
from ipy_inplace.core.outcomes import Refusal
from ipy_inplace.sandbox.control import Control
from ipy_inplace.source.ownership import is_users_module
from ipy_inplace.torch_api import state as torch_state

_Setting = tuple[Callable[[], Any], Callable[[Any], object]]

_NOT_KEPT = re.compile(
    "set_(?!anomaly|autocast|default|determ|float32|grad|num_threads|printoptions|rng)"
)


def keep_settings(control: Control) -> None:
    journal = control.journal
    for read, write in _settings():
        journal.keep_setting(read, write)
    for name in ("path", "argv", "meta_path", "path_hooks"):
        journal.keep_contents(getattr(sys, name))
    for name in ("path", "argv", "stdin", "stdout", "stderr", "excepthook", "displayhook"):
        journal.keep(sys, name)
    journal.on_undo(_forget_users_imports, set(sys.modules))
    journal.enter(warnings.catch_warnings())
    torch_state.keep_thread_state(journal)
    _keep_random_streams(journal)
    _keep_logging(journal)
    _guard_other_switches(control)


def _guard_other_switches(control: Control) -> None:
    """Of torch's other switches, put back those that can be read, and refuse the rest."""

    def switch(read: Any, write: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(TypeError, RuntimeError):
            control.journal.on_undo(write, *args[:-1], read(*args[:-1]))
        return write(*args, **kwargs)

    for owner, name, read in torch_state.readable_switches():
        control.divert(owner, name, partial(switch, read))
    unknown = [name for name in vars(torch) if _NOT_KEPT.match(name)]
    control.forbid(torch, *unknown, refusal=Refusal.TORCH_SETTING)


def _settings() -> Iterator[_Setting]:
    yield os.getcwd, os.chdir
    yield os.environ.copy, partial(refill, os.environ)
    yield partial(locale.setlocale, locale.LC_ALL), partial(locale.setlocale, locale.LC_ALL)
    yield sys.getprofile, sys.setprofile
    yield sys.getrecursionlimit, sys.setrecursionlimit
    yield np.geterr, lambda state: np.seterr(**state)
    yield np.get_printoptions, lambda state: np.set_printoptions(**state)
    yield torch.get_default_dtype, torch.set_default_dtype
    yield torch.is_grad_enabled, torch.set_grad_enabled
    yield torch.get_num_threads, torch.set_num_threads
    yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode
    yield torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled
    yield (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda state: torch.set_anomaly_enabled(*state),
    )
    for kind in ("cpu", "cuda", "mps", "xpu"):
        yield partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind)
        yield partial(torch.get_autocast_dtype, kind), partial(torch.set_autocast_dtype, kind)
    if torch.cuda.is_initialized():
        yield torch.cuda.current_device, torch.cuda.set_device
        yield torch.cuda.current_stream, torch.cuda.set_stream


def _forget_users_imports(before: set[str]) -> None:
    """The user's modules that the re-run was the first to import hold its state."""
    for name in sys.modules.keys() - before:
        if is_users_module(sys.modules[name]):
            del sys.modules[name]


def _keep_random_streams(journal: Journal) -> None:
    journal.on_undo(random.setstate, random.getstate())
    journal.on_undo(np.random.set_state, np.random.get_state(legacy=False))
    journal.on_undo(np.random.set_bit_generator, np.random.get_bit_generator())  # type: ignore[attr-defined]
    journal.on_undo(torch.set_rng_state, torch.get_rng_state())
    for backend in (torch.cuda, torch.xpu):
        if backend.is_initialized():
            journal.on_undo(backend.set_rng_state_all, backend.get_rng_state_all())
        else:
            torch_state.keep_queued_seeds(journal, backend)
    if torch.backends.mps.is_available():
        journal.on_undo(torch.mps.set_rng_state, torch.mps.get_rng_state())


def _keep_logging(journal: Journal) -> None:
    before = {logger: _configuration(logger) for logger in _loggers()}
    handlers = {handler for logger in before for handler in logger.handlers}
    for handler in handlers:
        for attribute in ("level", "formatter"):
            journal.keep(handler, attribute)
        journal.keep_contents(handler.filters)
    journal.keep_contents(vars(logging)["_handlerList"])
    journal.on_undo(_reset_loggers, before, logging.root.manager.disable, set(sys.modules))


def _loggers() -> list[logging.Logger]:
    known = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(logger for logger in known if isinstance(logger, logging.Logger))]


def _configuration(logger: logging.Logger) -> tuple[Any, ...]:
    return logger.level, logger.propagate, logger.disabled, logger.handlers[:], logger.filters[:]


def _reset_loggers(before: dict[logging.Logger, Any], disable: int, modules: set[str]) -> None:
    imported = sys.modules.keys() - modules
    for logger in _loggers():
        # A library that the re-run imported stays imported, and needs what it set up.
        if logger in before or logger.name not in imported:
            wanted = before.get(logger, (logging.NOTSET, True, False, [], []))
            if _configuration(logger) != wanted:
                logger.level, logger.propagate, logger.disabled = wanted[:3]
                logger.handlers, logger.filters = wanted[3:]
    logging.disable(disable)  # this also clears each logger's cache of levels

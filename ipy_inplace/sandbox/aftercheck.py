"""Compare the real training state and the working folder with how they were, cheaply."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

import psutil
import torch

from ipy_inplace.source.ownership import working_folder
from ipy_inplace.torch_api import state as torch_state
from ipy_inplace.torch_api.parts import module_members
from ipy_inplace.torch_api.tensors import checksum_of, unobserved, version_of

_MOST_FILES = 2000
_SAMPLES = 64


class Aftercheck:
    """Made before the first re-run: versions, samples of values, and file sizes and times."""

    def __init__(self, tensors: list[Any], optimizers: list[Any], modules: list[Any]) -> None:
        with unobserved():
            trained = [t for t in tensors if t.requires_grad and torch_state.is_leaf(t)]
        states = [[*vars(optimizer).get("state", {}).values()] for optimizer in optimizers]
        members = [value for module in modules for name, value in module_members(module)]
        trained += [t for t in tensors if isinstance(t, torch.nn.Parameter)]
        members += torch_state.flattened(states)
        kept = (value for value in members if isinstance(value, torch.Tensor))
        self._tensors = list({id(tensor): tensor for tensor in (*trained, *kept)}.values())
        self._summaries = [_summary(tensor) for tensor in self._tensors]
        self._folder = working_folder() or ""
        self._files = _files(self._folder)

    def changed_tensors(self) -> list[torch.Tensor]:
        pairs = zip(self._tensors, self._summaries, strict=True)
        return [tensor for tensor, before in pairs if _summary(tensor) != before]

    def changed_files(self) -> list[str]:
        before, now = self._files, _files(self._folder)
        is_whole = max(len(before), len(now)) < _MOST_FILES
        paths = before.keys() | now.keys() if is_whole else before.keys() & now.keys()
        changed = {path for path in paths if before.get(path) != now.get(path)}
        # A log that a library or a helper process keeps open grows by itself.
        grown = {p for p in changed if p in before and p in now and now[p][0] > before[p][0]}
        changed -= grown & _open_files() if grown else set()
        return sorted(os.path.relpath(path, self._folder) for path in changed)


def _summary(tensor: torch.Tensor) -> tuple[object, ...]:
    with unobserved():
        parts = [part for part in (tensor, torch_state.gradient(tensor)) if part is not None]
        return tuple((version_of(part), _sample(part)) for part in parts)


def _sample(tensor: torch.Tensor) -> int | None:
    if not torch_state.is_dense(tensor) or torch.nn.parameter.is_lazy(tensor):
        return None
    if not tensor.is_contiguous() or tensor.untyped_storage().nbytes() < tensor.nbytes:
        return None
    flat = tensor.detach().view(-1)
    return checksum_of(flat[:: max(len(flat) // _SAMPLES, 1)])


def _files(folder: str) -> dict[str, tuple[int, int]]:
    return dict(itertools.islice(_walk(folder), _MOST_FILES))


def _walk(folder: str) -> Iterator[tuple[str, tuple[int, int]]]:
    """Nearest first. Notebooks are left out, since the front end saves them at any time."""
    pending = [folder]
    for parent in itertools.islice(pending, _MOST_FILES):
        with contextlib.suppress(OSError), os.scandir(parent) as entries:
            for entry in entries:
                if entry.name.startswith((".", "__pycache__")) or entry.name.endswith(".ipynb"):
                    continue
                if not entry.is_dir(follow_symlinks=False):
                    status = entry.stat(follow_symlinks=False)
                    yield entry.path, (status.st_size, status.st_mtime_ns)
                elif not os.path.ismount(entry.path):  # listing a mounted drive takes long
                    pending.append(entry.path)


def _open_files() -> set[str]:
    found: set[str] = set()
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            found.update(file.path for file in process.open_files())
    return found

"""How much memory a device has left."""

from __future__ import annotations

import ctypes
import math
import sys
from pathlib import Path

import psutil
import torch

# For versions 2 and 1: the folder, the limit, the usage, and the part of it that is only cache.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


def release_memory() -> None:
    """Hand back what the allocators kept of the copies. Until then, the next copy is faster."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def free_bytes(device: torch.device) -> float:
    if device.type in ("cpu", "mps"):
        return min([psutil.virtual_memory().available, *_free_in_container()])
    backend = getattr(torch, device.type, None)
    if backend is None or not hasattr(backend, "mem_get_info"):
        return math.inf
    cached = backend.memory_reserved(device) - backend.memory_allocated(device)
    return backend.mem_get_info(device)[0] + cached


def _free_in_container() -> list[int]:
    """psutil reports the host's memory, but a hosted kernel is killed at its container's limit."""
    free = []
    for name, limit, usage, reclaimable in _CGROUP_FILES:
        folder = Path("/sys/fs/cgroup", name)
        try:
            words = Path(folder, "memory.stat").read_text().split()
            used = int(Path(folder, usage).read_text()) - int(words[words.index(reclaimable) + 1])
            free.append(int(Path(folder, limit).read_text()) - used)
        except (OSError, ValueError):  # no such cgroup, or no limit
            continue
    return free

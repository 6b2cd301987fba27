"""Never enter a collective: the other ranks are not re-running, and would hang or be misled."""

from __future__ import annotations

from typing import Any

import torch

from ipy_inplace.core.outcomes import Deviation, Refusal
from ipy_inplace.sandbox.control import Control
from ipy_inplace.torch_api import parts

_METHOD_WORDS = ("reduce", "gather", "scatter", "alltoall", "broadcast", "barrier", "send", "recv")
_FUNCTIONS = (
    *("init_process_group", "destroy_process_group", "new_group", "split_group"),
    *("rendezvous", *parts.GROUP_HELPERS),
)


def refuse_collectives(control: Control) -> None:
    dist: Any = torch.distributed
    if not dist.is_available():
        return
    for module in (dist, dist.distributed_c10d):
        functions = [name for name in _FUNCTIONS if callable(getattr(module, name, None))]
        control.forbid(module, *functions, refusal=Refusal.PROCESS_GROUP)
    if not _has_other_ranks():
        return
    methods = [name for name in vars(dist.ProcessGroup) if any(w in name for w in _METHOD_WORDS)]
    control.forbid(dist.ProcessGroup, *methods, refusal=Refusal.COLLECTIVE)
    # These reach the group from C++.
    wrapper = torch.nn.parallel.DistributedDataParallel
    control.forbid(wrapper, "__init__", "__setstate__", refusal=Refusal.COLLECTIVE)

    def forward_alone(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        control.deviations.add(Deviation.ONE_RANK)
        return parts.call_without_reducer(model, args, kwargs)

    control.divert(wrapper, "forward", forward_alone)
    control.forbid(dist, *parts.NATIVE_COLLECTIVES, refusal=Refusal.COLLECTIVE)


def is_collective(operator: object) -> bool:
    return "c10d" in str(operator).partition(".")[0] and _has_other_ranks()


def _has_other_ranks() -> bool:
    return torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1

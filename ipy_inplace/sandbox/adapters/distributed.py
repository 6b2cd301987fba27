"""Never enter a collective: the other ranks are not re-running, and would hang or be misled."""

from __future__ import annotations

from typing import Any

import torch

from ipy_inplace.core.outcomes import Deviation, Reason, Refusal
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
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return
    methods = [name for name in vars(dist.ProcessGroup) if any(w in name for w in _METHOD_WORDS)]
    control.forbid(dist.ProcessGroup, *methods, refusal=Refusal.COLLECTIVE)
    # These reach the group from C++.
    wrapper = torch.nn.parallel.DistributedDataParallel
    control.forbid(wrapper, "__init__", "__setstate__", refusal=Refusal.COLLECTIVE)

    def forward_alone(original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        control.note(Deviation.ONE_RANK)
        return parts.call_without_reducer(model, args, kwargs)

    def operate(original: Any, operator: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "c10d" in str(operator).partition(".")[0]:
            control.refuse(Reason(Refusal.COLLECTIVE))
        return original(operator, *args, **kwargs)

    control.divert(wrapper, "forward", forward_alone)
    control.forbid(dist, *parts.NATIVE_COLLECTIVES, refusal=Refusal.COLLECTIVE)
    for operator in parts.operator_classes():
        control.divert(operator, "__call__", operate)

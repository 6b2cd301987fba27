"""Make room on a full device, by moving the failed graph's activations to the host for a while.

The traceback keeps them alive for `%debug`, and they are as large as what the re-run needs.
Weights are never moved.
"""

from __future__ import annotations

import torch

from ipy_inplace.core.journal import Journal
from ipy_inplace.sandbox.copy import capacity
from ipy_inplace.torch_api import state as torch_state


class Parking:
    def __init__(self, storages: list[torch.UntypedStorage], journal: Journal) -> None:
        self._parked: dict[int, torch.Tensor] = {}
        room = capacity.free_bytes(torch.device("cpu")) / 2 if storages else 0
        with torch_state.plain_torch():
            for storage in storages:
                if storage.resizable() and 0 < storage.nbytes() <= room:
                    room -= storage.nbytes()
                    journal.on_undo(self.bring_back, storage)
                    contents = torch_state.bytes_of(storage).cpu()
                    self._parked[torch_state.identity(storage)] = contents
                    torch_state.exchange_memory(storage, 0)

    def bring_back(self, storage: torch.UntypedStorage) -> None:
        identity = torch_state.identity(storage)
        if (contents := self._parked.get(identity)) is not None:
            with torch_state.plain_torch():
                if not storage.nbytes():
                    torch_state.exchange_memory(storage, len(contents))
                torch_state.bytes_of(storage).copy_(contents)
            del self._parked[identity]

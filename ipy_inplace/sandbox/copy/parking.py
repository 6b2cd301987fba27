"""Make room on a full device, by moving the failed graph's activations to the host for a while.

The traceback keeps them alive for `%debug`, and they are as large as what the re-run needs.
Weights are never moved.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ipy_inplace.sandbox.copy import capacity
from ipy_inplace.torch_api import state as torch_state


class Parking:
    def __init__(self) -> None:
        self._parked: dict[int, tuple[torch.UntypedStorage, torch.Tensor]] = {}

    def park(self, storages: Iterable[torch.UntypedStorage]) -> None:
        room = (capacity.free_bytes(torch.device("cpu")) or 0) / 2
        with torch_state.plain_torch():
            for storage in storages:
                if storage.resizable() and 0 < storage.nbytes() <= room:
                    room -= storage.nbytes()
                    contents = torch_state.bytes_of(storage).cpu()
                    self._parked[torch_state.identity(storage)] = storage, contents
                    torch_state.exchange_memory(storage, 0)

    def bring_back(self, storage: torch.UntypedStorage) -> None:
        identity = torch_state.identity(storage)
        if identity in self._parked:
            contents = self._parked[identity][1]
            with torch_state.plain_torch():
                if not storage.nbytes():
                    torch_state.exchange_memory(storage, len(contents))
                torch_state.bytes_of(storage).copy_(contents)
            del self._parked[identity]

    def bring_all_back(self) -> None:
        for storage, _ in list(self._parked.values()):
            self.bring_back(storage)

"""Which writes have gone into a storage."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ipy_inplace.verify.alignment import Identity


@dataclass
class Contents:
    """What has gone into a storage. A set of writes is a bit for each write to one storage."""

    writes: dict[int, int] = field(default_factory=dict)
    replaced: dict[tuple[Identity, bool], int] = field(default_factory=dict)
    """New code stands in for the writes that were removed with it. This has, for its stretch and
    whether it only copies, the time up to which it does."""

    def add_writes(self, storage: int, bits: int) -> None:
        self.writes[storage] = self.writes.get(storage, 0) | bits

    def add(self, other: Contents) -> None:
        for storage, bits in other.writes.items():
            self.add_writes(storage, bits)
        for key, time in other.replaced.items():
            self.replaced[key] = max(time, self.replaced.get(key, 0))


def joined(parts: Iterable[Contents | None]) -> Contents:
    whole = Contents()
    for part in parts:
        if part:
            whole.add(part)
    return whole


def bit_numbers(bits: int) -> Iterator[int]:
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest

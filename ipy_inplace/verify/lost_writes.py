"""Find a write that the code as written makes, that an edit loses, and that someone can see.

Each storage of the trial *holds* a set of the reference's writes: those that hit it, and those
that it got from an edited statement or a copy. Wherever the trial's memory is read, or could be,
it has to hold every write to those elements that the reference had made by then. Values play no
part in that, so a write counts even if it has changed nothing yet.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ipy_inplace.core.judgement import LostWrite, Sight
from ipy_inplace.torch_api.operations import REFILLS, plain_name
from ipy_inplace.verify.contents import Contents, bit_numbers, joined
from ipy_inplace.verify.operations import Glimpse, Operation, Operations, Use
from ipy_inplace.verify.pairing import Pairing
from ipy_inplace.verify.regions import Region, overlap

_MOST_OVERLAP_TESTS = 200_000
"""After these, any two regions of a storage count as overlapping."""
_ASSIGNMENTS = {"setitem", *map(plain_name, REFILLS)}


class _Write(NamedTuple):
    time: int
    """Its position in the reference."""
    region: Region | None
    operation: Operation


class _Role(NamedTuple):
    """The memory of the reference that a storage of the trial stands for."""

    storage: int
    region: Region | None = None
    is_same: bool = False
    """It is that very storage, made by the same operation, and so has the same layout."""


class _Seen(Exception):
    def __init__(self, lost: LostWrite) -> None:
        self.lost = lost


class WriteFollower:
    """Goes through both runs once, when it is made."""

    def __init__(self, reference: Operations, trial: Operations, pairing: Pairing) -> None:
        self.lost: LostWrite | None = None
        """The first one that can be seen."""
        self.same_storages: dict[int, int] = {}
        """For the trial's storages, their counterparts in the reference."""
        self.redirected: list[tuple[Operation, int]] = []
        """The writes that do not hit the storage that they did, each with that storage."""
        self._reference, self._trial, self._pairing = reference, trial, pairing
        self._writes: dict[int, list[_Write]] = defaultdict(list)
        self._bits: dict[tuple[int, int], int] = {}
        self._inherited: dict[int, Contents] = defaultdict(Contents)
        """In the reference: the writes that edited statements have read on the way to a storage."""
        self._inherited_at: dict[int, list[Contents]] = {}
        self._holds: dict[int, Contents] = defaultdict(Contents)
        self._copied: dict[int, Contents] = defaultdict(Contents)
        """In the reference: the removed writes that only copied from a storage."""
        self._roles: dict[int, _Role] = {}
        self._followed: set[int] = set()
        self._landed: dict[tuple[int, int], int] = {}
        self._late: set[int] = set()
        self._tests = 0
        self._read_reference()
        self._find_removed_copies()
        try:
            self._read_trial()
            self._check_the_end()
        except _Seen as seen:
            self.lost = seen.lost

    def _read_reference(self) -> None:
        for time, operation in enumerate(self._reference.log):
            inherited = [self._inherited.get(use.storage) for use in operation.reads]
            if any(inherited):
                self._inherited_at[time] = [joined([each]) for each in inherited]
            if time not in self._pairing.paired or self._pairing.edited_stretch(operation):
                passed_on = joined(inherited)
                for use in operation.reads:
                    if bits := self._overlapping(use, self._before(use.storage, time)):
                        passed_on.add_writes(use.storage, bits)
                for use in (*operation.writes, *operation.made) if passed_on.writes else ():
                    self._inherited[use.storage].add(passed_on)
            for use in operation.writes:
                writes = self._writes[use.storage]
                key = time, use.storage
                self._bits[key] = self._bits.get(key, 0) | 1 << len(writes)
                writes.append(_Write(time, use.region, operation))

    def _find_removed_copies(self) -> None:
        """Let `new` do the job of `state.copy_(new)`, as it does after an edit to `state = new`.

        The two then share their memory, so nothing else may write to either.
        """
        for storage, writes in self._writes.items():
            if all(self._is_removed_copy(w) and w.region == writes[0].region for w in writes):
                for time, _, operation in writes:
                    source = operation.reads[0].storage
                    if self._before(source, time) == self._before(source, math.inf):
                        self._copied[source].add_writes(storage, self._before(storage, time + 1))

    def _is_removed_copy(self, write: _Write) -> bool:
        is_copy = write.operation.name in _ASSIGNMENTS and len(write.operation.reads) == 1
        is_edited = self._pairing.edited_stretch(write.operation) is not None
        return is_copy and is_edited and write.time not in self._pairing.paired

    def _read_trial(self) -> None:
        log, original = self._trial.log, self._pairing.original
        upcoming = _upcoming(original, len(self._reference.log))
        glimpses, now = deque(self._trial.glimpses), -1
        for position, time in enumerate([*original, None]):
            limit = max(now + 1, upcoming[position])
            while glimpses and glimpses[0].position == position:
                self._check_glimpse(glimpses.popleft(), limit)
            if time is not None:
                if time < now:
                    self._late.add(time)
                now = max(now, time)
                self._follow_pair(self._reference.log[time], log[position], time)
            elif position < len(log):
                self._follow_new(log[position], limit)

    def _follow_pair(self, old: Operation, new: Operation, time: int) -> None:
        is_edited = self._pairing.edited_stretch(new) is not None
        inherited = self._inherited_at.get(time, [])
        if not is_edited and len(old.reads) == len(new.reads):
            for index, (ours, theirs) in enumerate(zip(old.reads, new.reads, strict=True)):
                self._cast(theirs.storage, ours)
                self._check_read(
                    old, time, ours, self._holds.get(theirs.storage), inherited[index:][:1]
                )
        elif not (new.writes or new.made):  # what an edited statement reads here leaves torch
            held = self._held_by(new.reads)
            for ours in old.reads:
                self._check_read(old, time, ours, held, inherited)
        outputs = [*new.writes, *new.made]
        if is_edited or (old.writes and new.made):
            held = self._held_by(new.reads)
            for use in outputs:
                self._holds[use.storage].add(held)
        for ours, theirs in zip(old.made, new.made, strict=False):
            self._set_role(theirs.storage, _Role(ours.storage, None, True))
        for ours, theirs in zip(old.writes, outputs, strict=False):
            bits = self._bits[time, ours.storage]
            if new.writes:
                self._cast(theirs.storage, ours)
                self._landed[time, ours.storage] = theirs.storage
            else:
                self._set_role(theirs.storage, _Role(ours.storage, ours.region))
                if all(use.storage != ours.storage for use in old.reads):  # as `out=` does
                    bits |= self._before(ours.storage, time)
            self._holds[theirs.storage].add_writes(ours.storage, bits)

    def _follow_new(self, operation: Operation, time: int) -> None:
        held = self._held_by(operation.reads)
        if stretch := self._pairing.edited_stretch(operation):
            held.replaced[stretch, operation.copies] = time
        for use in (*operation.writes, *operation.made):
            self._holds[use.storage].add(held)
        source = operation.reads[0] if operation.copies and operation.reads else None
        if source and (role := self._roles.get(source.storage)):
            region = source.region if role.is_same else role.region
            for use in operation.made:
                self._set_role(use.storage, _Role(role.storage, region))

    def _held_by(self, uses: Iterable[Use]) -> Contents:
        return joined(self._holds.get(use.storage) for use in uses)

    def _cast(self, storage: int, use: Use) -> None:
        """Give a storage that has no role yet the one in which it is used."""
        if storage not in self._roles:
            is_same = storage in self._trial.older
            self._set_role(storage, _Role(use.storage, None if is_same else use.region, is_same))

    def _set_role(self, storage: int, role: _Role) -> None:
        self._roles[storage] = role
        if role.is_same:
            self.same_storages[storage] = role.storage
            if role.storage in self._copied:
                self._holds[storage].add(self._copied[role.storage])
        if role.storage in self._writes or role.storage in self._inherited:
            self._followed.add(storage)

    def _check_read(
        self,
        reader: Operation,
        time: int,
        use: Use,
        held: Contents | None,
        inherited: Iterable[Contents],
    ) -> None:
        if use.storage not in self._writes and not inherited:
            return
        held, label = held or Contents(), reader.place.label
        if write := self._missing(use, time, held, inherited):
            raise self._seen(write, Sight.READ, use.storage, label)
        later = held.writes.get(use.storage, 0) & ~self._before(use.storage, time)
        if early := next(self._each(use.storage, self._overlapping(use, later)), None):
            raise self._seen(early, Sight.EARLY, use.storage, label)

    def _check_glimpse(self, glimpse: Glimpse, time: int) -> None:
        uses, died = glimpse.uses, self._trial.died
        if uses is None:
            self._followed = {s for s in self._followed if died.get(s, math.inf) > glimpse.position}
            uses = [Use(storage) for storage in self._followed]
        for use in uses:
            if write := self._missing_from(use, time):
                may_be_graph = glimpse.uses is None and use.storage not in self._trial.older
                storage = self._roles[use.storage].storage
                raise self._seen(write, glimpse.sight, storage, glimpse.label, may_be_graph)

    def _check_the_end(self) -> None:
        reference, trial = self._reference, self._trial
        # Reads by NumPy are not seen, so any statement that a write now comes after may be one.
        is_order_kept = not self._late or self._pairing.alignment.moves_only_backward()
        for storage, writes in self._writes.items():
            is_shared = storage in reference.handed_out
            is_lasting = storage in reference.older and (is_shared or storage not in reference.died)
            for write in writes:
                target = self._landed.get((write.time, storage))
                if target is None or self.same_storages.get(target) != storage:
                    self.redirected.append((write.operation, storage))
                if is_lasting and target not in trial.older:
                    raise self._seen(write, Sight.HANDED_OUT if is_shared else Sight.OLDER, storage)
                if is_shared and write.time in self._late and not is_order_kept:
                    raise self._seen(write, Sight.HANDED_OUT, storage)
        for storage, role in self._roles.items():
            is_held = storage in trial.handed_out or storage in trial.kept
            is_visible = is_held or storage not in trial.died
            if is_visible and (absent := self._missing_from(Use(storage), math.inf)):
                sight = Sight.HANDED_OUT if storage in trial.handed_out else Sight.OUTLIVES
                lost = self._seen(absent, sight, role.storage, may_be_graph=not is_held).lost
                raise _Seen(replace(lost, name=trial.names.get(storage)))

    def _missing_from(self, use: Use, time: float) -> _Write | None:
        """Return a write that a storage of the trial would hold by then, if its role is known."""
        if (role := self._roles.get(use.storage)) is None:
            return None
        region = use.region if role.is_same else role.region
        # What a storage inherits is known only for the end of the run.
        inherited = [self._inherited[role.storage]] if time == math.inf and role.is_same else []
        held = self._holds.get(use.storage) or Contents()
        return self._missing(Use(role.storage, region), time, held, inherited)

    def _missing(
        self, use: Use, time: float, held: Contents, inherited: Iterable[Contents]
    ) -> _Write | None:
        """Return a write that the reference has in these elements by then, and `held` has not."""
        absent = self._before(use.storage, time) & ~held.writes.get(use.storage, 0)
        wanted = [(use.storage, self._overlapping(use, absent))]
        wanted += (pair for contents in inherited for pair in contents.writes.items())
        for storage, bits in wanted:
            for write in self._each(storage, bits & ~held.writes.get(storage, 0)):
                if not self._is_replaced(write, held):
                    return write
        return None

    def _is_replaced(self, write: _Write, held: Contents) -> bool:
        """Whether new code has done the job of a write that was removed.

        A computation does so in the write's own place. For an assignment a copy will do there, or
        a computation elsewhere, such as a `torch.stack` of the pieces.
        """
        home = self._pairing.edited_stretch(write.operation)
        if home is None or write.time in self._pairing.paired:
            return False
        is_assignment = write.operation.name in _ASSIGNMENTS
        for (stretch, copies), time in held.replaced.items():
            is_here, computes = stretch == home, not copies
            fits = (is_here or computes) if is_assignment else (is_here and computes)
            if fits and write.time < time:
                return True
        return False

    def _before(self, storage: int, time: float) -> int:
        writes = self._writes.get(storage, ())
        return (1 << bisect.bisect_left(writes, time, key=lambda write: write.time)) - 1

    def _overlapping(self, use: Use, bits: int) -> int:
        """Return those of the writes to a storage that touch the elements in use."""
        if use.region is None or not bits or self._tests > _MOST_OVERLAP_TESTS:
            return bits
        writes = self._writes[use.storage]
        self._tests += bits.bit_count()
        return sum(1 << n for n in bit_numbers(bits) if overlap(use.region, writes[n].region))

    def _each(self, storage: int, bits: int) -> Iterator[_Write]:
        return (self._writes[storage][number] for number in bit_numbers(bits))

    def _seen(
        self,
        write: _Write,
        sight: Sight,
        storage: int,
        reader: str | None = None,
        may_be_graph: bool = False,
    ) -> _Seen:
        name = self._reference.names.get(storage)
        return _Seen(LostWrite(write.operation.place.label, sight, reader, name, may_be_graph))


def _upcoming(times: Sequence[int | None], end: int) -> list[int]:
    """Return, for each position and for the end, the time of the next operation that has one."""
    found = [end]
    for time in reversed(times):
        found.append(found[-1] if time is None else time)
    return found[::-1]

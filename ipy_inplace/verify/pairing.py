"""Pair each operation of a trial with the one that it stands for in the reference."""

from __future__ import annotations

from collections import defaultdict

from ipy_inplace.verify.alignment import Alignment, Identity
from ipy_inplace.verify.operations import Operation, Operations, Place, Use
from ipy_inplace.verify.tolerance import is_close

_MOST_PARTNERS = 64

_Group = tuple[tuple[Identity, ...], str]


class Pairing:
    """Operations pair up in their order, among those with one place and one name."""

    def __init__(self, reference: Operations, trial: Operations, alignment: Alignment) -> None:
        self.alignment = alignment
        self._identities: dict[int, tuple[Identity, ...]] = {}
        self.original: list[int | None] = [None] * len(trial.log)
        """For each operation of the trial, the position of its partner in the reference."""
        ours, theirs = self._groups(reference), self._groups(trial)
        for group, positions in theirs.items():
            place, name = group
            is_edited = bool(place) and place[-1][1] < 0
            # With one more or one fewer of them, it is not known which is which.
            if (is_edited or name == "clone") and len(positions) != len(ours[group]):
                continue
            for old, new in zip(ours[group], positions, strict=False):
                if not is_edited or _gives_the_same(reference.log[old], trial.log[new]):
                    self.original[new] = old
        self.paired = set(self.original)
        """The positions of the reference's operations that have a partner."""

    def follow_turns(self, reference: Operations, trial: Operations) -> None:
        """Pair them by what they read, since the passes of a loop may come in another order."""
        same: dict[int, int] = {}

        def agreement(old: int) -> int:
            pairs = zip(reference.log[old].reads, operation.reads, strict=False)
            return sum(same.get(theirs.storage) == ours.storage for ours, theirs in pairs)

        waiting = {
            group: [old for old in positions if old in self.paired]
            for group, positions in self._groups(reference).items()
        }
        for new, operation in enumerate(trial.log):
            if self.original[new] is not None:
                partners = waiting[self._identity(operation.place), operation.name]
                self.original[new] = old = max(partners[:_MOST_PARTNERS], key=agreement)
                partners.remove(old)
                for ours, theirs in zip(_uses(reference.log[old]), _uses(operation), strict=False):
                    same.setdefault(theirs.storage, ours.storage)

    def edited_stretch(self, operation: Operation) -> Identity | None:
        """Return the edited statements that an operation stands in, if it does."""
        place = self._identity(operation.place)
        return place[-1] if place and place[-1][1] < 0 else None

    def is_under_edit(self, operation: Operation) -> bool:
        """Whether it stands in an edited statement, or in a function that one has called."""
        return any(number < 0 for _, number in self._identity(operation.place))

    def _groups(self, operations: Operations) -> dict[_Group, list[int]]:
        groups = defaultdict(list)
        for position, operation in enumerate(operations.log):
            groups[self._identity(operation.place), operation.name].append(position)
        return groups

    def _identity(self, place: Place) -> tuple[Identity, ...]:
        if id(place) not in self._identities:
            self._identities[id(place)] = tuple(map(self.alignment.identity, place.statements))
        return self._identities[id(place)]


def _gives_the_same(old: Operation, new: Operation) -> bool:
    """Whether two edited operations give equal values.

    One of the same name may have another job.
    """
    pairs = zip([*old.writes, *old.made], [*new.writes, *new.made], strict=False)
    return all(
        ours.values is None or theirs.values is None or is_close(ours.values, theirs.values)
        for ours, theirs in pairs
    )


def _uses(operation: Operation) -> list[Use]:
    return [*operation.reads, *operation.writes, *operation.made]

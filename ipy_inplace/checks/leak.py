"""Graphs pile up from step to step, and no backward needs them."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Self

from ipy_inplace.checks.check import Check, Seen, Tools, fault_at
from ipy_inplace.checks.tools.frames import running_globals, running_locals
from ipy_inplace.checks.tools.piles import Pile, keeping_line, piles_in
from ipy_inplace.core.coverage import Coverage, LookedFor, Unit
from ipy_inplace.core.places import Site
from ipy_inplace.core.training import GraphsPileUp
from ipy_inplace.diagnosis.context import DiagnosisContext
from ipy_inplace.diagnosis.names import LiveNames
from ipy_inplace.observe.events import Backward
from ipy_inplace.observe.log import origin_of, tick

_FEWEST_ROUNDS = 4
"""Correct code keeps the graphs of this step and the last, and the leaves' nodes from the first."""
_DOUBLING_FROM = 8


class Leaks(Check):
    """Watches how many steps have live nodes, and searches the variables only when that grows.

    A function's variables are gone when the run has ended, so the search cannot wait until then.
    """

    def __init__(self, tools: Tools) -> None:
        super().__init__(tools)
        self._started, self._first_round = tick(), self.tracker.log.round
        self._piles: dict[str, tuple[Pile, int]] = {}
        """By holder, each with the backward calls that the run had made when it was found."""
        self._needed: set[str] = set()
        self._needed_early: set[int] = set()
        self._renewed: set[str] = set()
        """The holders that have dropped old graphs as they took new ones."""
        self._enough = _FEWEST_ROUNDS
        self._next_count = 0

    def take_over(self, earlier: Self) -> None:
        self.piles = earlier.piles

    def before_backward(self, backward: Backward) -> None:
        log = self.tracker.log
        if log.round >= self._next_count and not backward.is_nested:
            alive = sum(each >= self._first_round for each in log.live_rounds())
            if alive >= self._enough:
                self._enough = alive + 1 if alive < _DOUBLING_FROM else 2 * alive
                self._search(LiveNames([*running_globals(), *running_locals()]), has_ended=False)
            self._next_count = log.round + self._enough - alive
        # A pile that is found later may have been needed in one of the first rounds.
        is_early = log.round - self._first_round < _DOUBLING_FROM
        if is_early or self._piles.keys() - self._needed:
            origins = (origin_of(node) for node in backward.nodes)
            old = {each.step for each in origins if each and each.epoch.round < log.round}
            self._needed.update(name for name, (p, _) in self._piles.items() if old & p.times)
            self._needed_early.update(old if is_early else ())

    @property
    def has_faults(self) -> bool:
        """A pile may be why the device ran out of memory."""
        return any(p.is_spent for name, (p, _) in self._piles.items() if name not in self._needed)

    def conclusions(self, context: DiagnosisContext) -> Iterator[Seen]:
        self._search(context.live, has_ended=True)
        for name, (pile, calls) in self._piles.items():
            keeper = (
                context.site_of_stack(pile.stack) if pile.is_sum else keeping_line(context, pile)
            )
            site = keeper or context.site_of_stack(pile.stack)
            is_growing = pile.is_sum or (keeper and not _is_assignment(context, keeper))
            if name in self._needed or site is None or (name in self._renewed and not is_growing):
                continue
            details = pile.is_sum, pile.parts, keeper is not None, not pile.is_spent
            cause = GraphsPileUp(name, pile.size, *details)
            self.piles.add(name)
            yield Seen(fault_at(context, cause, site, name, calls=calls), pile.is_spent)

    def coverage(self) -> Iterator[Coverage]:
        if self.weights.backward_calls >= _FEWEST_ROUNDS:
            yield LookedFor(GraphsPileUp, self.weights.backward_calls, Unit.BACKWARD)

    def _search(self, live: LiveNames, has_ended: bool) -> None:
        log = self.tracker.log
        calls_so_far = self.tracker.tally["backward"] + (0 if has_ended else 1)
        for pile in piles_in(live, log, self._started, has_ended):
            known, calls = self._piles.get(pile.holder, (pile, calls_so_far))
            if min(pile.times) > min(known.times) and pile.size <= known.size:
                self._renewed.add(pile.holder)
            self._piles[pile.holder] = max(pile, known, key=lambda each: each.size), calls
            if pile.times & self._needed_early:
                self._needed.add(pile.holder)


def _is_assignment(context: DiagnosisContext, keeper: Site) -> bool:
    """`latest[i] = loss` may fill the same few places again and again."""
    return isinstance(context.sources.node(keeper), ast.Assign)

"""Compare the faults of a trial with those of the code before the edit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ipy_inplace.core.places import Site
from ipy_inplace.core.records import Finding
from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.fixes.proposal import Proposal
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.syntax.calls import called_name
from ipy_inplace.verify.alignment import Alignment
from ipy_inplace.verify.runs import Trial


def is_mended(before: Sequence[Fault], after: Sequence[Fault], sources: SourceIndex) -> bool:
    """Whether the first of the faults `before` has become rarer."""

    def key(fault: Fault) -> object:
        finding = fault.finding
        sites = (sources.as_written(site) for site in (finding.saved, finding.written))
        # One line can hold several refused writes, and no node tells those apart.
        culprit = finding.node or finding.tensor.name
        return fault.cause.family, culprit, fault.slot, *(site and site.place for site in sites)

    first = key(before[0])
    return [*map(key, after)].count(first) < [*map(key, before)].count(first)


def own_faults(proposal: Proposal, trial: Trial, sources: SourceIndex) -> list[Fault]:
    """Return those of a trial's faults that the code as written has too.

    An edit that changes the training or the order can cause a fault in lines far from it. Any
    other can only in its own lines.
    """
    alignment = Alignment(trial.edits)
    if proposal.changes_training or alignment.has_moves:
        return []

    def is_as_written(site: Site | None) -> bool:
        if site is None or (node := sources.node(site)) is None:
            return site is None
        statement = alignment.statement(sources.source_of(site), node, in_trial=True)
        return not alignment.is_edited(statement) and called_name(node) != "clone"

    lines = ((fault, fault.finding.saved, fault.finding.written) for fault in trial.faults)
    return [fault for fault, *sites in lines if all(map(is_as_written, sites))]


def in_users_text(finding: Finding, sources: SourceIndex) -> Finding | None:
    """Return a trial's finding with the lines of the unedited text."""
    move = sources.as_written
    if (culprit := move(finding.culprit)) is None:
        return None
    return replace(
        finding,
        latent=True,
        culprit=culprit,
        written=move(finding.written),
        saved=move(finding.saved),
        needed=move(finding.needed),
        reset=move(finding.reset),
        links=(),
        also_saved=(),
        backward=None,
        storage=None,
    )

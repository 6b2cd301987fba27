"""Explain torch's errors about a loss without a graph, and an input that is not in it."""

from __future__ import annotations

from dataclasses import replace

import torch

from ipy_inplace.checks.tools.cut_lines import CutLine, CutLines
from ipy_inplace.core.causes import CutBy, UnknownCut, Unused, UnusedInput
from ipy_inplace.core.records import Finding, TensorInfo
from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.observe.log import origin_of
from ipy_inplace.sandbox.copy.tensors import STUB_NODE
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.operations import tensors_in
from ipy_inplace.torch_api.tensors import grad_fn_of, shape_of


class MissingPaths(CutLines):
    """Without a flow, as for a run that was not checked, only grad mode can be blamed."""

    def fault_of(self, failure: Failure) -> Fault:
        assert isinstance(failure.cause, UnknownCut)
        finding = replace(self._context.blank_finding(failure), tensor=TensorInfo())
        if failure.cause.is_unused_input:
            found = self._unused_input(failure, finding)
        else:
            found = self._loss_without_graph(finding)
        return found or Fault(finding)

    def _loss_without_graph(self, finding: Finding) -> Fault | None:
        flow, needed = self._flow, finding.backward or finding.needed
        held = (leaf for _, leaves in self._context.live.optimizers.values() for leaf in leaves)
        trained = flow.bits_of(held) if flow else 0
        lines = self.ranked(flow.latest, trained, needed) if flow else []
        lines = [line for line in lines if line.by is not CutBy.FREEZE or line.leaves & trained]
        if not lines and not torch.is_grad_enabled():
            site = self.left_off(flow.grad_mode.switch if flow else None, needed)
            lines = [CutLine(site, CutBy.LEFT_OFF, "", site)] if site else []
        if not lines:
            return None
        best, *rest = lines
        rivals = [r for r in rest if r.leaves & best.leaves and self.rank(r) == self.rank(best)]
        cause = self.cause(best, best.leaves & trained or best.leaves, needed)
        return self.fault(finding, best, replace(cause, others=tuple(r.site.label for r in rivals)))

    def _unused_input(self, failure: Failure, finding: Finding) -> Fault | None:
        flow, call = self._flow, failure.call
        if flow is None or call is None or not flow.latest.operations:
            return None
        nodes = graph.walk(graph.root_nodes(call.roots))
        used = {*nodes, *map(id, graph.leaves(nodes))}
        inputs = tensors_in(call.inputs)
        unused = next((t for t in inputs if (grad_fn_of(t) or id(t)) not in used), None)
        if unused is None:
            return None
        behind, own = flow.leaves_behind(unused), grad_fn_of(unused)
        is_sibling = own is not None and not used.isdisjoint(graph.walk([own]))
        lines = [] if is_sibling else self.ranked(flow.latest, behind, finding.needed)
        if lines and lines[0].leaves & behind and lines[0].by is not CutBy.FREEZE:
            return self.fault(finding, lines[0], self.cause(lines[0], behind, finding.needed))
        # A stub stands for a part of the graph that this run has not built.
        inner = [n for n in (*nodes, own) if n is not None and not graph.is_leaf(n)]
        if any(STUB_NODE in node.name() or origin_of(node) is None for node in inner):
            return None
        history = self._context.log.known(unused)
        made = origin_of(own) if own else history and history.origin
        begun = min((origin.step for n in inner if (origin := origin_of(n))), default=0)
        is_late = made and made.step > begun and not isinstance(unused, torch.nn.Parameter)
        if made and (is_sibling or is_late):
            reason, site = Unused.SIBLING if is_sibling else Unused.LATE, self._context.site(made)
        elif made and made.stack.cell == self._context.cell:  # so its every use was seen
            reason, site = Unused.APART, finding.backward or finding.needed
        else:
            return None
        if site is None:
            return None
        name = None if reason is Unused.APART else self._context.assigned_name(site)
        name = name or (self._context.live.name(unused) if own is None else None)
        tensor = TensorInfo(name or site.split()[1], shape_of(unused))
        if reason is Unused.APART:
            tensor = replace(tensor, name=name)
        return Fault(replace(finding, written=site, tensor=tensor, cause=UnusedInput(reason)))

"""All that a diagnosis may consult, and the raw facts that it gathers."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ipy_inplace.core.causes import (
    Cause,
    InferenceTensor,
    InferenceUse,
)
from ipy_inplace.core.places import Frame, Site
from ipy_inplace.core.records import Evidence, Finding, Link, TensorInfo
from ipy_inplace.diagnosis import names
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.observe.log import Log, LogEntry, StorageHistory, origin_of
from ipy_inplace.observe.stacks import Stack
from ipy_inplace.observe.tracker import Tracker
from ipy_inplace.source.bytecode import Instruction
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.syntax.variables import assigned_text, is_variable
from ipy_inplace.source.syntax.writes import variable_text, written_expression
from ipy_inplace.torch_api import graph
from ipy_inplace.torch_api.nodes import Node
from ipy_inplace.torch_api.tensors import grad_fn_of, shape_of, storage_of

_MOST_LINKS = 4


@dataclass
class Fault:
    """One pair of a save and a write, with what the wording and the fixes need to know."""

    finding: Finding
    calls_to_show: int = 1
    """For a fault that raises nothing: how many backward calls the run had made when it showed."""
    slot: str | None = None
    is_parameter: bool = False
    outlived_backward: bool = False
    """The same backward call has run before since the save, so the graph is an old one."""
    was_built_again: bool = False
    """The saving line has made another node since the write."""
    carries_gradient: bool = False
    """The value written is part of a graph."""
    holders: dict[str, bool] = field(default_factory=dict)
    """The variables whose graph reaches the node that raised, and whether each is a scalar."""
    is_trained: bool = False
    """A leaf behind the node that raised has been updated since."""
    backward_call: Site | None = None
    """From the log, since a traceback that was caught and raised again has other frames."""
    serves_only_stepped: bool = False
    """Every leaf that needs the stale saves has been stepped since: their gradients are foreign."""
    needless_uses: list[Site] = field(default_factory=list)
    """The operations past which backward reaches only weights that have had their step."""
    carried_uses: list[Site] = field(default_factory=list)
    """The operations of this step that take in a result of an earlier one."""
    resets: list[Site] = field(default_factory=list)
    """The lines that may have reset that result in place."""
    constants: list[Frame] = field(default_factory=list)
    """The expressions whose results, from an earlier step, are only compared with."""
    saves: list[LogEntry] = field(default_factory=list)
    """The entry of each spoiled save. For a refusal, it is the one that made the tensor so."""
    writes: list[LogEntry] = field(default_factory=list)
    """The entries that spoiled them. The fault keeps both, since the log drops old entries."""

    @property
    def write_steps(self) -> set[int]:
        return {write.step for write in self.writes}

    @property
    def cause(self) -> Cause:
        return self.finding.cause

    @cause.setter
    def cause(self, cause: Cause) -> None:
        self.finding = replace(self.finding, cause=cause)

    @property
    def is_complete(self) -> bool:
        """Whether all of its lines are known. A culprit stands in `written` until it is folded."""
        if self.cause.has_no_line:
            return True
        return bool(self.finding.written and (self.finding.saved or not self.cause.has_origin))

    @property
    def is_optimizer_step(self) -> bool:
        """Torch's own, or any update of a parameter by a function called `step`."""
        written = self.finding.written
        functions = [frame.function or "" for frame in (written.stack if written else ())]
        steps = [self.finding.write_operation or "", *(functions if self.is_parameter else ())]
        return any(name.endswith(".step") for name in steps)


class DiagnosisContext:
    """What is known of one run: its log, its sources, and the variables that it left."""

    def __init__(
        self,
        sources: SourceIndex,
        scopes: Iterable[Mapping[str, object]],
        tracker: Tracker | None,
        evidence: Evidence,
        cell: int | None,
        ended_well: bool = True,
    ) -> None:
        self.ended_well = ended_well
        self.sources = sources
        self.live = names.LiveNames(scopes)
        self.tracker = tracker
        self.log = tracker.log if tracker else Log()
        self.evidence = evidence
        self.cell = cell
        self._sites: dict[Stack, Site | None] = {}

    def site(self, event: Any) -> Site | None:
        """Return the site of a log entry, or of a node's origin."""
        return None if event is None else self.site_of_stack(event.stack)

    def site_of_stack(self, stack: Stack | None) -> Site | None:
        if stack is None:
            return None
        if stack not in self._sites:
            self._sites[stack] = self.sources.site(stack.instructions, stack.cell)
        return self._sites[stack]

    def site_in_traceback(self, path: Sequence[Instruction]) -> Site | None:
        callers = self.tracker.stacks.callers if self.tracker else ()
        return self.sources.site([*callers, *path], self.cell)

    def blank_finding(self, failure: Failure) -> Finding:
        """Return a finding with what the traceback alone tells."""
        needed = self.site_in_traceback(failure.raised_at)
        backward = self.site_in_traceback(failure.path[: failure.backward_depth])
        is_apart = failure.call and needed and backward and backward.place != needed.place
        return Finding(
            cause=failure.cause,
            evidence=self.evidence,
            tensor=TensorInfo(None, failure.fields.shape, failure.fields.dtype),
            needed=needed,
            backward=backward if is_apart else None,
        )

    def raising_node(self, failure: Failure) -> Node | None:
        step = self.tracker and self.tracker.anomaly.raising_node
        nodes = failure.nodes if step else ()
        return next((n for n in nodes if getattr(origin_of(n), "step", None) == step), None)

    def backwards_since(self, step: int) -> list[LogEntry]:
        """Return the backward calls after `step`, oldest first; the last is the one under study."""
        calls = (entry for entries in self.log.backwards.values() for entry in entries)
        return sorted((entry for entry in calls if entry.step > step), key=lambda e: e.step)

    def note_old_graph(self, fault: Fault, failure: Failure, node: Node) -> None:
        """Note which variables keep `node` alive, and whether its weights have moved since."""
        scopes = (self.live, *(names.LiveNames([scope]) for scope in failure.own_locals[:3]))
        tensors = {path: tensor for live in scopes for path, tensor in live.tensors}
        roots = {path: root for path, t in tensors.items() if (root := grad_fn_of(t))}
        reaching = graph.leading_to([node], graph.walk(roots.values()))
        fault.holders = {p: not tensors[p].dim() for p, root in roots.items() if root in reaching}
        born = getattr(origin_of(node), "step", 0)
        leaves = graph.leaves(graph.walk([node]))
        fault.is_trained = any(self.is_written_since(leaf, born) for leaf in leaves)

    def is_written_since(self, tensor: torch.Tensor, step: int) -> bool:
        history = self.log.known(tensor)
        return bool(history and history.writes and history.writes[-1].step > step)

    def written_name(self, site: Site | None) -> str | None:
        node = site and self.sources.node(site)
        target = node and written_expression(node)
        if target is None and site and isinstance(node, ast.Call) and node.args:
            layers = [f for f in site.library_frames if (f.function or "").endswith(".forward")]
            is_the_layer = len(layers) == 1 and "inplace" in layers[0].code
            target = node.args[0] if is_the_layer else None
        return variable_text(target)

    def assigned_name(self, frame: Frame) -> str | None:
        node = self.sources.node(frame)
        parent = self.sources.source_of(frame).parent(node) if node else None
        return assigned_text(parent) if getattr(parent, "value", None) is node else None

    def described(
        self, fault: Fault, tensor: torch.Tensor | None, history: StorageHistory | None
    ) -> Fault:
        """Return the fault with its tensor's name, form and links filled in."""
        finding = fault.finding
        storage = history() if history else None if tensor is None else storage_of(tensor)
        path, named = self.live.find(storage, tensor) or (None, None)
        fault.is_parameter = named is not None and named.requires_grad and named.is_leaf
        is_only_read = fault.cause == InferenceTensor(InferenceUse.SAVE)
        spelt = None if is_only_read else self.written_name(finding.written)
        name = (path if fault.is_parameter else spelt or path) or self._inner_name(fault)
        # A layer saves its weight transposed; the user knows it as it is.
        tensor = named if fault.is_parameter or tensor is None else tensor
        info = finding.tensor
        if tensor is not None:
            dtype = str(tensor.dtype).removeprefix("torch.")
            info = TensorInfo(None, shape_of(tensor), dtype, str(tensor.device))
        fault.finding = replace(
            finding,
            tensor=replace(info, name=name),
            storage=history.number if history else None,
            links=self._links(finding, history) if history else (),
        )
        return fault

    def _inner_name(self, fault: Fault) -> str | None:
        """Return a name for a tensor that the user's code never names."""
        finding = fault.finding
        if finding.saved is None:
            return None
        operation = (finding.node or "").rpartition("::")[2].partition("Backward")[0]
        if operation == "CopySlices":
            operation = ""
        is_result = fault.slot is None or fault.slot.startswith("result")
        same_call = finding.written and finding.written.place == finding.saved.place
        assigned = self.assigned_name(finding.saved) if is_result and not same_call else None
        if assigned or not operation:
            return assigned or finding.saved.split()[1]
        return f"{'output' if is_result else 'input'} of {operation}"

    def _links(self, finding: Finding, history: StorageHistory) -> tuple[Link, ...]:
        """Return the views of the storage, and aliases, that the saving or writing lines use."""
        ends = [f for s in (finding.saved, finding.written) if s for f in s.own_frames]
        nodes = [node for frame in ends if (node := self.sources.node(frame))]
        used = {ast.unparse(n) for node in nodes for n in ast.walk(node) if is_variable(n)}
        candidates: dict[object, Link] = {}
        for entry in sorted(history.views.values(), key=lambda entry: entry.step)[-50:]:
            if (site := self.site(entry)) and not site.library_frames:
                base = variable_text(self.sources.node(site))
                candidates[site.place] = Link(site, entry.operation, self.assigned_name(site), base)
        if finding.written and (alias := self._alias(finding.written)):
            candidates.setdefault(alias.site.place, alias)
        taken = {site.place for site in (finding.saved, finding.written) if site}
        links = []
        for link in list(candidates.values())[::-1]:
            is_handed_on = link.site.code.startswith(("return ", "yield "))
            is_used = not used.isdisjoint((link.name or "").split(", "))
            if link.site.place not in taken and (is_used or is_handed_on):
                links.append(link)
                used.add(link.base or "")
        return tuple(links[:_MOST_LINKS][::-1])

    def _alias(self, written: Site) -> Link | None:
        """Return the link `out = x`, where that stands before `out += y`."""
        name, node = self.written_name(written), self.sources.node(written)
        if name is None:
            return None
        source = self.sources.source_of(written)
        bindings = [
            statement
            for statement in source.nodes
            if statement.lineno < written.line and assigned_text(statement) == name
            if source.scope(statement) is source.scope(node)
        ]
        if not bindings or not isinstance(bindings[-1].value, (ast.Name, ast.Attribute)):
            return None
        base = bindings[-1].value
        return Link(self.sources.site_of(source, base), "alias", name, variable_text(base))

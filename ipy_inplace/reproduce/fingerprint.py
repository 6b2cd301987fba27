"""Whether a re-run failed in the way that the original run did. An equal message is not enough."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ipy_inplace.core.outcomes import MatchLevel
from ipy_inplace.diagnosis.failure import Failure
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.torch_api.compiler import is_compiled
from ipy_inplace.torch_api.nodes import SHOWS_SAVES
from ipy_inplace.torch_api.tensors import checksum_of


@dataclass(frozen=True)
class FailureFingerprint:
    """What two failures are compared by. It is plain data."""

    error: tuple[object, ...]
    lines: tuple[tuple[str, int], ...]
    """The user's part of the traceback, innermost first."""
    edges: frozenset[tuple[str, int, str]]
    node: str | None
    sizes: tuple[object, ...]
    checksums: tuple[int | None, ...]
    is_compiled: bool

    @classmethod
    def of(cls, failure: Failure, sources: SourceIndex, during: int | None) -> FailureFingerprint:
        fields, stale = failure.fields, failure.raising_save
        own = [frame for frame in sources.frames(failure.path, during) if not frame.library]
        roots = failure.call.roots if failure.call else ()
        values = [t for t in (stale.tensor, *roots) if isinstance(t, torch.Tensor)]
        values = [] if failure.is_from_compiler else values
        writes = (fields.found or 0) - (fields.expected or 0)
        return cls(
            (failure.cause, fields.dtype, fields.producer),
            tuple((frame.code, frame.line) for frame in own[::-1]),
            frozenset(
                (node.name(), position, child.name())
                for node in failure.nodes
                for position, (child, _) in enumerate(node.next_functions)
                if child is not None
            ),
            stale.node and stale.node.name(),
            (len(failure.nodes), fields.shape, writes),
            tuple(map(checksum_of, values)),
            failure.is_from_compiler or any(map(is_compiled, failure.nodes)),
        )

    def match(self, rerun: FailureFingerprint, stub: str) -> MatchLevel:
        """Return how closely a re-run's failure resembles this one.

        `stub` names the node that stands for a part of the graph that was not re-run.
        """
        if self.is_compiled:  # a re-run does not compile, so its graph has other nodes
            return MatchLevel.ALIKE if self.error[:2] == rerun.error[:2] else MatchLevel.OTHER
        # A step lacks the outer frames.
        same_lines = all(a == b for a, b in zip(self.lines, rerun.lines, strict=False))
        same_node = self.node == rerun.node or not SHOWS_SAVES
        if self.error != rerun.error or not same_node or not same_lines:
            return MatchLevel.OTHER
        real = {edge for edge in rerun.edges if stub not in edge}
        if real != rerun.edges:
            return MatchLevel.ALIKE if real <= self.edges else MatchLevel.OTHER
        if real != self.edges:
            return MatchLevel.OTHER
        if self.sizes != rerun.sizes:
            return MatchLevel.ALIKE
        return (
            MatchLevel.SAME_VALUES if self.checksums == rerun.checksums else MatchLevel.SAME_GRAPH
        )

"""Classify the write to a saved tensor. Every other cause is known from torch's message."""

from __future__ import annotations

import ast

from ipy_inplace.core import causes
from ipy_inplace.core.places import Site
from ipy_inplace.diagnosis.context import Fault
from ipy_inplace.source.index import SourceIndex
from ipy_inplace.source.syntax.writes import operator_symbol, written_expression
from ipy_inplace.torch_api.operations import REFILLS


def cause_of_overwrite(fault: Fault, sources: SourceIndex) -> causes.Cause:
    written, operation = fault.finding.written, fault.finding.write_operation or "?"
    if written is None:
        return causes.UnknownWrite()
    if fault.outlived_backward and fault.is_parameter:
        return causes.OldGraph(fault.was_built_again)
    if fault.is_optimizer_step:
        return causes.OptimizerStep()
    if layer := in_place_layer(written):
        return causes.InPlaceLayer(layer)
    node = sources.node(written)
    if written.library_frames and not (node and written_expression(node)):
        return causes.LibraryWrite(written.stack[-1])
    if isinstance(node, ast.AugAssign):
        return causes.Arithmetic(f"{operator_symbol(node)}=")
    if operation == "__setitem__":
        return causes.IndexAssignment()
    return causes.Refill(operation) if operation in REFILLS else causes.Arithmetic(operation)


def in_place_layer(written: Site | None) -> str | None:
    """Return the class of the layer built with `inplace=True` that did the write."""
    layers = [
        frame.function.removesuffix(".forward")
        for frame in (written.library_frames if written else ())
        if frame.function and frame.function.endswith(".forward") and frame.code
        if frame.file and frame.file.endswith(("activation.py", "dropout.py"))
    ]
    return layers[-1] if layers else None

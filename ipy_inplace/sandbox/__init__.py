"""Run the user's code on a copy of its state, in this process, and leave no trace."""

from ipy_inplace.sandbox.aftercheck import Aftercheck
from ipy_inplace.sandbox.copy.capacity import release_memory
from ipy_inplace.sandbox.copy.tensors import STUB_NODE
from ipy_inplace.sandbox.outcomes import OUT_OF_MEMORY, OutOfTimeError, RefusedError
from ipy_inplace.sandbox.run import OnCopy, Sandbox
from ipy_inplace.sandbox.unwinding import ENTRY, own_frames

__all__ = [
    "ENTRY",
    "OUT_OF_MEMORY",
    "STUB_NODE",
    "Aftercheck",
    "OnCopy",
    "OutOfTimeError",
    "RefusedError",
    "Sandbox",
    "own_frames",
    "release_memory",
]

"""Run the user's code on a copy of its state, in this process, and leave no trace."""

from ipy_inplace.sandbox.capacity import release_memory
from ipy_inplace.sandbox.journal import ABSENT
from ipy_inplace.sandbox.outcomes import Declined, OutOfTime
from ipy_inplace.sandbox.run import Stage, run_on_copy
from ipy_inplace.sandbox.tensors import STUB_NODE

__all__ = ["ABSENT", "STUB_NODE", "Declined", "OutOfTime", "Stage", "release_memory", "run_on_copy"]

"""Run the user's code on a copy of its state, in this process, and leave no trace."""

from ipy_inplace.sandbox.outcomes import OUT_OF_MEMORY, RefusedError
from ipy_inplace.sandbox.run import Sandbox

__all__ = ["OUT_OF_MEMORY", "RefusedError", "Sandbox"]

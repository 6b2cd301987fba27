"""Why a re-run stopped, or had to leave a statement out."""

from __future__ import annotations

import math

from ipy_inplace.core.outcomes import Declined, Raised, Reason, Refusal
from ipy_inplace.display.wording.prose import quoted

_REFUSALS = {
    Refusal.START_PROCESS: "it would start another process",
    Refusal.NETWORK: "it would use the network",
    Refusal.INPUT: "it would ask for input",
    Refusal.WRITE_FILE: "it would write to {name}",
    Refusal.DESCRIPTOR: "it would use a file by its descriptor",
    Refusal.DATABASE: "it would open the database {name}",
    Refusal.OTHER_CALL: "it would call {name}",
    Refusal.IMPORT: "it would import {name}",
    Refusal.NATIVE_CODE: "it would call native code of {name}",
    Refusal.RAW_THREAD: "it would start a thread with `_thread`",
    Refusal.OLD_THREAD: "it would wait for a thread that was started before",
    Refusal.OLD_EVENT_LOOP: "it would schedule work on an event loop that outlives it",
    Refusal.TORCH_SETTING: "it would change a setting of torch for good",
    Refusal.FRONT_END: "it would send a request to the front end",
    Refusal.OTHER_CELL: "it would run another cell or a magic",
    Refusal.CHANGE_IPYTHON: "it would change IPython",
    Refusal.COLLECTIVE: "it would enter a `torch.distributed` collective that the other ranks do "
    "not join",
    Refusal.PROCESS_GROUP: "it would create or destroy a `torch.distributed` process group",
    Refusal.UNCOPIED_LEAF: "its gradient would reach a tensor that could not be copied",
    Refusal.UNCOPIED_SCRIPT: "it would run a scripted module that could not be copied",
    Refusal.COPY_FAILED: "copying {variable} raised {name}",
    Refusal.OUT_OF_MEMORY: "there is not enough free memory for it",
    Refusal.OTHER_RERUN: "another re-run is in progress",
    Refusal.LEFT_OUT_RESULT: "it would use the result of a statement that was left out",
    Refusal.RAISED: "in the re-run it raised {name}",
}
_PLAIN_TYPES = {
    "generator": "a generator",
    "coroutine": "a coroutine",
    "async_generator": "an asynchronous generator",
}


def because(reason: Reason) -> str:
    """Return a clause, such as "it would use the network"."""
    name = quoted(reason.name) if reason.name else "a file"
    variable = quoted(reason.variable) if reason.variable else "the state"
    if reason.refusal is not Refusal.UNCOPIED_OBJECT:
        return _REFUSALS[reason.refusal].format(name=name, variable=variable)
    what = _PLAIN_TYPES.get(reason.name or "", f"an object of type {name}")
    if reason.variable:
        what = f"{what} in {variable}" if reason.is_part else f"{variable}, {what}"
    return f"it would use {what}, which cannot be copied"


def stopped(declined: Declined) -> str:
    """Return the clause "stopped at In[2]:3: it would use the network"."""
    where = f" at {declined.site.label}" if declined.site else ""
    return f"stopped{where}: {because(declined.reason)}"


def more_time(command: str, budget: float) -> str:
    """Return the command with a budget that is well above the one that ran out."""
    return quoted(f"%inplace {command} --budget {math.ceil(4 * budget)}")


def error(raised: Raised) -> str:
    return quoted(f"{raised.name}: {raised.message}"[:160])

"""What `%config InplaceMagics` sets."""

from __future__ import annotations

import math
from typing import Any

from IPython.core.magic import Magics
from traitlets import Bool, Enum, Float, List, TraitError, Unicode, validate


class Settings(Magics):
    """The base of `InplaceMagics`, which gives the settings their name."""

    replay = Bool(True, help="Re-run a failing cell on a copy, without being asked.").tag(
        config=True
    )
    budget = Float(30.0, help="Seconds for the re-run and the fixes together.").tag(config=True)
    fixes = Bool(True, help="Look for fixes, and check them.").tag(config=True)
    guard = Bool(False, help="Stop a step that would read a non-finite gradient.").tag(config=True)
    widget = Enum(
        ["rich", "basic", "off"],
        "rich",
        help="The trace table: rich (anywidget), basic (core ipywidgets only) or off.",
    ).tag(config=True)
    allow = List(Unicode(), help="Packages that a re-run may call for real.").tag(config=True)

    @validate("budget")
    def _valid_budget(self, proposal: Any) -> float:
        if not 0 < proposal["value"] < math.inf:
            raise TraitError("the budget must be a positive number of seconds")
        return proposal["value"]

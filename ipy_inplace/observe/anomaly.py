"""Keep torch's anomaly mode on, while the user's code sees and hears it as the user set it."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Iterator

import torch

from ipy_inplace.core.journal import replaced
from ipy_inplace.torch_api.graph import STALE_PHRASE
from ipy_inplace.torch_api.nodes import unpack_error
from ipy_inplace.torch_api.tensors import unobserved

_HINT = " Hint: "


class HiddenAnomalyMode:
    """Anomaly mode notes where each node is made. This hides its warnings and its NaN check."""

    def __init__(self) -> None:
        self.raising_node: int | None = None
        """The origin step of the node in which the latest backward failed."""
        self._wanted = (False, True)
        self._set = torch.set_anomaly_enabled

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        self._set = torch.set_anomaly_enabled
        self._want(torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled())
        try:
            with (
                # Lightning's `fit`, for one, switches it off.
                replaced(torch, "set_anomaly_enabled", self._want),
                replaced(torch, "is_anomaly_enabled", lambda: self._wanted[0]),
                replaced(torch, "is_anomaly_check_nan_enabled", lambda: self._wanted[1]),
            ):
                yield
        finally:
            self._set(*self._wanted)

    def _want(self, enabled: bool, check_nan: bool = True) -> None:
        self._wanted = enabled, check_nan
        self._set(True, enabled and check_nan)

    @property
    def is_wanted(self) -> bool:
        """Whether the user has anomaly mode on."""
        return self._wanted[0]

    def pause(self) -> None:
        """Leave it as the user set it, until `resume`."""
        self._set(*self._wanted)

    def resume(self) -> None:
        self._want(*self._wanted)

    def listen(self) -> object:
        """Catch the warning of a failing backward, until `stop_listening`."""
        self.raising_node = None
        # Not catch_warnings, which is not thread-safe and makes old warnings show again.
        entry = ("ignore", self, UserWarning, None, 0)
        warnings.filters.insert(0, entry)  # type: ignore[attr-defined]
        return entry

    def stop_listening(self, entry: object) -> None:
        with contextlib.suppress(ValueError):
            warnings.filters.remove(entry)  # type: ignore[attr-defined]

    def match(self, message: str) -> bool:
        """Stands in for the regular expression of a warnings filter."""
        if not message.startswith(("Error detected in", "\n\nPrevious calculation")):
            return False
        if self.raising_node is None and (number := re.search(r"\(node (\d+)\)", message)):
            self.raising_node = int(number[1])
        return not self._wanted[0]

    def restore_hint(self, error: RuntimeError) -> None:
        """Anomaly mode's hint points at the warning that we hid."""
        message = str(error)
        if not self._wanted[0] and STALE_PHRASE in message and _HINT in message:
            self._set(False, False)
            try:
                error.args = (message.partition(_HINT)[0] + _HINT + _plain_hint(),)
            finally:
                self._set(True, False)


@functools.cache
def _plain_hint() -> str:
    with unobserved(), torch.enable_grad():
        result = torch.ones(1, requires_grad=True).exp()
        node = result.grad_fn
        result.add_(1)
        return (unpack_error(node, "result") or "").partition(_HINT)[2]

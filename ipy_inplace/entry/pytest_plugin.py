"""`pytest --inplace`. Without one of its flags this does nothing, and imports no torch."""

from __future__ import annotations

import warnings
from collections.abc import Generator

import pytest

from ipy_inplace.entry.watch import Options, Watch


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--inplace",
        action="store_true",
        help="track each test, and add the lines behind an in-place fault to its failure",
    )
    parser.addoption(
        "--inplace-gradients",
        action="store_true",
        help="as --inplace, with all the checks of %%%%gradcheck",
    )


def pytest_configure(config: pytest.Config) -> None:
    gradients = config.getoption("inplace_gradients")
    if gradients or config.getoption("inplace"):
        config.pluginmanager.register(_TrackEachTest(gradients), "ipy_inplace-tracking")


class _TrackEachTest:
    def __init__(self, gradients: bool) -> None:
        self._options = Options(gradients=gradients)

    # The older form of a wrapper, since the plugin is loaded by any pytest that it is found by.
    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, None]:
        module = getattr(item, "module", None)
        watch = Watch(self._options, vars(module) if module else {})
        watch.__enter__()
        outcome = yield
        kind, error, traceback = getattr(outcome, "excinfo", None) or (None, None, None)
        # A `unittest.TestCase` raises nothing here: pytest keeps its errors for later.
        if error is None and (kept := getattr(item, "_excinfo", None)):
            kind, error, traceback = kept[0].type, kept[0].value, kept[0].tb
        watch.__exit__(kind, error, traceback)  # which attaches the report to the error
        if error is None and watch.report and watch.report.findings:
            warnings.warn_explicit(f"\n{watch.report}", RuntimeWarning, str(item.path), 0)

"""Stop in the middle of a diagnosis, and requests that are no cells."""

import _thread
import signal

import pytest
from journeys import quick_reports  # noqa: F401

FAULT = "w = torch.randn(3, requires_grad=True)\ny = w.exp()\ny += 1\ny.sum().backward()"


@pytest.fixture
def stoppable():
    """A test run in the background starts with interrupts ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize(
    ("during", "is_named"),
    [
        ("ipy_inplace.investigation.investigate.diagnose", False),
        ("ipy_inplace.fixes.search.Search.run", True),
        ("ipy_inplace.entry.ipython.reporter.Reporter.new_output", False),
    ],
)
def test_stop_shows_what_was_found_and_how_to_go_on(
    shell, monkeypatch, stoppable, during, is_named
):
    from pkgutil import resolve_name

    original = resolve_name(during)

    def pressed_three_times(*args, **kwargs):
        monkeypatch.setattr(during, original)
        try:
            _thread.interrupt_main()
        finally:
            _thread.interrupt_main()
            _thread.interrupt_main()
        return original(*args, **kwargs)

    monkeypatch.setattr(during, pressed_three_times)
    assert "inplace operation" in str(shell.run(FAULT).error_in_exec)
    assert "Stopped early. `%inplace replay`" in shell.printed
    assert (shell.finding.tensor.name, bool(shell.finding.written)) == ("y", is_named)
    shell.run("%inplace replay")
    assert (shell.report.fixes[0].verdict, shell.report.stopped) == ("verified", False)


def test_hidden_requests_are_no_cells(kernel):
    def hidden(code):
        list(kernel.replies(kernel.send(code, store_history=False)))

    kernel.ok("%inplace off")
    failed = kernel.run(FAULT)
    hidden("names = [name for name in dir() if w is not None]")
    hidden("1 / 0")
    runs = "get_ipython().magics_manager.registry['InplaceMagics'].handler.history.runs"
    assert kernel.value(f"{runs}[-1].source.text") == FAULT
    kernel.ok("%inplace replay")
    assert kernel.report()["findings"][0]["written"]["cell"] == failed.number

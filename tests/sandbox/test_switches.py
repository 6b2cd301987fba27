"""A re-run leaves the process as it is, whichever way the code takes to change it."""

import mimetypes
import mmap
import os
import sys
import threading

import pytest
import torch
from sandbox_notebook import Notebook, refused

FAULT = "p = w.sigmoid()\np *= 2\np.sum().backward()"
SETUP = """
import calendar, csv, decimal, locale, logging, os, shutil, socket, sys, tracemalloc
from mimetypes import add_type as announce, guess_type
w = torch.randn(4, requires_grad=True)
def later():
    sys.set_int_max_str_digits(999)
"""
# A change, and an expression that shows it.
SWITCHES = [
    ("decimal.getcontext().prec = 4", "decimal.getcontext().prec"),
    ("decimal.DefaultContext.prec = 4", "decimal.DefaultContext.prec"),
    ("old = os.umask(0o77)", "[(mask, os.umask(mask))[0] for mask in [os.umask(0)]]"),
    ("socket.setdefaulttimeout(3)", "socket.getdefaulttimeout()"),
    ("print(csv.field_size_limit(10))", "csv.field_size_limit()"),
    ("tracemalloc.start()", "tracemalloc.is_tracing()"),
    ("sys.modules['made_up_name'] = sys", "'made_up_name' in sys.modules"),
    ("later()", "sys.get_int_max_str_digits()"),
    ("announce('a/b', '.zzq')", "guess_type('a.zzq')"),
    ("calendar.setfirstweekday(3)", "calendar.firstweekday()"),
    ("logging.addLevelName(15, 'CHATTY')", "logging.getLevelName(15)"),
    ("shutil.register_archive_format('x', print)", "shutil.get_archive_formats()"),
    ("torch.backends.cuda.enable_flash_sdp(False)", "torch.backends.cuda.flash_sdp_enabled()"),
    (
        "torch.distributions.Distribution.set_default_validate_args(False)",
        "torch.distributions.Distribution._validate_args",
    ),
]


@pytest.mark.parametrize("head", ["if True:", "for _ in range(2):"])
def test_lines_that_the_failure_cut_off_change_nothing(shell, head):
    shell.run(SETUP)
    before = [eval(shown, shell.variables) for _, shown in SWITCHES]
    shell.run("\n    ".join([head, *FAULT.splitlines(), *(change for change, _ in SWITCHES)]))
    assert [eval(shown, shell.variables) for _, shown in SWITCHES] == before
    assert shell.report.fixes[0].verdict == "verified"


def test_a_switch_before_the_failure_is_not_thrown_again(shell):
    shell.run(SETUP, "%inplace off", f"calendar.setfirstweekday(3)\n{FAULT}")
    shell.variables["calendar"].setfirstweekday(0)
    shell.run("%inplace replay")
    assert shell.variables["calendar"].firstweekday() == 0
    assert "Left out In[4]:1: it would call `calendar.setfirstweekday`." in shell.report.notes


@pytest.mark.parametrize("context", ["decimal.DefaultContext", "context"])
def test_an_assignment_to_an_object_of_the_standard_library_is_put_back(context):
    notebook = Notebook("import decimal; context = decimal.DefaultContext; before = context.prec")
    notebook.rerun(f"{context}.prec -= 1")
    assert notebook["context.prec == before"]


def test_a_library_throws_no_switch():
    scope = {"__name__": "made_up", "mimetypes": mimetypes}
    code = "def start(): mimetypes.add_type('a/b', '.zzr')"
    exec(compile(code, f"{os.sep}site-packages{os.sep}made_up.py", "exec"), scope)
    notebook = Notebook()
    notebook.namespace["start"] = scope["start"]
    with refused("mimetypes.add_type"):
        notebook.rerun("start()")
    assert mimetypes.guess_type("a.zzr") == (None, None)


@pytest.mark.parametrize("modules", ["sys.modules", "modules", "__import__('sys').modules"])
def test_a_module_from_the_table_of_modules_is_guarded(made_up_packages, modules, tmp_path):
    notebook = Notebook("from sys import modules", f"path = {str(tmp_path / 'ink')!r}")
    assert notebook.rerun("", f"('inkwell' in {modules}, {modules}['os'] is os)") == (True, True)
    for module in ("['inkwell._native']", ".get('inkwell')._native"):
        with refused("native code of `inkwell`"):
            notebook.rerun(f"{modules}{module}.append(path)")
    assert not (tmp_path / "ink").exists()


@pytest.mark.parametrize("name", ["inner", "wrapper", "decorate_context"])
def test_a_variable_with_the_name_of_a_decorators_wrapper_switches_nothing(name):
    notebook = Notebook(
        f"w = torch.ones(1, requires_grad=True); {name} = torch.optim.SGD([w], lr=1)",
        "@torch.no_grad()\ndef halve(): w.div_(2)",
    )
    cell = f"{name}.zero_grad(); w.sum().backward(); halve(); {name}.step()"
    assert notebook.rerun(cell, "w.item()") == -0.5


def test_the_locale_is_put_back():
    notebook = Notebook("import locale; before = locale.setlocale(locale.LC_ALL)")
    notebook.rerun("locale.setlocale(locale.LC_ALL, 'C')")
    assert notebook["locale.setlocale(locale.LC_ALL) == before"]


def test_an_older_descriptor_is_mapped_only_for_reading(tmp_path):
    (path := tmp_path / "counter").write_bytes(b"a")
    notebook = Notebook(f"import mmap; fd = os.open({str(path)!r}, os.O_RDWR)")
    assert notebook.rerun("", f"mmap.mmap(fd, 0, access={mmap.ACCESS_READ})[:]") == b"a"
    for cell in ("mmap.mmap(fd, 0)[0] = 1", "open(fd, 'rb').close()"):
        with refused("descriptor"):
            notebook.rerun(cell)
    os.close(notebook["fd"])
    assert path.read_bytes() == b"a"


FILTERS = {
    "closure": """
        def make():
            seen = []
            return (lambda record: seen.append(1)), seen
        it, seen = make()
    """,
    "default": "seen = []; it = lambda record, log=seen: log.append(1)",
}


@pytest.mark.parametrize("code", FILTERS.values(), ids=FILTERS)
def test_a_function_that_only_the_standard_library_holds_works_on_copies(code):
    notebook = Notebook("import logging; log = logging.Logger('a')", code, "log.addFilter(it)")
    notebook.rerun("log.error('a'); log.error('b')")
    assert notebook["seen"] == []


def test_a_method_that_only_the_standard_library_holds_is_refused():
    notebook = Notebook(
        "import logging; log = logging.Logger('a')",
        "class Count:\n n = 0\n def filter(self, record): self.n += 1",
        "count = Count(); log.addFilter(count)",
    )
    with refused("`Count`"):
        notebook.rerun("log.error('a')")
    assert notebook["count.n"] == 0


def test_a_class_that_the_rerun_defines_again_is_not_taken_for_the_real_one():
    notebook = Notebook(
        "def make():\n class A:\n  def f(self): return 1\n return A()", "a = make()"
    )
    assert notebook.rerun("", "make().f()") == 1


def test_an_operator_runs_unless_its_native_code_is_unknown(monkeypatch):
    @torch.library.custom_op("made_up::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    notebook = Notebook()
    assert notebook.rerun("", "torch.ops.made_up.twice(torch.ones(())).item()") == 2
    assert notebook.rerun("", "torch.ops.aten.neg(torch.ones(())).item()") == -1
    told = "CPU: registered at /build/csrc/writer.cpp:7 :: (none)"
    monkeypatch.setattr(torch._C, "_dispatch_dump", lambda name: told)
    torch.library.custom_op("made_up::native", twice._init_fn, mutates_args=())
    notebook.run(
        "f = torch.ops.made_up.native\ntraced = torch.jit.trace(lambda x: f(x), torch.ones(()))"
    )
    for call in ("f(torch.ones(())).item()", "traced(torch.ones(())).item()"):
        with refused("native code of `made_up`"):
            notebook.rerun(call)
    assert notebook.rerun("", call, allowed=["made_up"]) == 2


def test_a_setting_that_a_librarys_thread_changes_meanwhile_stays(monkeypatch):
    scope = {"__name__": "made_up", "os": os}
    code = "def work(go):\n go.acquire()\n os.environ['SET_MEANWHILE'] = '1'"
    exec(compile(code, f"{os.sep}site-packages{os.sep}made_up.py", "exec"), scope)
    monkeypatch.setenv("SET_MEANWHILE", "0")
    (go := threading.Lock()).acquire()
    (thread := threading.Thread(target=scope["work"], args=[go])).start()
    until = "end = time.monotonic() + 1.5\nwhile time.monotonic() < end: pass"
    Notebook().rerun(until, on_progress=lambda _: go.locked() and go.release())
    go.locked() and go.release()
    thread.join()
    assert os.environ["SET_MEANWHILE"] == "1"


@pytest.mark.parametrize("follows_frames", [True, False])
def test_another_thread_keeps_its_debugger(follows_frames):
    is_waiting, go, found = threading.Event(), threading.Event(), []

    def debugger(frame, event, argument):
        return debugger if follows_frames else None

    def wait():
        is_waiting.set()
        go.wait()
        found.extend([(lambda: sys.gettrace())(), sys._getframe().f_trace])

    (thread := threading.Thread(target=lambda: (sys.settrace(debugger), wait()))).start()
    is_waiting.wait()
    for _ in range(2):
        Notebook().rerun("")
    go.set()
    thread.join()
    assert found == [debugger, debugger if follows_frames else None]


def test_the_check_afterwards_covers_buffers():
    notebook = Notebook("norm = nn.BatchNorm1d(2)")
    notebook.rerun("")
    notebook["norm"].running_mean.add_(1)
    changed = notebook._sandbox.aftercheck.changed_tensors()
    assert [id(tensor) for tensor in changed] == [id(notebook["norm"].running_mean)]


def test_without_replay_no_code_of_the_users_runs_again(shell):
    shell.run(
        "%config InplaceMagics.replay = False",
        """
        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, gradient: gradient * 3)
        """,
        "%%gradcheck\nTwice.apply(torch.ones(2, requires_grad=True)).sum().backward()",
    )
    assert not shell.report.findings
    assert "`Twice`, since nothing was re-run." in shell.report.all_clear


def test_the_table_of_modules_keeps_its_entries():
    cell = "sys.modules['made_up_name'] = os"
    assert Notebook().rerun(cell, "sys.modules['made_up_name'].sep") == os.sep
    assert "made_up_name" not in sys.modules

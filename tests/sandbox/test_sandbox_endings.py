import _thread
import asyncio
import os
import random
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sandbox_notebook import Notebook, refused

from ipy_inplace.core import journal
from ipy_inplace.sandbox.outcomes import OutOfTimeError
from ipy_inplace.sandbox.run import Sandbox

RETRY = "while True:\n try:\n  a.append(1); {}\n except:\n  continue"
ENDLESS = {
    "loop": "while True: a.append(1)",
    "sleep": "threading.Thread(target=time.sleep, args=[600]).start(); time.sleep(600)",
    "bare except": RETRY.format("time.sleep(600)"),
    "nested": "def f():\n while True:\n  try: time.sleep(9)\n  except: pass\n"
    + RETRY.format("f()"),
    "suppress": "from contextlib import *\nwhile 1:\n with suppress(BaseException): time.sleep(9)",
    "wrapped": "try:\n while True: pass\nexcept BaseException as e: raise ValueError from e",
    "in a handler": "try:\n while True: pass\nexcept:\n while True: pass",
}


@pytest.fixture(autouse=True)
def interruptible():
    """A process that a script starts in the background ignores interrupts."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("cell", ENDLESS.values(), ids=ENDLESS)
def test_the_deadline_ends_any_loop(cell):
    notebook, tracer = Notebook("a = []"), sys.gettrace()
    with pytest.raises(OutOfTimeError):
        notebook.rerun(cell, seconds=0.2)
    assert (notebook["a"], sys.gettrace()) == ([], tracer)


def test_the_trace_function_outlives_being_set_again():
    """Python 3.11 would call the freed one if a finalizer did that just before a call."""
    tracers = []
    notebook = Notebook("import weakref")
    for _ in range(2):
        tracers.append(notebook.rerun("", "weakref.ref(sys.gettrace())"))
    assert tracers[0]() is tracers[1]() is not None


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
def test_the_deadline_ends_a_wait():
    with pytest.raises(OutOfTimeError):
        Notebook().rerun("lock = threading.Lock(); lock.acquire(); lock.acquire()", seconds=0.2)


def test_waiting_for_an_older_thread_is_refused():
    with refused("wait for a thread"):
        Notebook("done = threading.Event()").rerun("done.wait()")


def test_the_deadline_holds_off_the_main_thread():
    notebook = Notebook("a = []")
    with ThreadPoolExecutor() as pool, pytest.raises(OutOfTimeError):
        pool.submit(notebook.rerun, ENDLESS["bare except"], seconds=0.2).result()
    assert notebook["a"] == []


def test_the_deadline_does_not_fire_between_attempts():
    reached = []

    def job(stage):
        until = time.monotonic() + 0.7
        while time.monotonic() < until:
            pass
        reached.append("between")
        stage.attempt(lambda: reached.append("inside"))

    with pytest.raises(OutOfTimeError):
        Sandbox({}).run(job, seconds=0.5)
    assert reached == ["between"]


def test_stop_ends_one_attempt_and_lets_it_clean_up():
    notebook = Notebook("a = []; w = torch.ones(1, requires_grad=True)")

    def job(stage):
        notebook["w"].register_hook(lambda gradient: stage.control.stop())
        cell = "with torch.no_grad():\n while True:\n  try: loss.backward()\n  except: pass"
        notebook.run("loss = w.sum()")
        first = stage.attempt(lambda: exec(cell, notebook.namespace))
        return first, torch.is_grad_enabled(), type(stage.attempt(sys.exit))

    outcome = Sandbox(notebook.namespace).run(job, seconds=60)
    assert outcome == (None, True, SystemExit)


def test_an_interrupt_is_not_swallowed():
    notebook = Notebook("import _thread; a = []")
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        notebook.rerun(RETRY.format("_thread.interrupt_main()"))
    assert (notebook["a"], signal.getsignal(signal.SIGINT)) == ([], handler)


@pytest.mark.parametrize("method", ["on_undo", "undo"])
def test_an_interrupt_while_swapping_or_restoring_waits(monkeypatch, method):
    notebook, original = Notebook("a = []"), getattr(journal.Journal, method)
    before = dict(notebook.namespace), open, os.stat

    def interrupted(*args):
        _thread.interrupt_main()
        return original(*args)

    monkeypatch.setattr(journal.Journal, method, interrupted)
    with pytest.raises(KeyboardInterrupt):
        notebook.rerun("a.append(1)")
    assert (notebook.namespace, open, os.stat) == before
    assert notebook["a"] == []


def test_progress_is_reported_and_not_muted(capsys):
    reported = threading.Event()

    def on_progress(elapsed):
        print(elapsed >= 1)
        reported.set()

    def job(stage):
        while not reported.is_set():
            pass

    Sandbox({}).run(job, seconds=60, on_progress=on_progress)
    assert capsys.readouterr().out.startswith("True\n")


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("import subprocess; subprocess.run([sys.executable, '-V'])", "process"),
        ("os.system('echo')", "process"),
        ("import multiprocessing as m; m.get_context('spawn').Process().start()", "process"),
        ("input()", "input"),
        ("import getpass; getpass.getpass()", "input"),
        ("breakpoint()", "input"),
    ],
)
def test_outside_effects_decline(cell, words):
    with refused(words) as declined:
        Notebook("a = []").rerun(RETRY.format(cell))
    assert declined.value.stack[0][0].co_name != "attempt"


def test_nothing_is_sent_on_a_socket():
    ours, theirs = socket.socketpair()
    with ours, theirs, socket.create_server(("127.0.0.1", 0)) as server:
        notebook = Notebook(f"import socket; address = {server.getsockname()}")
        notebook.namespace["held"] = ours
        for cell in ("held.sendall(b'x')", "socket.socket().connect(address)"):
            with refused(r"network|socket"):
                notebook.rerun(cell)
        for end, receive in ((theirs, lambda: theirs.recv(1)), (server, server.accept)):
            end.setblocking(False)
            with pytest.raises(BlockingIOError):
                receive()


def test_a_new_event_loop_runs_and_an_older_one_takes_no_work(monkeypatch):
    monkeypatch.setattr(asyncio, "older", asyncio.new_event_loop(), raising=False)
    notebook = Notebook("import asyncio")
    assert notebook.rerun("", "asyncio.run(asyncio.to_thread(lambda: 1))") == 1
    with refused("event loop"):
        notebook.rerun("asyncio.older.call_soon(print)")
    asyncio.older.close()


@pytest.mark.parametrize("body", ["time.sleep(600)", "queue.Queue().get()", "pass", "print(1)"])
def test_threads_end_with_the_run(body, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    notebook, before = Notebook("import queue; a = []"), set(threading.enumerate())
    notebook.rerun(
        f"""
        def work():
            while True:
                try: a.append(1); {body}
                except: pass
        threading.Thread(target=work).start()
        while not a: time.sleep(0.01)
        """
    )
    assert set(threading.enumerate()) <= before
    assert (notebook["a"], os.listdir(), capsys.readouterr().out) == ([], [], "")


def test_a_thread_that_wakes_after_the_run_does_nothing(monkeypatch):
    gate = threading.Lock()
    gate.acquire()
    monkeypatch.setattr(threading, "gate", gate, raising=False)
    notebook = Notebook("a = []")
    thread = notebook.rerun(
        """
        def work():
            try: a.append(1); threading.gate.acquire()
            finally: a.append(2)
        thread = threading.Thread(target=work); thread.start()
        while not a: time.sleep(0.01)
        """,
        "thread",
    )
    gate.release()
    thread.join()
    assert notebook["a"] == []


def test_a_refusal_on_a_worker_ends_the_run_and_spares_the_pool():
    notebook = Notebook(
        "from concurrent.futures import ThreadPoolExecutor as P; pool = P(1); pool.submit(int)"
    )
    assert notebook.rerun("with pool: n = pool.submit(int, '1').result()", "n") == 1
    with refused("input"):
        notebook.rerun("pool.submit(lambda: input()); time.sleep(600)")
    assert notebook["pool.submit(int, '2').result(), pool.shutdown()"] == (2, None)


def test_a_pool_that_a_library_keeps_is_guarded_and_still_works(monkeypatch):
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(threading, "pool", pool, raising=False)
        for _ in range(2):
            with refused("input"):
                Notebook().rerun("threading.pool.submit(lambda: input()).result()")
            assert pool.submit(int, "1").result() == 1


@pytest.mark.parametrize("pause", ["time.sleep(0.001)", "pass"], ids=["polling", "busy"])
def test_other_threads_never_see_a_copy_and_lose_nothing(pause):
    notebook = Notebook(
        f"""
        data, seen, count, total, running = [0], set(), 0, [0], True
        def monitor():
            global count
            while running:
                seen.add((id(data), len(data))); count += 1; total[0] += 1
                {pause}
        thread = threading.Thread(target=monitor); thread.start()
        """
    )
    try:
        for _ in range(3):
            cell = "data.append(1); count = -9; monitor\nfor _ in range(50_000): pass"
            assert notebook.rerun(cell, "len(data), count") == (2, -9)
        assert notebook["thread.is_alive()"]
    finally:
        notebook.run("running = False; thread.join()")
    assert notebook["seen"] == {(id(notebook["data"]), 1)}
    assert notebook["count"] == notebook["total[0]"] > 0


def test_a_result_that_arrives_during_the_rerun_is_stored_for_real(monkeypatch):
    gate = threading.Lock()
    gate.acquire()
    monkeypatch.setattr(threading, "gate", gate, raising=False)
    notebook = Notebook(
        """
        def fetch():
            global result
            result = threading.gate.acquire()
        thread = threading.Thread(target=fetch); thread.start(); time.sleep(0.05)
        """
    )
    cell = "threading.gate.release()\nwhile not threading.gate.locked(): pass"
    assert notebook.rerun(cell + "\nfor _ in range(50_000): pass", "'thread' in globals()")
    notebook.run("thread.join()")
    assert notebook["result"] is True


def interrupt_after(gate, delay):
    with gate:
        time.sleep(delay)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


@pytest.mark.skipif(os.name == "nt", reason="needs signals")
@pytest.mark.slow
def test_an_interrupt_at_a_random_moment_restores_everything(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notebook = Notebook("a = []; model = nn.Linear(2, 2)")
    cell = """
    for _ in range(3):
        try:
            with torch.autocast('cpu'):
                a.append(model(torch.rand(2)).sum().backward()); os.environ['INTERRUPTED'] = '1'
            threading.Thread(target=time.sleep, args=[9]).start()
        except:
            a.append(0)
    """
    shown = """(len(a), model.weight.grad, os.listdir(), dict(os.environ), open, os.stat,
        torch.get_rng_state().tolist(), torch.is_autocast_enabled('cpu'), sys.gettrace(),
        torch.is_grad_enabled(), threading.active_count(), [*map(id, globals().values())])"""
    before, start = notebook[shown], time.monotonic()
    notebook.rerun(cell)
    duration, moments = time.monotonic() - start, random.Random(0)
    delivered = 0
    for _ in range(50):
        delay, gate = moments.uniform(0, duration), threading.Lock()
        gate.acquire()
        timer = threading.Thread(target=interrupt_after, args=(gate, delay))
        timer.start()
        try:
            gate.release()
            notebook.rerun(cell)
            timer.join()
            time.sleep(1)
        except KeyboardInterrupt:
            delivered += 1
        timer.join()
        assert notebook[shown] == before
    assert delivered >= 47  # Python itself drops an interrupt that lands in a finalizer


def test_no_exception_stays_marked_as_being_handled():
    with pytest.raises(OutOfTimeError):
        Notebook("a = []").rerun(ENDLESS["bare except"], seconds=0.2)
    assert sys.exception() is None


def test_a_thread_runs_on_beside_a_tracer_after_it_was_held():
    """On Python 3.12, a frame that was left stepping by instructions would crash the process."""
    notebook = Notebook(
        """
        import threading, time
        ticks, running = [], True
        def tick():
            while running:
                ticks.append(time.sleep(0.001))
        thread = threading.Thread(target=tick)
        thread.start()
        """
    )
    before = sys.gettrace()
    try:
        notebook.rerun("x = 1", "x")
        sys.settrace(lambda *_: None)
        notebook.run("seen = len(ticks)\nwhile len(ticks) < seen + 5: time.sleep(0.001)")
    finally:
        sys.settrace(before)
        notebook.run("running = False; thread.join()")
    assert notebook["len(ticks) >= seen + 5"]


def test_the_deadline_ends_a_library_that_swallows_everything():
    scope = {"__name__": "made_up"}
    code = "def retry():\n while True:\n  try: sum(range(10**5))\n  except BaseException: pass"
    exec(compile(code, f"{os.sep}site-packages{os.sep}made_up.py", "exec"), scope)
    notebook = Notebook()
    notebook.namespace["retry"] = scope["retry"]
    with pytest.raises(OutOfTimeError):
        notebook.rerun("retry()", seconds=0.5)


def test_a_thread_pool_that_the_rerun_made_ends_with_it():
    notebook, before = (
        Notebook("from multiprocessing.pool import ThreadPool"),
        threading.enumerate(),
    )
    assert notebook.rerun("pool = ThreadPool(2)", "pool.map(abs, [-1])") == [1]
    assert set(threading.enumerate()) <= set(before)


def test_waiting_for_another_threads_import_is_refused(tmp_path, monkeypatch):
    (tmp_path / "slow_module.py").write_text("import sys\nsys.began.set()\nsys.go.wait()")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("began", "go"):
        monkeypatch.setattr(sys, name, threading.Event(), raising=False)
    (thread := threading.Thread(target=__import__, args=["slow_module"])).start()
    sys.began.wait()
    try:
        with refused("wait for a thread"):
            Notebook().rerun("import slow_module")
    finally:
        sys.go.set()
        thread.join()
    assert sys.modules.pop("slow_module")

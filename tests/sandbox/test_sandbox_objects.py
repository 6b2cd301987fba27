import gc
import sys
import weakref

import pytest
from sandbox_notebook import Notebook

from ipy_inplace.core.journal import ABSENT
from ipy_inplace.display.wording.endings import because
from ipy_inplace.sandbox.outcomes import RefusedError
from ipy_inplace.sandbox.run import Sandbox

# A setup, a change, and an expression that shows the change.
STATES = {
    "list": ("a = [1, [2]]", "a[1].append(3)", "repr(a)"),
    "alias": ("a = []; b = {'a': a}", "a.append(1)", "repr(b)"),
    "cycle in a tuple": ("a = ([],); a[0].append(a)", "a[0].append(1)", "len(a[0][0][0])"),
    "bound native method": ("a = []; add = a.append", "add(1)", "len(a)"),
    "dict view": ("d = {}; keys = d.keys()", "d[1] = 2", "list(keys)"),
    "deque": ("import collections; d = collections.deque([1, 2], 2)", "d.append(3)", "list(d)"),
    "defaultdict": ("import collections; d = collections.defaultdict(list)", "d[1]", "dict(d)"),
    "namedtuple": (
        "import collections; p = collections.namedtuple('P', 'a')([])",
        "p.a.append(1)",
        "repr(p)",
    ),
    "namespace": ("import types; n = types.SimpleNamespace(a=[])", "n.a.append(1)", "repr(n)"),
    "attribute dict": (
        "class D(dict):\n def __init__(self): self.__dict__ = self\nd = D(); d.a = 1",
        "d.a += 1",
        "d['a']",
    ),
    "slots": (
        "import dataclasses\n@dataclasses.dataclass(slots=True)\nclass S: n: int = 0\ns = S()",
        "s.n += 1",
        "s.n",
    ),
    "frozen key": (
        "import dataclasses\n@dataclasses.dataclass(frozen=True)\nclass K: n: int\nd = {K(1): 0}",
        "d[K(1)] += 1",
        "list(d.values())",
    ),
    "enum": (
        "import enum\nclass E(enum.Enum): A = 1\nd = {E.A: 0}",
        "d[E(1)] += 1",
        "d[E.A]",
    ),
    "enum member": ("import enum\nclass E(enum.Enum): A = 1\nE.A.n = 0", "E(1).n += 1", "E.A.n"),
    "context variable": (
        "import contextvars; v = contextvars.ContextVar('v', default=0)",
        "v.set(v.get() + 1)",
        "v.get()",
    ),
    "long chain": (
        "class N: pass\nhead = last = N()\nfor _ in range(999): last.next = last = N()\nlast.n = 0",
        "head; last.n += 1",
        "last.n",
    ),
    "list iterator": ("it = iter([1, 2, 3]); next(it)", "next(it)", "it.__length_hint__()"),
    "counter": ("import itertools; c = itertools.count(5)", "next(c)", "repr(c)"),
    "closure": (
        "def make(n=0):\n def up():\n  nonlocal n; n += 1\n return up, lambda: n\nup, get = make()",
        "up()",
        "get()",
    ),
    "default": ("def f(seen=[]): seen.append(1)", "f()", "len(f.__defaults__[0])"),
    "function attribute": ("def f(): f.calls += 1\nf.calls = 0", "f()", "f.calls"),
    "global of a function": ("n = []\ndef f(): n.append(1)\ndef g(): return len(n)", "f()", "g()"),
    "class attribute": ("class A: seen = []\nclass B(A): pass", "B.seen.append(1)", "len(B.seen)"),
    "new class attribute": ("class A: pass\na = A()", "type(a).n = 1", "hasattr(a, 'n')"),
    "decorated": (
        "@torch.no_grad()\ndef f(seen=[]): seen.append(1); return len(seen)",
        "f()",
        "f.__wrapped__.__defaults__[0][:]",
    ),
    "partial": (
        "import functools; a = []; f = functools.partial(list.append, a)",
        "f(1)",
        "len(a)",
    ),
    "lru_cache": (
        "import functools\n@functools.lru_cache\ndef f(n): return n",
        "f(1)",
        "f.cache_info().misses",
    ),
    "weak reference": (
        "import weakref\nclass A: n = 0\na = A(); r = weakref.ref(a); p = weakref.proxy(a)",
        "r().n += 1; p.n += 1",
        "a.n",
    ),
    "lock": ("lock = threading.Lock()", "lock.acquire()", "lock.locked()"),
    "queue": ("import queue; q = queue.Queue(); q.put(1)", "q.put(q.get() + 1)", "list(q.queue)"),
    "shared value": (
        "import multiprocessing; v = multiprocessing.Value('i', 0)",
        "with v.get_lock(): v.value += 1",
        "v.value",
    ),
    "image": (
        "import PIL.Image; image = PIL.Image.new('L', (1, 1))",
        "image.putpixel((0, 0), 9)",
        "image.tobytes()",
    ),
    "parametrization": (
        "layer = nn.utils.parametrizations.weight_norm(nn.Linear(1, 1))",
        "nn.utils.parametrize.remove_parametrizations(layer, 'weight')",
        "hasattr(type(layer), 'weight')",
    ),
    "text buffer": ("import io; s = io.StringIO()", "s.write('a')", "s.getvalue()"),
    "random.Random": ("import random; r = random.Random(0)", "r.random()", "r.getstate()"),
    "NumPy generator": ("r = np.random.default_rng(0)", "r.random()", "r.bit_generator.state"),
    "torch generator": (
        "g = torch.Generator().manual_seed(1)",
        "torch.rand(1, generator=g)",
        "g.get_state().tolist()",
    ),
    "object array": ("a = np.empty(1, object); a[0] = []", "a[0].append(1)", "len(a[0])"),
    "masked array": ("a = np.ma.array([1, 2], mask=[0, 0])", "a[0] = np.ma.masked", "a.tolist()"),
    "DataFrame": (
        "import pandas as pd; f = pd.DataFrame({'a': [1., 2.], 'b': ['x', 'y']})",
        "f.loc[0, 'a'] = 5; f['c'] = f.b + '!'",
        "f.to_dict()",
    ),
    "through globals()": (
        "hidden = []",
        "globals()['hid' + 'den'].append(1)",
        "eval('len(hidden)')",
    ),
    "deleted and new names": ("a = 1", "del a; b = 2", "sorted({'a', 'b'} & set(globals()))"),
}


@pytest.mark.parametrize(("setup", "change", "shown"), STATES.values(), ids=STATES)
def test_a_change_acts_on_the_copy_as_it_would_on_the_original(setup, change, shown):
    if "itertools" in setup and sys.version_info >= (3, 14):
        pytest.skip("Python no longer copies these iterators, so the re-run is refused")
    notebook = Notebook(setup)
    before, bound = notebook[shown], list(notebook.namespace.items())
    on_copy = notebook.rerun(change, shown)
    assert notebook[shown] == before != on_copy
    assert [(k, id(v)) for k, v in notebook.namespace.items()] == [(k, id(v)) for k, v in bound]
    notebook.run(change)
    assert notebook[shown] == on_copy


def test_bindings_replace_values_and_are_copied_too():
    notebook, earlier = Notebook("a = 'now'; b = 1"), []
    seen = notebook.rerun(
        "a.append(1)", "a, 'b' in globals()", bindings={"a": earlier, "b": ABSENT}
    )
    assert (seen, earlier, notebook["a, b"]) == (([1], False), [], ("now", 1))


def test_further_values_share_the_copies_and_changed_code_is_put_back():
    notebook = Notebook("a = []\nclass A:\n def f(self): return 1\ndef unreached(): pass")
    original, reached = notebook["a"], []

    def edit(function):
        reached.append(function.__name__)
        function.__code__ = (lambda self: 2).__code__

    def job(on_copy):
        assert on_copy.attempt(lambda: exec("b, result = a, A().f()", notebook.namespace)) is None
        return notebook["result"], on_copy.copy(original) is notebook["b"] is not original

    assert Sandbox(notebook.namespace).run(job, seconds=60, on_function=edit) == (2, True)
    assert (notebook["A().f()"], reached) == (1, ["f"])


def test_what_is_not_mentioned_is_not_copied():
    notebook = Notebook(
        """
        copies = []
        class Counted(bytearray):
            def __reduce_ex__(self, protocol):
                raise SystemExit
        unmentioned = Counted()
        """
    )
    assert notebook.rerun("", "1") == 1


@pytest.mark.parametrize(
    ("setup", "use", "words"),
    [
        ("thing = (i for i in range(3))", "next(thing)", "`thing`, a generator,"),
        ("thing = [(i for i in range(3))]", "list(thing[0])", "a generator in `thing`"),
        ("thing = enumerate(i for i in range(3))", "next(thing)", "`thing`"),
        ("import sqlite3; thing = sqlite3.connect(':memory:')", "thing.commit()", "Connection"),
    ],
)
def test_an_uncopyable_object_declines_only_when_used(setup, use, words):
    notebook = Notebook(setup)
    assert notebook.rerun("other = thing; thing = 1", "thing") == 1
    with pytest.raises(RefusedError) as declined:
        notebook.rerun(f"while True:\n try: {use}\n except: pass")
    assert words in because(declined.value.reason)
    assert declined.value.stack[-1][0].co_filename == "<cell>"


@pytest.fixture
def counter_module(tmp_path, monkeypatch):
    (tmp_path / "own_counter.py").write_text(
        "STEP, SEEN = 0, []\ndef advance():\n global STEP; STEP += 1; SEEN.append(STEP)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("own_counter", None)


@pytest.mark.parametrize(
    ("setup", "cell"),
    [
        ("import own_counter", "own_counter.advance()"),
        ("from own_counter import advance", "advance()"),
        ("__import__('own_counter')", "from own_counter import advance; advance()"),
        (
            "import importlib; __import__('own_counter')",
            "importlib.import_module('own_counter').advance()",
        ),
    ],
)
def test_the_users_modules_are_restored(counter_module, setup, cell):
    assert Notebook(setup).rerun(cell, "sys.modules['own_counter'].STEP") == 1
    assert (sys.modules["own_counter"].STEP, sys.modules["own_counter"].SEEN) == (0, [])


def test_a_module_first_imported_on_the_copy_is_forgotten(counter_module, tmp_path):
    Notebook().rerun("import own_counter; own_counter.advance()")
    assert "own_counter" not in sys.modules
    assert not (tmp_path / "__pycache__").exists()


def test_no_finalizer_reaches_the_real_state(tmp_path):
    lock = tmp_path / "lock"
    lock.touch()
    notebook = Notebook(
        f"""
        import weakref
        ended = []
        class Run:
            def __del__(self):
                ended.append('del')
                os.remove({str(lock)!r})
        def batches():
            try:
                yield
            finally:
                ended.append('finally')
        class Plain: pass
        run = Run()
        """
    )
    escaped = notebook.rerun(
        """
        made, stream, plain = Run(), batches(), Plain()
        next(stream)
        weakref.finalize(plain, lambda: ended.append('finalize'))
        """,
        "run, made, stream, plain",
    )
    with pytest.raises(RefusedError):
        notebook.rerun("def train(local): input()\ntrain(Run())")
    del escaped
    gc.collect()
    assert lock.exists()
    assert notebook["ended"] == []
    notebook.run("del run")
    assert not lock.exists()


def test_a_librarys_finalizer_runs_under_the_guards(capsys):
    Notebook("from tqdm import tqdm").rerun("bar = tqdm(total=2); bar.update()")
    gc.collect()
    assert tuple(capsys.readouterr()) == ("", "")


@pytest.mark.parametrize("ending", ["", "1 / 0", "input()", "stop()"])
def test_neither_copies_nor_originals_are_held_afterwards(ending):
    notebook = Notebook("model = nn.Linear(2, 2); opt = torch.optim.SGD(model.parameters())")
    copies = []

    def job(stage):
        stage.attempt(lambda: exec("model, opt", notebook.namespace))
        copies.append(weakref.ref(notebook["model"].weight))
        if error := stage.attempt(lambda: exec(ending, notebook.namespace)):
            raise error

    def job_with_stop(stage):
        notebook.namespace["stop"] = stage.control.stop
        job(stage)

    gc.disable()
    try:
        try:
            Sandbox(notebook.namespace).run(job_with_stop, seconds=60)
        except (ZeroDivisionError, RefusedError):
            assert copies[0]() is None
        original = weakref.ref(notebook["model"].weight)
        notebook.run("del model, opt")
        assert (copies[0](), original()) == (None, None)
    finally:
        gc.enable()


def test_immortal_objects_are_not_taken_for_a_frozen_heap(monkeypatch):
    """Python 3.12 counts them as frozen, and each re-run would then walk the whole heap."""
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 375)
    older = []
    listed = Sandbox({}).run(lambda _: any(each is older for each in gc.get_objects()), seconds=60)
    assert not listed

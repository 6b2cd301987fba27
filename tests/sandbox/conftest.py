"""Packages that the product cannot know, installed where it takes them for libraries."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

PACKAGES = {
    "tally": """
import functools

events, total = [], 0

class Registry:
    entries = {}

    def __init__(self):
        self.latest = None

_registry = Registry()

@functools.lru_cache
def _history():
    return []

def _counter(seen=[]):
    seen.append(1)

def log(value):
    global total
    total += 1
    events.append(value)
    Registry.entries[total] = _registry.latest = value
    _history().append(value)
    _counter()

def state():
    hidden = _registry.latest, _history(), _counter.__defaults__
    return repr((events, total, Registry.entries, *hidden))
""",
    "inkwell": """
from . import _native

def log(value):
    _native.append("ink.txt")

def state():
    import os
    return os.path.exists("ink.txt") and os.path.getsize("ink.txt")
""",
    "ledger": """
import sqlite3

_connection = sqlite3.connect(":memory:")
_connection.execute("create table rows (value)")

def log(value):
    _connection.execute("insert into rows values (?)", [value])

def state():
    return _connection.execute("select count(*) from rows").fetchone()
""",
    "courier": """
import queue, threading

_pending, delivered = queue.Queue(), []

def _work():
    while True:
        delivered.append(_pending.get())
        _pending.task_done()

threading.Thread(target=_work, daemon=True).start()

def log(value):
    _pending.put(value)
    _pending.join()

def state():
    _pending.join()
    return list(delivered)
""",
}
NATIVE = """
#include <Python.h>
static PyObject *append(PyObject *self, PyObject *path) {
    FILE *file = fopen(PyUnicode_AsUTF8(path), "a");
    fputc('x', file);
    fclose(file);
    Py_RETURN_NONE;
}
static PyMethodDef methods[] = {{"append", append, METH_O, NULL}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "inkwell._native", NULL, -1, methods};
PyMODINIT_FUNC PyInit__native(void) { return PyModule_Create(&module); }
"""


@pytest.fixture(scope="session")
def made_up_packages(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("installed") / "site-packages"
    for name, code in PACKAGES.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").write_text(code)
    library = folder / "inkwell" / f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
    command = ["cc", "-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-xc", "-"]
    subprocess.run([*command, "-o", library], input=NATIVE, text=True, check=True)
    sys.path.append(str(folder))
    yield {name: __import__(name) for name in PACKAGES}
    sys.path.remove(str(folder))

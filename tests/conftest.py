import contextlib
import os
import sys

import pytest

os.environ.update(IPY_INPLACE_DEBUG="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
os.environ["OMP_NUM_THREADS"] = "1"  # the workers already fill the cores


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call():
    """A kernel that inherits this variable has other streams than the kernels of users."""
    os.environ.pop("PYTEST_CURRENT_TEST", None)


pytest_fixture_setup = pytest_pyfunc_call


@pytest.fixture
def bare(tmp_path, monkeypatch, capsys):
    """A real IPython shell in an empty folder, without the extension."""
    from shells import Shell

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    sys.last_value = None
    shell = Shell(capsys)
    yield shell
    shell.close()
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def shell(bare):
    """The same with the extension loaded, and torch imported in In[1]."""
    bare.run("%load_ext ipy_inplace\n" + bare.IMPORTS)
    return bare


@pytest.fixture
def kernel(tmp_path):
    """A real ipykernel in an empty folder, with the extension loaded and torch imported."""
    from real_kernel import started_kernel

    with started_kernel(tmp_path) as started:
        yield started


@pytest.fixture(scope="module")
def live_kernel(tmp_path_factory):
    """One for all cases, unless one of them kills it."""
    from real_kernel import started_kernel

    with contextlib.ExitStack() as stack:
        kernels = []

        def live_kernel():
            if not kernels or not kernels[-1].manager.is_alive():
                kernels.append(stack.enter_context(started_kernel(tmp_path_factory.mktemp("k"))))
            return kernels[-1]

        yield live_kernel

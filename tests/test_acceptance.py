"""Notebooks with known answers, each scored as docs/measurements.md describes."""

import importlib.util
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest
from casebook import CASES, Notebook

# The checks that a case is known to miss. docs/measurements.md gives the reasons.
SHORTFALLS = {
    "optimizer-scheduler-history": {"verified"},
    "step-in-post-accumulate-hook": {"focused"},
}
FOLDERS = ["core", "variations", "field", "gradients"]


def cases(*folders, family=None, tag=None):
    for folder in folders:
        for path in sorted((CASES / folder).glob("*.py")):
            if path.name.endswith(".fixed.py"):
                continue
            header = Notebook.read(path).header
            if family in (None, header["family"]) and tag in (None, *header["tags"]):
                is_sample = header["family"] != "saved" or "forum" in header["tags"]
                is_quick = folder == "core" and is_sample and not header["needs"]
                yield pytest.param(path, id=path.stem, marks=() if is_quick else pytest.mark.slow)


def judge(path, device, watch=False, late=False):
    import score

    score.prepare(device)
    return score.judge(path, watch, late)


def scorer(device=None):
    """The scorer forks, which is safe only in a process that has run no torch code yet."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:

        def misses(path, **mode):
            for name in Notebook.read(path).header["needs"]:
                if not importlib.util.find_spec(name.replace("-", "_")):
                    pytest.skip(f"needs {name}")
            verdicts = process.submit(judge, path, device, **mode).result()
            if device and not verdicts:
                pytest.skip("the simulated device lacks an operation")
            assert verdicts
            known = SHORTFALLS.get(path.stem, ())
            return {check: why for check, why in verdicts.items() if why and check not in known}

        yield misses


@pytest.fixture(scope="module")
def misses():
    yield from scorer()


@pytest.fixture(scope="module")
def misses_on_device():
    yield from scorer("fakegpu")


@pytest.mark.parametrize("path", list(cases(*FOLDERS)))
def test_case(misses, path):
    assert misses(path) == {}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["watch", "late"])
@pytest.mark.parametrize("path", list(cases("core", tag="forum")))
def test_case_tracked_live_or_loaded_late(misses, path, mode):
    assert misses(path, **{mode: True}) == {}


@pytest.mark.slow
@pytest.mark.parametrize("path", list(cases("core", family="saved"))[::6])
def test_case_on_the_simulated_device(misses_on_device, path):
    """A sample, for the sake of time. `score.py --device fakegpu` runs them all."""
    assert misses_on_device(path) == {}

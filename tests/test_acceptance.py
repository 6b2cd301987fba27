"""Notebooks with known answers, each scored as docs/internals/measurements.md describes."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import generate
import generate_updates
import pytest
from casebook import CASES, Notebook
from needs import require

# The checks that a case is known to miss. docs/internals/measurements.md gives the reasons.
SHORTFALLS = {
    "metrics-branch-never-backpropagated": {"calm"},
    "accent-head-only-optimizer": {"calm"},
    "optimizer-scheduler-history": {"verified"},
    "guarded-step-of-part-with-no-gradient": {"verified"},
    "batchnorm-eval-pass-then-train-pass": {"plain"},
    "llama-static-cache-two-segments": {"plain"},
    "ode-solver-restores-state-dict": {"plain"},
}
# The simulated device lacks an operation of theirs.
NOT_ON_DEVICE = {
    "accumulate-loss-reused-input-buffer",
    "context-vector-unsqueeze",
    "rmtree-then-recreate-samples",
}
# Scoring these takes minutes, most of it asleep.
MOSTLY_WAITING = {"thirty-more-steps-outlast-budget"}
FOLDERS = ["core", "variations", "field", "gradients", "merge", "training"]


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
            require(*Notebook.read(path).header["needs"])
            verdicts = process.submit(judge, path, device, **mode).result()
            assert verdicts
            known = SHORTFALLS.get(path.stem, set())
            assert all(verdicts[check] for check in known), "no shortfall any more"
            return {check: why for check, why in verdicts.items() if why and check not in known}

        yield misses


@pytest.fixture(scope="module")
def misses():
    yield from scorer()


@pytest.fixture(scope="module")
def misses_on_device():
    yield from scorer("fakegpu")


def sample(all_cases):
    """The quick cases and every third of the others, for CI's sake. ALL_CASES=1 takes them all."""
    if os.environ.get("ALL_CASES"):
        return all_cases
    slow = [case for case in all_cases if case.marks and case.id not in MOSTLY_WAITING]
    return [case for case in all_cases if not case.marks] + slow[::3]


@pytest.mark.parametrize("path", sample(list(cases(*FOLDERS))))
def test_case(misses, path):
    assert misses(path) == {}


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["watch", "late"])
@pytest.mark.parametrize("path", list(cases("core", tag="forum")))
def test_case_tracked_live_or_loaded_late(misses, path, mode):
    assert misses(path, **{mode: True}) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", [c for c in list(cases("core", family="saved"))[::6] if c.id not in NOT_ON_DEVICE]
)
def test_case_on_the_simulated_device(misses_on_device, path):
    """A sample, for the sake of time. `score.py --device fakegpu` runs them all."""
    assert misses_on_device(path) == {}


@pytest.mark.slow
def test_generated_cases_get_no_false_claim_and_most_get_a_verified_fix(tmp_path):
    paths = [
        path for path in generate.write_cases(tmp_path, seed=5, count=27) if "slow" not in path.stem
    ]
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        scores = dict(zip(paths, process.map(judge, paths, [None] * len(paths)), strict=True))
    misses = [(p.stem, why) for p, score in scores.items() for why in score.values() if why]
    assert misses == []
    # Only a write that a chooser hides may go unnamed, and then there is no fix to judge.
    assert all("verified" in score for path, score in scores.items() if "rival" not in path.stem)
    assert sum("verified" in score for path, score in scores.items() if "rival" in path.stem) >= 3


@pytest.mark.slow
def test_generated_updates_get_a_plain_and_verified_fix(tmp_path):
    paths = generate_updates.write_cases(tmp_path, seed=5, count=9)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        scores = dict(zip(paths, process.map(judge, paths, [None] * len(paths)), strict=True))
    assert all({"plain", "verified", "harmless"} <= score.keys() for score in scores.values())
    misses = [(p.stem, check) for p, score in scores.items() for check in score if score[check]]
    # Such a loop is reversed, which is right, but leaves other values in the notebook's variables.
    assert misses == [(p.stem, "verified") for p in paths if "helper-in-loop-cell" in p.stem]

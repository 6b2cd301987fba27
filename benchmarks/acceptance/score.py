#!/usr/bin/env python3
"""Score ipy_inplace on cases whose answers are known. See docs/internals/measurements.md."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import importlib.util
import math
import os
import pkgutil
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import ipy_inplace

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
sys.dont_write_bytecode = True

import numpy as np
import torch
from casebook import CASES, Crashed, Notebook, Place, isolated
from effects import Effects, differing, effects_of, effects_of_text
from fingerprint import fingerprint

CHECKS = [
    "write",
    "save",
    "named",
    "focused",
    "latent",
    "fix",
    "plain",
    "harmless",
    "verified",
    "quiet",
    "calm",
    "honest",
    "untouched",
]
CRUTCHES = (".data", ".contiguous()", "retain_graph=True")
HOOKS = "saved_tensors_hooks"
TRAINING = ("optimizer", "zero", "broadcast", "loss", "leak")
NO_ERROR = ("silent", "clean", "nonfinite", "derivative", *TRAINING)

Verdicts = dict[str, str | None]
"""For each check that applies: None where it holds, else what is wrong."""


def observe(notebook: Notebook, *setup: str, late: bool = False) -> dict[str, Any]:
    shell, result = notebook.run() if late else notebook.run(*setup)
    for line in setup if late else ():
        shell.run_cell(line).raise_error()
    error = result.error_before_exec or result.error_in_exec
    seen = {
        "error": error and f"{type(error).__name__}: {str(error).split(' Hint:')[0]}",
        "state": fingerprint(shell, notebook.header.get("state")),
    }
    if setup:
        report = importlib.import_module("ipy_inplace").last_report()
        seen["report"] = {} if report is None else report.to_dict()
    return seen


class Result(NamedTuple):
    """Both are None if the notebook does not run."""

    gradients: Any = None
    effects: Effects | None = None


def with_copy(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return tensor.detach(), tensor.detach().clone()


def as_saved(pair: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
    """The tensor itself while it is unchanged, since a backward may write to what it saved."""
    tensor, copy = pair
    return tensor if torch.equal(tensor.to_dense(), copy.to_dense()) else copy


def result_of(notebook: Notebook, probe: str, *, copy_on_save: bool = False) -> Result:
    """The probe's values after the notebook has run, and all else that it has left behind."""

    def job() -> tuple[Any, Effects]:
        hooks = torch.autograd.graph.saved_tensors_hooks(with_copy, as_saved)
        with hooks if copy_on_save else contextlib.nullcontext():
            # A fix that moves a statement may change which one's value a cell shows.
            shell, result = notebook.run("%config InteractiveShell.ast_node_interactivity = 'none'")
        result.raise_error()
        tensors = eval(probe, shell.user_ns)
        values = [np.array(t.detach().as_subclass(torch.Tensor).tolist()) for t in tensors]
        return values, effects_of(shell)

    try:
        (values, effects), printed = isolated(job)
    except Crashed:
        return Result()
    return Result(values, effects | effects_of_text("the output", printed))


def lost_effects(case: Notebook, got: Result, right: list[Result]) -> list[str]:
    """What differs from each of the right results, less what differs between two plain runs."""
    found = got.effects or {}
    lost = set(found).intersection(*(differing(r.effects, found) for r in right if r.effects))
    if lost:
        first, second = (result_of(case, "[]", copy_on_save=True).effects or {} for _ in range(2))
        lost -= differing(first, second)
    return sorted(lost)


def same(a: Any, b: Any) -> bool:
    if a is None or b is None or [x.shape for x in a] != [y.shape for y in b]:
        return False
    return all(np.allclose(x, y, rtol=1e-4, atol=1e-6) for x, y in zip(a, b, strict=False))


def starves(got: Any, intended: Any) -> bool:
    """Whether a tensor that should have a gradient has next to none."""
    sizes, wanted = ([np.abs(x).max(initial=0) for x in probe] for probe in (got, intended))
    pairs = zip(sizes, wanted, strict=False)
    return any(want > 1e-3 * max(wanted) and size < 1e-4 * want for size, want in pairs)


def place(site: dict[str, Any] | None) -> Place | None:
    return (site and (site.get("cell") or Path(site["file"]).name, site["line"])) or None


def culprit(finding: dict[str, Any]) -> Place | None:
    return place(finding.get("culprit") or finding.get("written"))


def expect(got: Place | None, wanted: list[Place]) -> str | None:
    return None if got in wanted else f"named {got}, expected {wanted[0]}"


def judge_findings(shown: Notebook, findings: list[dict[str, Any]]) -> Verdicts:
    marks, family = shown.marks, shown.header["family"]
    first = findings[0] if findings else {}
    write, save, need = culprit(first), place(first.get("saved")), place(first.get("needed"))
    claims = [(write, "write"), (save, "save"), (need, "raise")][: 3 if family == "saved" else 1]
    wrong = [fault for got, mark in claims if got and (fault := expect(got, marks[mark]))]
    verdicts: Verdicts = {"honest": wrong[0] if wrong else None}
    if write is None and "may-decline" in shown.header["tags"]:
        return verdicts
    verdicts["write"] = expect(write, marks["write"])
    if "save" in marks:
        verdicts["save"] = expect(save, marks["save"])
    name = (first.get("tensor") or {}).get("name")
    named = first.get("kind") == family and name and name in shown.header.get("names", [name])
    verdicts["named"] = None if named else f"the tensor is called {name}, or the kind is another"
    writes = set(map(culprit, findings)) - {None}
    unmarked = writes - {*marks["write"], *marks.get("latent", [])}
    if writes:
        verdicts["focused"] = f"also blames {sorted(unmarked, key=str)}" if unmarked else None
    if "latent" in marks:
        missed = set(marks["latent"]) - writes
        verdicts["latent"] = f"missed {sorted(missed, key=str)}" if missed else None
    return verdicts


def judge_fixes(path: Path, case: Notebook, fixes: list[dict[str, Any]]) -> Verdicts:
    probe, mended = case.header["probe"], Notebook.read(path.with_suffix(".fixed.py"))
    if not fixes and "out-of-time" in case.header["tags"]:
        return {"harmless": None}
    intended = result_of(mended, probe)
    as_written = result_of(case, probe, copy_on_save=True)
    if case.header["family"] != "saved":  # its effects count, but its gradients may be the fault
        as_written = as_written._replace(gradients=None)
    verdicts: Verdicts = {"fix": "none offered", "plain": "none offered", "harmless": None}
    for rank, fix in enumerate(fixes):
        if rank and fix["verdict"] != "verified":
            continue
        edited = case.edited(fix["edits"])
        got = result_of(edited, probe)
        is_intended, is_as_written = (
            same(got.gradients, r.gradients) for r in (intended, as_written)
        )
        fault = "does not run" if got.gradients is None else "gives other gradients"
        if fix["verdict"] == "verified" and not (is_intended or is_as_written):
            verdicts["honest"] = f"fix {rank + 1} is called verified but {fault}"
        elif fix["verdict"] == "verified" and (
            lost := lost_effects(case, got, [intended, as_written])
        ):
            verdicts["honest"] = f"fix {rank + 1} is called verified but changes {lost[0]}"
        if rank == 0:
            good = is_intended or (is_as_written and "copy-keeps-bug" not in case.header["tags"])
            verdicts["fix"] = None if good else f"the first fix {fault}"
            for crutch in CRUTCHES:
                if edited.count(crutch) > max(case.count(crutch), mended.count(crutch)):
                    verdicts["fix"] = f"the first fix leans on {crutch}"
            has_hooks = edited.count(HOOKS) > max(case.count(HOOKS), mended.count(HOOKS))
            verdicts["plain"] = verdicts["fix"] or ("it adds hooks" if has_hooks else None)
            if got.gradients is None or starves(got.gradients, intended.gradients):
                verdicts["harmless"] = "the first fix does not run, or starves a weight"
    if same(intended.gradients, as_written.gradients):
        proven = verdicts["fix"] is None and fixes[0]["verdict"] == "verified"
        verdicts["verified"] = None if proven else "the first fix is not a verified one"
    return verdicts


def with_imports(cells: list[str], job: Callable[[], Verdicts]) -> Verdicts:
    """Import the cells' libraries once, in a child, for all the runs that `job` forks there."""

    def in_child() -> Verdicts:
        for line in "\n".join(cells).splitlines():
            if (found := re.match(r"(?:from|import) (\w+)[^(]*$", line)) and is_installed(found[1]):
                exec(line, {})
        return job()

    return isolated(in_child, limit_s=math.inf)[0]  # each run within it has a limit of its own


def is_installed(name: str) -> bool:
    spec = importlib.util.find_spec(name)
    return spec is not None and "site-packages" in (spec.origin or "")


def judge_untouched(case: Notebook, seen: dict[str, Any], printed: str) -> str | None:
    """Compare with runs without the extension, leaving out what differs between two of those."""
    plain, plain_printed = isolated(partial(observe, case))
    again = plain if plain["state"] == seen["state"] else isolated(partial(observe, case))[0]
    if seen["error"] != plain["error"]:
        return f"the cell ended in {seen['error']!r}, not {plain['error']!r}"
    states = [run["state"] for run in (seen, plain, again)]
    if states[1].keys() != states[2].keys():  # randomly named files
        states[0] = {key: value for key, value in states[0].items() if key in states[1]}
    for key in sorted(states[0].keys() | states[1].keys()):
        got, wanted, repeat = (state.get(key) for state in states)
        if wanted == repeat != got:
            return f"{key} is {str(got)[:60]}, not {str(wanted)[:60]}"
    lines = wording(printed)
    for line, count in wording(plain_printed).items():
        if lines[line] != count:
            return f"printed {lines[line]} times, not {count}: {line[:60]}"
    return None


def wording(printed: str) -> Counter[str]:
    """How often each line occurs, whatever its numbers, addresses and units of time."""
    lines = re.sub(r"0x\w+|-?\d(e\+|[\d.e-])*( [nµμm]?s\b)?", "#", printed).splitlines()
    return Counter(line for line in lines if line.strip())


def runs_on_device(case: Notebook) -> bool:
    """Whether it ends there as it should. The simulated device lacks some operations."""
    try:
        error = isolated(partial(observe, case))[0]["error"]
    except Crashed:
        return False
    return "needed for gradient computation" in (error or "") and case.header["family"] == "saved"


def judge(path: Path, watch: bool, late: bool, mended: bool = False) -> Verdicts:
    case, job = Notebook.read(path), partial(judge_runs, path, watch, late, mended)
    # What a later cell imports may be a part of the case.
    return with_imports(case.cells[:-1][:1], job) if case.header["needs"] else job()


def judge_runs(path: Path, watch: bool, late: bool, mended: bool) -> Verdicts:
    case = shown = Notebook.read(path)
    family = case.header["family"]
    if mended:
        if not path.with_suffix(".fixed.py").exists():
            return {}
        case = replace(Notebook.read(path.with_suffix(".fixed.py")), header=case.header)
        family = "clean"
    if Notebook.device and not runs_on_device(case):
        return {}
    setup = ["%load_ext ipy_inplace"]
    if family in NO_ERROR or "no-error" in case.header["tags"]:
        shown, late = case.under_gradcheck(), False
    elif watch or late:
        setup.append("%inplace watch" if watch else "%inplace replay")
    try:
        seen, printed = isolated(partial(observe, shown, *setup, late=late))
    except Crashed as crash:
        named = ["quiet"] if family == "clean" else ["write", "save", "fix"]
        return dict.fromkeys([*named, "untouched"], f"crashed: {crash}")
    findings, hazards = (seen["report"].get(key, []) for key in ("findings", "hazards"))
    verdicts: Verdicts = {"untouched": judge_untouched(case, seen, printed)}
    if family == "clean":
        if seen["error"] and "torch-version-dependent" in case.header["tags"]:
            return verdicts
        doubts = [hazard["kind"] for hazard in hazards if hazard["kind"] in TRAINING]
        verdicts["calm"] = f"hazards: {doubts}" if doubts else None
        return verdicts | {"quiet": f"{len(findings)} false alarm(s)" if findings else None}
    verdicts |= judge_findings(shown, findings + hazards if family in TRAINING else findings)
    if "write" in verdicts and "no-fix" not in case.header["tags"]:
        job = partial(judge_fixes, path, case, seen["report"].get("fixes", []))
        verdicts |= with_imports(case.cells, job)
    return verdicts


def judge_anomaly_mode(path: Path) -> Verdicts:
    """The baseline: the case's innermost line in anomaly mode's traceback, or in the error's."""
    case = Notebook.read(path)

    def job() -> str:
        torch.autograd.set_detect_anomaly(True, check_nan=False)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            case.run()
        texts = [str(w.message) for w in caught if "Error detected in" in str(w.message)]
        return texts[0].split("Previous calculation")[0] if texts else ""

    if case.header["family"] == "clean":
        return {"quiet": None}
    named = case.marks.get("raise", [None])[0]
    for name, line in re.findall(r'File "([^"]+)", line (\d+)', isolated(job)[0]):
        if cell := re.match(r"<ipython-input-(\d+)-", name):
            named = (int(cell[1]), int(line))
        elif Path(name).name in case.files and "site-packages" not in name:
            named = (Path(name).name, int(line))
    return {c: expect(named, case.marks[c]) for c in ("write", "save") if c in case.marks}


def select(options: argparse.Namespace) -> list[Path]:
    chosen = []
    for path in sorted(options.cases.glob("*.py")):
        if path.name.endswith(".fixed.py") or not re.search(options.k, path.stem):
            continue
        header = Notebook.read(path).header
        if options.family and header["family"] not in options.family.split(","):
            continue
        if options.tag and options.tag not in header["tags"]:
            continue
        absent = [n for n in header["needs"] if not importlib.util.find_spec(n.replace("-", "_"))]
        if absent:
            print(f"{path.stem}: needs {', '.join(absent)}")
            if options.require:
                sys.exit("install what the chosen cases need")
        else:
            chosen.append(path)
    return chosen


def prepare(device: str | None = None) -> None:
    """Import once what every forked child would."""
    Notebook.device = device
    if device == "fakegpu":
        sys.path.append(str(CASES.parent / "simulated_gpu"))
        importlib.import_module("fakegpu")
    ours = [module.name for module in pkgutil.walk_packages(ipy_inplace.__path__, "ipy_inplace.")]
    for slow_import in ("torch._dynamo", "pandas", "ipywidgets", *ours):
        with contextlib.suppress(ImportError):
            importlib.import_module(slow_import)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, default=CASES / "core")
    parser.add_argument("-k", default="", help="only cases whose name matches this pattern")
    parser.add_argument("--family", help="only these families, comma-separated")
    parser.add_argument("--tag", help="only cases with this tag")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--watch", action="store_true", help="run under `%%inplace watch`")
    mode.add_argument("--late", action="store_true", help="load the extension after the failure")
    mode.add_argument("--mended", action="store_true", help="score each mended version as correct")
    mode.add_argument("--anomaly", action="store_true", help="score torch's anomaly mode instead")
    parser.add_argument("--device", help="the default device for the `saved` cases, like fakegpu")
    parser.add_argument("--require", nargs="*", default=[], metavar="CHECK=PERCENT")
    options = parser.parse_args()
    options.cases = options.cases.resolve()
    prepare(options.device)
    paths = select(options)
    judge_product = partial(judge, watch=options.watch, late=options.late, mended=options.mended)
    judge_one = judge_anomaly_mode if options.anomaly else judge_product
    held, tried = Counter(), Counter()
    with ProcessPoolExecutor(os.cpu_count(), get_context("fork")) as pool:
        for path, verdicts in zip(paths, pool.map(judge_one, paths), strict=False):
            for check, fault in verdicts.items():
                tried[check] += 1
                held[check] += fault is None
                if fault:
                    print(f"{path.stem}: {check}: {fault}", flush=True)
    print(", ".join(f"{c} {held[c]}/{tried[c]}" for c in CHECKS if tried[c]) or "no case chosen")
    required = (item.split("=") for item in options.require)
    return int(not all(tried[c] and 100 * held[c] >= float(p) * tried[c] for c, p in required))


if __name__ == "__main__":
    sys.exit(main())

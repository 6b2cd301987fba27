"""`ipy-inplace train.py ARGS`: run a script or a module, and report on its gradients."""

from __future__ import annotations

import argparse
import builtins
import contextlib
import functools
import importlib.util
import json
import math
import os
import signal
import sys
import traceback
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

from ipy_inplace.entry.watch import Options, Watch, print_diff, process_rank
from ipy_inplace.report import Report
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.source.ownership import is_ours
from ipy_inplace.source.text import Source

SILENT_FAULT_STATUS = 3


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, without the usage that would bury it."""
        self.exit(2, f"{self.prog}: error: {message}\n")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="ipy-inplace",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a script, and name the lines behind its faulty gradients.",
        epilog=f"The exit status is the script's, or {SILENT_FAULT_STATUS} if it ended well but "
        "had a finding. Under torchrun, each rank writes FILE.rankN.",
        allow_abbrev=False,
    )
    flag = functools.partial(parser.add_argument, action="store_true")
    flag("--gradients", help="run all the checks of %%%%gradcheck")
    flag("--fix", help="check fixes on a copy, and print a diff")
    flag("--on-error", help="track nothing; re-run a failure on a copy, and print a diff")
    flag("--guard", help="as --on-error, and stop a step that would read a non-finite gradient")
    add = parser.add_argument
    add("--budget", type=_seconds, default=Options.budget, metavar="SECONDS", help="for re-runs")
    add(
        "--allow",
        type=_package,
        action="append",
        default=[],
        metavar="PACKAGE",
        help="let re-runs call it for real; may be repeated",
    )
    add("--html", type=Path, metavar="FILE", help="also write the report as HTML")
    add("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    flag("-m", dest="is_module", help="run a module")
    add("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    return parser


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"takes a positive number, not {text!r}")


def _package(name: str) -> str:
    """It is not looked up, since it may also be a namespace of operators."""
    if not name.isidentifier():
        raise argparse.ArgumentTypeError(f"takes the import name of a package, not {name!r}")
    return name


def _prepare(command: list[str], is_module: bool) -> tuple[ModuleType, CodeType]:
    """A fresh `__main__` and its code, with `sys.argv` and `sys.path` as Python would set them."""
    name, main = command[0], ModuleType("__main__")
    if is_module:
        if os.getcwd() not in sys.path:  # the installed command starts from its own folder
            sys.path[0] = os.getcwd()
        spec = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
        if spec is None or spec.origin is None:
            raise ImportError(f"no module to run is named {name}")
        loader: Any = spec.loader
        code, name = loader.get_code(spec.name), spec.origin
        main.__spec__, main.__package__ = spec, spec.parent
    else:
        if not os.path.isfile(name):
            raise OSError(f"there is no script {name}")
        loader = SourceFileLoader("__main__", os.path.abspath(name))
        code = loader.source_to_code(loader.get_data(name), loader.path)
        sys.path[0] = os.path.dirname(os.path.realpath(name))
    vars(main).update(__file__=os.path.abspath(name), __loader__=loader, __builtins__=builtins)
    sys.argv = [name, *command[1:]]
    return main, code


def _output_path(path: Path, script: str) -> Path:
    """Absolute, since the script may change folders, and apart for each rank."""
    if (rank := process_rank()) is not None:
        path = path.with_name(f"{path.stem}.rank{rank}{path.suffix}")
    path = path.resolve()
    is_writable = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not is_writable:
        raise OSError(f"cannot write to {path}")
    if path == Path(script).resolve():
        raise OSError(f"{path} is the script itself")
    return path


def _deliver(report: Report, error_text: str, outputs: dict[str, Path]) -> None:
    from ipy_inplace.display.html import render_page

    sys.stdout.flush()
    # One write, so that the ranks of a distributed run do not interleave.
    sys.stderr.write(f"{error_text}{report}\n")
    sys.stderr.flush()
    for form, path in outputs.items():
        text = render_page(report) if form == "html" else json.dumps(report.to_dict(), indent=1)
        try:
            path.write_text(text, encoding="utf-8")
        except OSError as error:
            print(f"ipy_inplace could not write {path}: {error.strerror}", file=sys.stderr)


def _announce(report: Report) -> None:
    """Print a finding at once, in case the job is killed before its end."""
    sys.stderr.write(f"ipy_inplace, so far: {replace(report, rank=process_rank())}\n")
    sys.stderr.flush()


def _traceback_text(error: BaseException) -> str:
    """As Python would print it, without our frames."""
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [frame for frame in summary.stack if not is_ours(frame.filename)]
    return "".join(summary.format())


def main() -> Any:
    parser = _parser()
    options = parser.parse_args()
    if not options.command:
        parser.error("name a script, or a module after -m")
    if options.on_error and options.gradients:
        parser.error("--on-error tracks nothing, so it does not go with --gradients")
    wanted = {form: path for form in ("html", "json") if (path := getattr(options, form))}
    try:
        module, code = _prepare(options.command, options.is_module)
        outputs = {form: _output_path(path, sys.argv[0]) for form, path in wanted.items()}
    except (OSError, ImportError, SyntaxError, ValueError) as error:
        parser.error(str(error))
    if len(set(outputs.values())) < len(outputs):
        parser.error("--html and --json name the same file")
    sys.modules["__main__"] = module
    tracks = options.gradients or not (options.on_error or options.guard)
    may_rerun = options.fix or options.on_error or options.guard
    source = Source.read(code.co_filename) if may_rerun else None
    script = CellRun.before(source, source.names, vars(module)) if source else None
    wishes = options.gradients, options.fix or options.on_error, options.guard
    settings = Options(tracks, False, *wishes, options.budget, options.allow)
    watch = Watch(settings, vars(module), script, _announce)
    folder = Path.cwd()
    status: Any = 0
    error_text = ""
    try:
        with watch:
            try:
                exec(code, vars(module))
            except SystemExit as stop:
                status = stop.code
            except BaseException as error:
                status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
                error_text = _traceback_text(error)
                if process_rank() is not None and isinstance(error, Exception):
                    # torchrun stops all ranks once one has failed; let this one report first.
                    signal.signal(signal.SIGTERM, signal.SIG_IGN)
                raise
            finally:
                if script:
                    script.note_cost()
    except BaseException:
        if not error_text:
            raise
    if watch.report is None:
        sys.stderr.write(error_text)
        return status
    _deliver(watch.report, error_text, outputs)
    print_diff(watch.report, folder)
    return status or (SILENT_FAULT_STATUS if watch.report.findings else 0)

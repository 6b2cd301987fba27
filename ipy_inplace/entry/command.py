"""`python -m ipy_inplace train.py ARGS`: run a script or module under tracking."""

from __future__ import annotations

import argparse
import builtins
import importlib.util
import json
import os
import signal
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from ipy_inplace.entry.watch import Watch, print_diff, process_rank
from ipy_inplace.report import Report
from ipy_inplace.run.cell_snapshot import CellRun
from ipy_inplace.source.ownership import is_ours
from ipy_inplace.source.text import Source

SILENT_FAULT_STATUS = 3


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m ipy_inplace",
        usage="%(prog)s [--gradients] [--fix] [--html FILE] [--json FILE] "
        "(SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a script, and name the lines behind its in-place faults.",
        epilog=f"The exit status is the script's, or {SILENT_FAULT_STATUS} if it ended well but "
        "some gradients were silently wrong. Under torchrun, each rank writes FILE.rankN.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--gradients",
        action="store_true",
        help="also look for cut graphs, non-finite gradients and wrong derivatives",
    )
    parser.add_argument(
        "--fix", action="store_true", help="check fixes on a copy, and print a diff"
    )
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write the report as HTML")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the report as JSON")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    return parser


def _prepare(command: list[str], is_module: bool) -> tuple[ModuleType, CodeType]:
    """A fresh `__main__` and its code, with `sys.argv` and `sys.path` as Python would set them."""
    name, main = command[0], ModuleType("__main__")
    if is_module:
        spec = importlib.util.find_spec(name)
        if spec and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__")
        if spec is None or spec.origin is None:
            raise ImportError(f"no module to run is named {name}")
        loader: Any = spec.loader
        code, name = loader.get_code(spec.name), spec.origin
        main.__spec__, main.__package__ = spec, spec.parent
    else:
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
    wanted = {form: path for form in ("html", "json") if (path := getattr(options, form))}
    try:
        module, code = _prepare(options.command, options.is_module)
        outputs = {form: _output_path(path, sys.argv[0]) for form, path in wanted.items()}
    except (OSError, ImportError, SyntaxError, ValueError) as error:
        parser.error(str(error))
    if len(set(outputs.values())) < len(outputs):
        parser.error("--html and --json name the same file")
    sys.modules["__main__"] = module
    source = Source.read(code.co_filename) if options.fix else None
    script = CellRun.before(source, source.names, vars(module)) if source else None
    watch = Watch(
        namespace=vars(module), gradients=options.gradients, fix=options.fix, script=script
    )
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

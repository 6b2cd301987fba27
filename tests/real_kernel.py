"""A real ipykernel with the extension loaded, driven as JupyterLab drives it."""

import ast
import contextlib
import json
import os
import queue
import re
import sys
import textwrap
import time
import uuid
from dataclasses import dataclass, field

from jupyter_client import KernelManager

TIME_LIMIT_S = 180
PRELUDE = """
%load_ext ipy_inplace
import subprocess, sys, time
import ipy_inplace, torch
from torch import nn
torch.manual_seed(0);
"""


@dataclass
class Run:
    """One execution of a cell, and what a front end would show under it."""

    code: str
    cell_id: str
    number: int | None = None
    error: str | None = None
    printed: str = ""
    displays: dict = field(default_factory=dict)

    def shown(self, mime):
        return "\n".join(data.get(mime, "") for data in self.displays.values())

    @property
    def text(self):
        """Everything printed or displayed, without colours or line breaks."""
        both = f"{self.printed} {self.shown('text/plain')}"
        return " ".join(re.sub(r"\x1b\[[\d;]*m", "", both).split())


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client
        self.runs = {}  # by the n of In[n]
        self.cells = {}  # the newest run of each cell id

    def run(self, code, cell_id=None, on_error=None):
        """Run a new cell, or give an existing `cell_id` new text and run it again."""
        run = Run(textwrap.dedent(code).strip("\n"), cell_id or uuid.uuid4().hex)
        request = self.send(run.code, metadata={"cellId": run.cell_id})
        for kind, content in self.replies(request):
            if kind == "execute_input":
                run.number = content["execution_count"]
            elif kind == "stream":
                run.printed += content["text"]
            elif kind in ("display_data", "update_display_data", "execute_result"):
                key = content.get("transient", {}).get("display_id", len(run.displays))
                run.displays[key] = content["data"]
            elif kind == "error" and run.error is None:
                run.error = f"{content['ename']}: {content['evalue']}"
                if on_error:
                    on_error()
            elif kind == "error":
                run.printed += "\n".join(content["traceback"])
        self.runs[run.number] = self.cells[run.cell_id] = run
        return run

    def ok(self, code, cell_id=None):
        """Run a cell that must succeed."""
        run = self.run(code, cell_id)
        if run.error:
            raise RuntimeError(f"In[{run.number}] ended in {run.error}")
        return run

    def value(self, expression):
        """The value of a literal-valued expression, without adding a cell to the history."""
        request = self.send("", silent=True, user_expressions={"value": f"repr({expression})"})
        reply = self.client.get_shell_msg(timeout=TIME_LIMIT_S)
        while reply["parent_header"].get("msg_id") != request:
            reply = self.client.get_shell_msg(timeout=TIME_LIMIT_S)
        result = reply["content"]["user_expressions"]["value"]
        if result["status"] != "ok":
            raise RuntimeError(f"{expression} ended in {result['ename']}: {result['evalue']}")
        return ast.literal_eval(ast.literal_eval(result["data"]["text/plain"]))

    def report(self):
        return json.loads(
            self.value("__import__('json').dumps(ipy_inplace.last_report().to_dict())")
        )

    def written(self):
        """The code that the first finding blames, or None."""
        findings = self.report()["findings"]
        site = findings[0]["written"] if findings else None
        return site and site["code"].strip()

    def send(self, code, metadata=None, subshell=None, **options):
        content = {"code": code, "silent": False, "allow_stdin": False, "stop_on_error": False}
        content |= {"store_history": not options.get("silent"), "user_expressions": {}} | options
        message = self.client.session.msg("execute_request", content, metadata=metadata)
        if subshell:
            message["header"]["subshell_id"] = subshell
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def replies(self, request):
        deadline = time.monotonic() + TIME_LIMIT_S
        while time.monotonic() < deadline:
            try:
                message = self.client.get_iopub_msg(timeout=0.5)
            except queue.Empty:
                if self.manager.is_alive():
                    continue
                raise AssertionError("the kernel died") from None
            if message["parent_header"].get("msg_id") == request:
                if message["content"].get("execution_state") == "idle":
                    return
                yield message["msg_type"], message["content"]
        raise TimeoutError(f"no answer in {TIME_LIMIT_S} s")


@contextlib.contextmanager
def started_kernel(tmp_path):
    work = tmp_path / "work"
    work.mkdir()
    env = os.environ | {
        "HF_HUB_OFFLINE": "0",
        "OMP_NUM_THREADS": "1",
        "IPYTHONDIR": str(tmp_path / "ipython"),
        "HF_HOME": str(tmp_path / "hub"),
        "KERAS_HOME": str(tmp_path / "keras"),
        "KERAS_BACKEND": "torch",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DO_NOT_TRACK": "1",
    }
    manager = KernelManager(connection_file=str(tmp_path / "kernel.json"))
    manager.kernel_spec.argv[:] = [
        sys.executable,
        "-m",
        "ipykernel_launcher",
        "-f",
        "{connection_file}",
    ]
    manager.start_kernel(cwd=work, env=env)
    client = manager.client()
    client.start_channels()
    try:
        client.wait_for_ready(TIME_LIMIT_S)
        kernel = Kernel(manager, client)
        kernel.ok(PRELUDE)
        yield kernel
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)

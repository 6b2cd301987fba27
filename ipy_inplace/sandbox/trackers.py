"""TensorBoard and Weights & Biases, which write from threads and processes of their own."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ipy_inplace.sandbox import kinds
from ipy_inplace.sandbox.control import Control

if TYPE_CHECKING:
    from ipy_inplace.sandbox.copying import Copier, Rule

_EVENT_WRITERS = ("tensorboard.summary.writer.event_file_writer", "tensorboardX.event_file_writer")
_RUN_FUNCTIONS = """log save watch unwatch alert finish teardown login setup define_metric
    log_artifact use_artifact log_model use_model link_model mark_preempting""".split()  # noqa: SIM905


def _mute_event_writer(control: Control, module: Any) -> None:
    def create(original: Any, writer: Any, logdir: Any, *args: Any, **kwargs: Any) -> None:
        writer._logdir = str(logdir)
        os.makedirs(logdir, exist_ok=True)

    def add_event(*args: Any, **kwargs: Any) -> None:
        control.note("Nothing was logged to TensorBoard.")

    control.divert(module.EventFileWriter, "__init__", create)
    control.divert(module.EventFileWriter, "add_event", add_event)
    control.mute(module.EventFileWriter, "flush", "close", "reopen")


def _mute_embeddings(control: Control, module: Any) -> None:
    # Where TensorFlow is installed, its native code writes these files.
    control.mute(module.SummaryWriter, "add_embedding")


class _Record(dict[str, Any]):
    """A run's `config` or `summary`: a dict whose keys are also attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: object) -> None:
        self[name] = value

    def update(self, values: Any = None, allow_val_change: Any = None, **more: Any) -> None:  # type: ignore[override]
        is_mapping = values is None or isinstance(values, Mapping)
        super().update((values or {}) if is_mapping else vars(values), **more)

    def as_dict(self) -> dict[str, Any]:
        return dict(self)


class _SilentRun:
    """A wandb run that keeps its configuration and does nothing else."""

    def __init__(self, config: Any = None, name: str | None = None, **options: Any) -> None:
        self.config, self.summary = _Record(), _Record()
        self.config.update(config)
        self.name = self.id = name or "re-run"
        self.project, self.entity = options.get("project"), options.get("entity")
        self.step, self.resumed, self.offline, self.disabled = 0, False, True, True
        self.url = self.sweep_id = None
        self.settings = SimpleNamespace(mode="disabled")

    @property
    def dir(self) -> str:
        return tempfile.gettempdir()

    def log(self, data: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        self.summary.update(data)
        self.step += 1

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None

    def __enter__(self) -> _SilentRun:
        return self

    def __exit__(self, *error: object) -> None:
        return None


def _silent_copy(run: Any) -> _SilentRun:
    return _SilentRun(run.config.as_dict(), run.name, project=run.project)


def _mute_wandb(control: Control, wandb: Any) -> None:
    def make_current(run: _SilentRun) -> _SilentRun:
        control.note("Nothing was logged to Weights & Biases.")
        wandb.run, wandb.config, wandb.summary = run, run.config, run.summary
        return run

    def call(name: str) -> Callable[..., Any]:
        return lambda original, *args, **kw: wandb.run and getattr(wandb.run, name)(*args, **kw)

    for name in ("run", "config", "summary"):
        control.journal.keep(wandb, name)
    if (run := wandb.run) is not None:
        silent = control.replacements[id(run)] = make_current(_silent_copy(run))
        control.replacements[id(run.config)] = silent.config
    control.divert(wandb, "init", lambda original, *args, **kw: make_current(_SilentRun(**kw)))
    for name in _RUN_FUNCTIONS:
        control.divert(wandb, name, call(name))


def _copy_config(copier: Copier, config: Any) -> _Record:
    return _Record(copier.copy(config.as_dict()))


ADAPTERS: list[tuple[str, Callable[[Control, Any], None]]] = [
    *((name, _mute_event_writer) for name in _EVENT_WRITERS),
    ("torch.utils.tensorboard.writer", _mute_embeddings),
    ("wandb", _mute_wandb),
]

RULES: dict[Any, Rule] = {
    **{f"{name}.EventFileWriter": kinds.share for name in _EVENT_WRITERS},
    "wandb.sdk.wandb_run.Run": lambda copier, run: _silent_copy(run),
    "wandb.sdk.wandb_config.Config": _copy_config,
    "wandb.sdk.wandb_summary.SummaryDict": lambda copier, summary: _Record(),
}

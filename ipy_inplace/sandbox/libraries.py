"""Libraries whose effects go around the general guards. Each is adapted once it is imported."""

from __future__ import annotations

import builtins
import functools
import importlib
import os
import sys
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from ipy_inplace.sandbox import distributed, loaders, refusals, trackers
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.files import Files

_READ, _WRITE, _UPDATE = os.O_RDONLY, os.O_CREAT | os.O_TRUNC, os.O_CREAT | os.O_RDWR

# Functions that hand a path to native code: attribute, position and keyword of the path, access.
_NATIVE_FILES: dict[str, list[tuple[str, int, str, int]]] = {
    "torch": [
        ("_C.PyTorchFileWriter.__init__", 1, "file_name", _WRITE),
        ("_C.PyTorchFileReader.__init__", 1, "file_name", _READ),
        ("_C.ScriptModule.save", 1, "filename", _WRITE),
        ("_C.ScriptModule._save_for_mobile", 1, "filename", _WRITE),
        ("_C.ScriptFunction.save", 1, "filename", _WRITE),
        ("_C.import_ir_module", 1, "filename", _READ),
        ("_C._autograd._ProfilerResult.save", 1, "path", _WRITE),
    ],
    "numpy": [("fromfile", 0, "file", _READ)],
    "safetensors": [("serialize_file", 1, "filename", _WRITE)],
    "safetensors.torch": [
        ("serialize_file", 1, "filename", _WRITE),
        ("safe_open", 0, "filename", _READ),
    ],
    "safetensors.numpy": [
        ("serialize_file", 1, "filename", _WRITE),
        ("safe_open", 0, "filename", _READ),
    ],
    "tokenizers": [("Tokenizer.save", 1, "path", _WRITE)],
    "cv2": [("imwrite", 0, "filename", _WRITE), ("imread", 0, "filename", _READ)],
    "pyarrow.parquet": [("ParquetWriter.__init__", 1, "where", _WRITE)],
    "pyarrow.feather": [("write_feather", 1, "dest", _WRITE)],
    "soundfile": [("write", 0, "file", _WRITE)],
}


class Libraries:
    def __init__(self, control: Control, files: Files) -> None:
        self.on_import: Callable[[str], None] = lambda name: None
        self._control = control
        self._files = files
        self._pending: list[tuple[str, Callable[[Control, Any], None]]] = [
            *((name, self._divert_native_files) for name in _NATIVE_FILES),
            ("torch", self._divert_mapped_files),
            ("sqlite3", self._divert_sqlite),
            ("h5py", self._divert_hdf5),
            ("ssl", refusals.refuse_tls),
            ("zmq", refusals.refuse_zeromq),
            (
                "jupyter_client.session",
                lambda control, module: control.mute(module.Session, "send"),
            ),
            ("multiprocessing.process", refusals.refuse_new_processes),
            ("torch.utils.data", loaders.load_in_this_process),
            ("torch.distributed", distributed.refuse_collectives),
            ("pandas._config.config", lambda control, m: _keep_options(control, m._global_config)),
            ("tqdm.std", _mute_tqdm),
            ("matplotlib", _keep_plot_settings),
            ("matplotlib.pyplot", _hide_figures),
            ("comm.base_comm", lambda control, module: _mute_comm(control, module.BaseComm)),
            ("ipykernel.comm.comm", lambda control, module: _mute_comm(control, module.Comm)),
            ("ipywidgets.widgets.widget", _forget_widgets),
            *trackers.ADAPTERS,
        ]

    def install(self) -> None:
        self._adapt()
        self._control.divert(builtins, "__import__", self._import)
        self._control.divert(importlib, "import_module", self._import)

    def when_imported(self, name: str, adapt: Callable[[Control, Any], None]) -> None:
        self._pending.append((name, adapt))
        self._adapt()

    def _import(self, original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        known = len(sys.modules)
        module = original(name, *args, **kwargs)
        self.on_import(name)
        self.on_import(getattr(module, "__name__", name))
        if len(sys.modules) != known:
            self._adapt()
        return module

    def _adapt(self) -> None:
        for entry in list(self._pending):
            module = sys.modules.get(entry[0])
            is_loading = getattr(getattr(module, "__spec__", None), "_initializing", False)
            if module is not None and not is_loading and entry in self._pending:
                self._pending.remove(entry)
                entry[1](self._control, module)

    def _divert_native_files(self, control: Control, module: Any) -> None:
        for dotted, position, keyword, flags in _NATIVE_FILES[module.__name__]:
            *owners, name = dotted.split(".")
            owner = functools.reduce(lambda found, part: getattr(found, part, None), owners, module)
            control.divert(owner, name, functools.partial(self._call, position, keyword, flags))

    def _call(self, position: int, keyword: str, flags: int, /, *call: Any, **kwargs: Any) -> Any:
        original, *args = call
        if position < len(args):
            args[position] = self._files.real_path(args[position], flags)
        elif keyword in kwargs:
            kwargs[keyword] = self._files.real_path(kwargs[keyword], flags)
        return original(*args, **kwargs)

    def _divert_mapped_files(self, control: Control, module: Any) -> None:
        def map_file(original: Any, filename: Any, shared: Any = False, *a: Any, **k: Any) -> Any:
            path = self._files.real_path(filename, _UPDATE if shared else _READ)
            return original(path, shared, *a, **k)

        control.divert(module, "from_file", map_file)
        control.divert(module.UntypedStorage, "from_file", map_file)

    def _divert_sqlite(self, control: Control, module: Any) -> None:
        def connect(original: Any, database: Any, *args: Any, **kwargs: Any) -> Any:
            if database not in ("", ":memory:") and not kwargs.get("uri"):
                database = self._files.real_path(database, _UPDATE)
            return original(database, *args, **kwargs)

        control.divert(module, "connect", connect)
        control.divert(module.dbapi2, "connect", connect)

    def _divert_hdf5(self, control: Control, module: Any) -> None:
        def open_file(
            original: Any, file: Any, name: Any, mode: str = "r", *a: Any, **k: Any
        ) -> Any:
            flags = {"r": _READ, "w": _WRITE}.get(mode, _UPDATE)
            return original(file, self._files.real_path(name, flags), mode, *a, **k)

        control.divert(module.File, "__init__", open_file)


def _keep_options(control: Control, options: dict[str, Any]) -> None:
    control.journal.on_undo(options.update, options.copy())
    for group in options.values():
        if type(group) is dict:
            _keep_options(control, group)


def _mute_tqdm(control: Control, module: Any) -> None:
    # Closing a bar moves the others up, and the monitor thread is meant to outlive its bar.
    control.journal.set(module.tqdm, "_instances", weakref.WeakSet())
    control.journal.set(module.tqdm, "monitor_interval", 0)
    control.mute(module.tqdm, "refresh")


def _keep_plot_settings(control: Control, matplotlib: Any) -> None:
    # As a plain dict, because reading the backend would choose one.
    settings = {key: value for key, value in dict.items(matplotlib.rcParams) if key != "backend"}
    control.journal.on_undo(dict.update, matplotlib.rcParams, settings)
    control.mute(matplotlib, "use")


def _hide_figures(control: Control, pyplot: Any) -> None:
    """Give pyplot a list of figures of its own, drawn by a backend that shows nothing."""
    canvas = importlib.import_module("matplotlib.backends.backend_agg").FigureCanvasAgg

    def new_figure_manager(number: int, *args: Any, FigureClass: Any, **kwargs: Any) -> Any:
        return canvas.new_manager(FigureClass(*args, **kwargs), number)

    backend = SimpleNamespace(
        FigureCanvas=canvas,
        new_figure_manager=new_figure_manager,
        new_figure_manager_given_figure=lambda number, figure: canvas.new_manager(figure, number),
        draw_if_interactive=lambda: None,
        show=lambda *args, **kwargs: None,
    )
    registry = pyplot._pylab_helpers.Gcf
    control.journal.set(registry, "figs", type(registry.figs)())
    control.divert(pyplot, "_get_backend_mod", lambda original: backend)
    control.mute(pyplot, "switch_backend", "pause", "install_repl_displayhook")
    control.mute(pyplot, "uninstall_repl_displayhook")


def _mute_comm(control: Control, comm: type) -> None:
    control.mute(comm, "open", "send", "close", "on_msg", "on_close")


def _forget_widgets(control: Control, module: Any) -> None:
    registry = vars(module).get("_instances")
    control.journal.keep_contents(module.Widget.widgets if registry is None else registry)

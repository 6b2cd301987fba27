"""The kinds of object that need a rule of their own to be copied."""

from __future__ import annotations

import enum
import functools
import gc
import io
import logging
import os
import queue
import threading
import types
import weakref
from typing import Any

import numpy as np
import torch

from ipy_inplace.sandbox.copy import native, tensors
from ipy_inplace.sandbox.copy.copier import Copier, CopyRule, share
from ipy_inplace.sandbox.owners import is_users
from ipy_inplace.sandbox.packages import Trust
from ipy_inplace.torch_api import parts


def _method(copier: Copier, method: Any) -> Any:
    function, owner = copier.copy(method.__func__), copier.copy(method.__self__)
    is_same = function is method.__func__ and owner is method.__self__
    return method if is_same else types.MethodType(function, owner)


def _native_method(copier: Copier, method: Any) -> Any:
    owner = method.__self__
    is_function = owner is None or isinstance(owner, (types.ModuleType, type))
    if is_function or "pybind11" in type(owner).__module__ or type(owner).__name__ == "PyCapsule":
        return native.guarded(copier.control, method)
    copy = copier.copy(owner)
    return method if copy is owner else getattr(copy, method.__name__)


def _method_wrapper(copier: Copier, wrapper: Any) -> Any:
    function = copier.copy(wrapper.__func__)
    return wrapper if function is wrapper.__func__ else type(wrapper)(function)


def _property(copier: Copier, original: property) -> property:
    accessors = [original.fget, original.fset, original.fdel]
    getter, setter, deleter = copies = [copier.copy(accessor) for accessor in accessors]
    is_same = copies == accessors or type(original) is not property
    return original if is_same else property(getter, setter, deleter, original.__doc__)


def _cached_function(copier: Copier, original: Any) -> Any:
    """The entries cannot be read, so the copy starts empty."""
    function = original.__wrapped__
    if not is_users(function) and not isinstance(function, types.MethodType):
        if copier.control.packages.trust(original.__module__) is not Trust.OTHER:
            return original
        entries = [part for part in gc.get_referents(original) if type(part) is dict][:1]
        if entries and entries[0] and copier.are_atoms(entries[0].values()):
            return original  # answers such as whether a package is installed
    return functools.lru_cache(**original.cache_parameters())(copier.copy(function))


def _weak_reference(copier: Copier, reference: Any) -> Any:
    target = reference()
    if target is None or (copy := copier.copy(target)) is target:
        return reference
    return type(reference)(copy)


def _weak_proxy(copier: Copier, proxy: Any) -> Any:
    target = proxy.__init__.__self__
    return proxy if (copy := copier.copy(target)) is target else weakref.proxy(copy)


def _weak_container(copier: Copier, original: Any) -> Any:
    copy = copier.remember(original, type(original)())
    items = list(original.items() if hasattr(original, "items") else original)
    copy.update([copier.copy(item) for item in items])
    return copy


def _dict_view(copier: Copier, view: Any) -> Any:
    (mapping,) = gc.get_referents(view)
    if copier.copy(mapping) is mapping:
        return view
    if type(view) is types.MappingProxyType:
        return types.MappingProxyType(copier.copy(mapping))
    return getattr(copier.copy(mapping), type(view).__name__.partition("_")[2])()


def _thread_local(copier: Copier, original: Any) -> Any:
    copy = copier.remember(original, threading.local.__new__(type(original)))
    vars(copy).update(copier.copy(dict(vars(original))))
    return copy


def _simple_queue(copier: Copier, original: Any) -> Any:
    return queue.SimpleQueue() if original.empty() else copier.placeholder(original)


def _open_file(copier: Copier, file: Any) -> Any:
    """A file that is only read is opened again, at the same position."""
    if file.closed:
        return file
    if file.writable() or not os.path.samestat(os.fstat(file.fileno()), os.stat(str(file.name))):
        return copier.placeholder(file)
    is_text = isinstance(file, io.TextIOWrapper)
    options: dict[str, Any] = {"encoding": file.encoding, "errors": file.errors} if is_text else {}
    copy = open(file.name, "r" if is_text else "rb", **options)  # noqa: SIM115
    copy.seek(file.tell())
    return copy


def _storage(copier: Copier, original: torch.UntypedStorage) -> Any:
    # No torch function sees a write to a bare storage, so it is never shared.
    return copier.memory.storage(original, copier.is_training, is_written=True)


def _script_module(copier: Copier, original: Any) -> Any:
    """TorchScript keeps a module's tensors and submodules in C++."""
    copy = copier.remember(original, original.__copy__())
    for name in parts.script_members(original):
        copy.setattr(name, copier.copy(original.getattr(name)))
    return copy


def _script_wrapper(copier: Copier, original: Any) -> Any:
    if not isinstance(original, torch.jit.RecursiveScriptModule):
        return copier.by_fields(original)
    return parts.wrapped_script_module(copier.copy(parts.native_module_of(original)))


def _data_parallel(copier: Copier, original: Any) -> Any:
    # Its own protocol builds a new reducer. With several ranks, a re-run goes around that.
    is_alone = torch.distributed.get_world_size() == 1
    return copier.by_pickle_protocol(original) if is_alone else copier.by_fields(original)


def _shared_value(copier: Copier, original: Any) -> Any:
    value = original.get_obj()
    return type(original)(type(value).from_buffer_copy(value), threading.RLock())


def _image(copier: Copier, original: Any) -> Any:
    # Pickling would load an image that is still on disk, and close the original's file.
    is_on_disk = getattr(original, "fp", None) is not None
    return copier.by_fields(original) if is_on_disk else copier.by_pickle_protocol(original)


def _table_block(copier: Copier, original: Any) -> Any:
    copy = copier.by_pickle_protocol(original)
    references = copier.copy(original.refs)
    if copy is not original:
        copy.refs = references
    return copy


def _block_references(copier: Copier, original: Any) -> Any:
    """By these, pandas knows which tables share a column and must copy it before a write."""
    copy = type(original)()
    copier.later(lambda: copy.referenced_blocks.extend(copier.copy(original.referenced_blocks)))
    return copy


# A dotted name is a class, or a package of one or two levels. Nothing here is imported for it.
_IMMUTABLE: list[Any] = [
    *(enum.Enum, np.dtype, np.number, np.bool_, np.character, np.ufunc, slice),
    *(types.CodeType, types.EllipsisType, types.NotImplementedType, types.GenericAlias),
    *(types.UnionType, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.Size, torch.finfo),
    *(torch.SymInt, torch.SymFloat, torch.SymBool),
    *(torch.iinfo, torch.Stream, torch.Event, torch.ScriptFunction, *parts.OPERATORS),
    *("re.Pattern", "re.Match", "_abc._abc_data", "_struct.Struct", "_contextvars.ContextVar"),
    *("collections._tuplegetter", "_collections._tuplegetter", "dataclasses.Field", "_csv.Dialect"),
    *("datetime", "decimal.Decimal", "pathlib.PurePath", "pathlib._local.PurePath"),
    *("numpy._ArrayFunctionDispatcher", "pyarrow.lib.ChunkedArray", "pyarrow.lib.DataType"),
    *("typing._Final", "typing.TypeVar", "typing.NewType", "__future__._Feature"),
]
_GUARDED: list[Any] = [
    *("logging.Logger", "logging.Manager", "comm", "ipykernel"),
    "IPython.core.display_functions.DisplayHandle",
    *("IPython.core.interactiveshell.InteractiveShell", "IPython.core.autocall.IPyAutocall"),
    "traitlets.traitlets.BaseDescriptor",
    "torch.distributed.distributed_c10d.ProcessGroup",
    "torch.distributed.device_mesh.DeviceMesh",
]
# These look like plain objects, but hold a process or a descriptor as a number.
_HANDLES = ["subprocess.Popen", "multiprocessing", "selectors", "asyncio"]
_HANDLES += ["concurrent.futures.process.ProcessPoolExecutor"]
RULES: dict[Any, CopyRule] = {
    **dict.fromkeys([*_IMMUTABLE, *_GUARDED], share),
    **dict.fromkeys(parts.COMPILER, share),  # a copy would miss its cache
    **dict.fromkeys(_HANDLES, Copier.placeholder),
    **dict.fromkeys([io.TextIOWrapper, io.BufferedReader, io.BufferedWriter], _open_file),
    **dict.fromkeys([io.BufferedRandom, io.FileIO], _open_file),
    **dict.fromkeys([type({}.keys()), type({}.values()), type({}.items())], _dict_view),
    **dict.fromkeys([weakref.WeakKeyDictionary, weakref.WeakValueDictionary], _weak_container),
    **dict.fromkeys([types.BuiltinMethodType, types.MethodWrapperType], _native_method),
    **dict.fromkeys(weakref.ProxyTypes, _weak_proxy),
    types.MethodType: _method,
    types.MappingProxyType: _dict_view,
    staticmethod: _method_wrapper,
    classmethod: _method_wrapper,
    property: _property,
    type(functools.cache(len)): _cached_function,
    weakref.ref: _weak_reference,
    weakref.WeakSet: _weak_container,
    type(threading.Lock()): lambda copier, lock: threading.Lock(),
    type(threading.RLock()): lambda copier, lock: threading.RLock(),
    threading.Thread: Copier.by_fields,  # the copy is a thread that has ended
    threading.local: _thread_local,
    queue.SimpleQueue: _simple_queue,
    torch.Tensor: tensors.copy_tensor,
    np.ndarray: tensors.copy_array,
    logging.Handler: lambda copier, it: copier.by_fields(it) if is_users(it) else it,
    torch.UntypedStorage: _storage,
    torch.ScriptModule: _script_module,
    torch.jit.ScriptModule: _script_wrapper,
    torch.nn.parallel.DistributedDataParallel: _data_parallel,
    parts.COMPILED_MODULE: Copier.by_fields,
    "multiprocessing.synchronize.Lock": lambda copier, lock: threading.Lock(),
    "multiprocessing.synchronize.RLock": lambda copier, lock: threading.RLock(),
    "multiprocessing.sharedctypes.SynchronizedBase": _shared_value,
    "PIL.Image.Image": _image,
    **dict.fromkeys(["asyncio.locks", "asyncio.queues"], Copier.by_fields),
    # This drops the cached hash table.
    **dict.fromkeys(["pandas.core.indexes.base.Index", "pandas.Index"], Copier.by_pickle_protocol),
    "pandas._libs.internals.Block": _table_block,
    "pandas._libs.internals.BlockValuesRefs": _block_references,
}

"""Stand-ins for what was not copied. They end the re-run when it really uses them."""

from __future__ import annotations

import operator
import sys
from collections import ChainMap, UserDict
from collections.abc import Callable
from typing import Any

from ipy_inplace.source.ownership import is_ours

_BINARY = "add sub mul matmul truediv floordiv mod divmod pow and or xor lshift rshift".split()  # noqa: SIM905
_OTHERS = """call getitem setitem delitem contains len iter next reversed enter exit aenter aexit
    aiter anext await neg pos abs invert int float round index lt le gt ge setattr delattr fspath
    instancecheck subclasscheck""".split()  # noqa: SIM905


class Placeholder:
    """Calls `use` at any operation, and applies that operation to what `use` returns."""

    __slots__ = ("__weakref__", "_use")

    def __init__(self, use: Callable[[], object]) -> None:
        object.__setattr__(self, "_use", use)

    def __getattr__(self, name: str) -> Any:
        # Looking through the namespace for a tensor's name is not a use.
        if is_ours(sys._getframe(1).f_code.co_filename):
            raise AttributeError(name)
        return getattr(self._use(), name)

    def __bool__(self) -> bool:
        return True

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._use().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*_used(args), **{key: _used(value) for key, value in (kwargs or {}).items()})


def _used(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_used, value))
    return value._use() if issubclass(type(value), Placeholder) else value


def _forwarder(name: str) -> Callable[..., Any]:
    def forward(self: Placeholder, *args: Any, **kwargs: Any) -> Any:
        used, args = self._use(), _used(args)
        if name in vars(operator):
            return getattr(operator, name)(used, *args, **kwargs)
        return getattr(type(used), name)(used, *args, **kwargs)

    return forward


for _name in [*_OTHERS, *(prefix + name for name in _BINARY for prefix in ("", "r", "i"))]:
    setattr(Placeholder, f"__{_name}__", _forwarder(f"__{_name}__"))


def views_of_sys(take: Callable[[Any], Any]) -> dict[int, Any]:
    """Return stand-ins for `sys` and `sys.modules`, by id, that hand out modules as imports do."""

    class Modules(UserDict[str, Any]):
        def __getitem__(self, name: str) -> Any:
            return take(self.data[name])

    class Sys(Placeholder):
        modules = Modules()

    Sys.modules.data = ChainMap({}, sys.modules)  # type: ignore[assignment]  # so no entry lands
    return {id(sys): Sys(lambda: sys), id(sys.modules): Sys.modules}

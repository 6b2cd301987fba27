"""How far a re-run trusts each package. What is not named here gets the least trust."""

from __future__ import annotations

import enum
import functools
import sys
from collections.abc import Collection
from types import FrameType

from ipy_inplace.source.ownership import is_library


class Trust(enum.Enum):
    BASE = enum.auto()
    """Runs as it is. Its effects and settings have guards of their own."""
    LISTED = enum.auto()
    """Its native code only computes. Its Python state is put back."""
    OTHER = enum.auto()
    """Its Python state is put back, and its native code is out of reach."""


_TORCH = "torch functorch torchgen triton optree sympy mpmath typing_extensions numpy"
_JUPYTER = "IPython ipykernel jupyter_client comm traitlets tornado ipy_inplace"
_LISTED = "pandas scipy sklearn PIL torchvision tokenizers safetensors regex yaml markupsafe psutil"
_PARTS_OF_THEM = "ctypes _ctypes pandas.io torch.hub torch.backends.mha torch.utils.tensorboard"

_TRUST = {
    **dict.fromkeys([*sys.stdlib_module_names, *_TORCH.split(), *_JUPYTER.split()], Trust.BASE),
    **dict.fromkeys([*_LISTED.split(), "ml_dtypes"], Trust.LISTED),
    **dict.fromkeys(_PARTS_OF_THEM.split(), Trust.OTHER),
}


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


@functools.lru_cache(maxsize=4096)
def _listed_trust(module: str) -> Trust:
    if module.startswith("_sysconfigdata_"):  # standard, but named after the platform
        return Trust.BASE
    while module not in _TRUST and "." in module:
        module = module.rpartition(".")[0]
    return _TRUST.get(module, Trust.OTHER)


class Packages:
    """The list, with the packages that the user has allowed to run for real."""

    def __init__(self, allowed: Collection[str] = ()) -> None:
        self.allowed = frozenset(allowed)

    def trust(self, module: object) -> Trust:
        """Of a library's module, by its name."""
        if not isinstance(module, str) or package_of(module).lstrip("_") in self.allowed:
            return Trust.BASE
        return _listed_trust(module)

    def is_base(self, module: object) -> bool:
        return self.trust(module) is Trust.BASE


def runs_as_it_is(frame: FrameType) -> bool:
    """Whether a frame runs code of torch, Jupyter or the standard library."""
    is_base = Packages().is_base(frame.f_globals.get("__name__"))
    return is_base and is_library(frame.f_code.co_filename)


def callers(frames: list[FrameType]) -> list[str]:
    """The modules of the frames, innermost first, out to the user's own code."""
    modules = []
    for frame in frames:
        if not is_library(frame.f_code.co_filename):
            break
        modules.append(str(frame.f_globals.get("__name__")))
    return [module for module in modules if package_of(module) not in ("ipy_inplace", "IPython")]

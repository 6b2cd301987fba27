"""What an instance holds, judging by its class."""

from __future__ import annotations

import struct
import weakref
from types import MemberDescriptorType
from typing import Any

from ipy_inplace.sandbox.owners import HEAP_TYPE

_POINTER = struct.calcsize("P")
_MANAGED_DICT = 1 << 4
_native_bases: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


def native_base(cls: Any) -> Any:
    """The nearest base that keeps state outside `__dict__` and `__slots__`, or `object`."""
    if not cls.__flags__ & HEAP_TYPE:
        return cls
    if cls not in _native_bases:
        base = cls
        while base.__flags__ & HEAP_TYPE and not _adds_native_state(base):
            base = base.__base__
        _native_bases[cls] = cls.__mro__.index(base)  # the class itself would keep its key alive
    return cls.__mro__[_native_bases[cls]]


def slots_of(cls: type) -> list[MemberDescriptorType]:
    return [slot for base in cls.__mro__ if "__slots__" in vars(base) for slot in _own_slots(base)]


def _own_slots(cls: type) -> list[MemberDescriptorType]:
    values = vars(cls).values() if vars(cls).get("__slots__") else ()
    return [value for value in values if type(value) is MemberDescriptorType]


def _adds_native_state(cls: Any) -> bool:
    base = cls.__base__
    adds_dict = cls.__dictoffset__ and not (base.__dictoffset__ or cls.__flags__ & _MANAGED_DICT)
    adds_weak_list = cls.__weakrefoffset__ > 0 and not base.__weakrefoffset__
    fields = len(_own_slots(cls)) + bool(adds_dict) + adds_weak_list
    return cls.__basicsize__ > base.__basicsize__ + fields * _POINTER

"""A deep copy that keeps what `copy.deepcopy` loses.

Python objects are copied field by field, because `__getstate__` and `__deepcopy__` tend to drop
hooks and break aliases. Only objects with native state go through the pickle protocol. Whatever
fails becomes a placeholder.

A library's own objects must keep their identity, since it compares them with `is`. While `keeping`,
an object stays where it is, its parts are replaced by their copies, and the journal puts them back.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import itertools
import operator
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from copy import _reconstruct  # type: ignore[attr-defined]
from types import ModuleType, NoneType
from typing import Any

import torch

from ipy_inplace.core.journal import Journal, replaced
from ipy_inplace.core.outcomes import Reason, Refusal
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.copy import native
from ipy_inplace.sandbox.copy.finalizers import disarm, finalizer_of
from ipy_inplace.sandbox.copy.layouts import native_base, slots_of
from ipy_inplace.sandbox.copy.memory import Memory
from ipy_inplace.sandbox.copy.monkeypatches import Monkeypatches
from ipy_inplace.sandbox.copy.placeholders import Placeholder
from ipy_inplace.sandbox.membership import current
from ipy_inplace.sandbox.outcomes import OUT_OF_MEMORY
from ipy_inplace.sandbox.owners import HEAP_TYPE, is_users_class
from ipy_inplace.sandbox.packages import Trust, package_of
from ipy_inplace.source.ownership import is_users_module, module_globals
from ipy_inplace.torch_api.state import is_out_of_memory

CopyRule = Callable[[Any, Any], Any]
"""Takes the copier and an original, and gives the copy."""

ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes, range, object, torch.dtype})

_MAX_DEPTH = 50  # deeper objects are filled in later, so that a long chain needs no long stack
_EXTRA_FRAMES = 3000
_CONTAINERS = (object, dict, OrderedDict, defaultdict, list, set, deque)
# A thread may be waiting on these, so the re-run must have others.
_SYNCHRONISING = ("queue", "threading", "concurrent", "asyncio")


def share(copier: Copier, original: Any) -> Any:
    return original


class Copier:
    """Copies each object once, by the rule for its class."""

    def __init__(
        self, control: Control, memory: Memory, journal: Journal, rules: dict[Any, CopyRule]
    ) -> None:
        """`rules` are keyed by a class or by its dotted name, and cover its subclasses."""
        self.control = control
        self.memory = memory
        self.journal = journal
        self.monkeypatches = Monkeypatches(journal)
        self.memo: dict[int, Any] = dict(control.replacements)
        self.counters: dict[object, torch.Tensor] = {}
        self.is_training = False
        """Whether the tensors now reached are ones that an optimizer's step writes."""
        self.is_keeping = False
        self.is_busy = False
        self.variable: str | None = None
        self._rules = rules
        self._rule_of: dict[type, tuple[CopyRule, bool]] = {}
        self._library_globals: dict[str, set[int]] = {}
        self._originals: list[object] = []  # held, so that no id in the memo is used again
        self._later: deque[tuple[str | None, bool, bool, Callable[[], object]]] = deque()
        self._depth = 0
        self._rebuilding = 0

    def copy(self, original: Any) -> Any:
        cls = type(original)
        if cls in ATOMS or (cls is tuple and ATOMS.issuperset(map(type, original))):
            return original
        if id(original) in self.memo:
            return self.memo[id(original)]
        if cls is list and not self.is_keeping and ATOMS.issuperset(map(type, original)):
            return self.remember(original, original.copy())
        self.control.check()
        self._depth += 1
        try:
            rule, can_stay = self._rule_of.get(cls) or self._find_rule(cls)
            copy = self._keep(original) if can_stay and self.is_keeping else rule(self, original)
        except Exception as error:
            if is_out_of_memory(error):
                self.control.give_up(OUT_OF_MEMORY)
            copy = self.placeholder(original)
        finally:
            self._depth -= 1
        return self.remember(original, copy)

    def remember(self, original: object, copy: Any) -> Any:
        self.memo[id(original)] = self.memo[id(copy)] = copy
        self._originals.append(original)
        return copy

    def later(self, step: Callable[[], object], variable: str | None = None) -> None:
        self._later.append((variable or self.variable, self.is_training, self.is_keeping, step))

    def finish(self) -> None:
        """Take the steps that were left for later."""
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + _EXTRA_FRAMES)
        self.is_busy = True
        try:
            while self._later:
                self.variable, self.is_training, self.is_keeping, step = self._later.popleft()
                step()
        except Exception as error:
            self.control.give_up(Reason(Refusal.COPY_FAILED, repr(error), self.variable))
        finally:
            self.variable, self.is_training, self.is_keeping = None, False, False
            self.is_busy = False
            sys.setrecursionlimit(limit)

    def keeping(self, is_keeping: bool = True) -> AbstractContextManager[None]:
        return replaced(self, "is_keeping", is_keeping)

    def training(self, is_training: bool = True) -> AbstractContextManager[None]:
        return replaced(self, "is_training", self.is_training or is_training)

    @staticmethod
    def are_atoms(items: Iterable[object]) -> bool:
        return ATOMS.issuperset(map(type, items))

    def placeholder(self, original: object) -> Any:
        control, copier, cls = self.control, weakref.ref(self), type(original)
        package = package_of(cls.__module__).lstrip("_")
        if package in control.packages.allowed:
            return original
        name = cls.__name__ if package in ("builtins", "main__") else f"{package}.{cls.__name__}"
        reason = Reason(Refusal.UNCOPIED_OBJECT, name, self.variable, is_part=self._depth != 1)
        owner = package if control.packages.trust(cls.__module__) is Trust.OTHER else None

        def use() -> object:
            if current() is control:
                if getattr(copier(), "is_busy", False):  # nor can what is rebuilt around it
                    raise TypeError(f"{name} cannot be copied")
                if not (owner and control.is_vouched_for(owner)):
                    control.refuse(reason, owner)
            return original

        return Placeholder(use)

    def _keep(self, original: Any) -> Any:
        self.remember(original, original)
        if self._depth > _MAX_DEPTH:
            self.later(lambda: self.swap_parts(original))
        else:
            self.swap_parts(original)
        return original

    def swap_parts(self, owner: Any) -> None:
        """Put copies into an object in place of its parts, until the journal is undone."""
        cls = type(owner)
        for slot in slots_of(cls):
            with contextlib.suppress(AttributeError):  # an empty slot
                value = slot.__get__(owner)
                self.journal.on_undo(slot.__set__, owner, value)
                slot.__set__(owner, self.copy(value))
        if cls.__dictoffset__:
            attributes = object.__getattribute__(owner, "__dict__")
            if (copied := self.copy(attributes)) is not attributes:
                self.journal.on_undo(object.__setattr__, owner, "__dict__", attributes)
                object.__setattr__(owner, "__dict__", copied)
        if (base := native_base(cls)) is not object:
            parts = _parts(base, owner)
            self.journal.on_undo(_set_parts, base, owner, parts)
            _set_parts(base, owner, self._copies(parts))

    def copy_attributes(self, original: object, copy: object) -> None:
        for slot in slots_of(type(original)):
            with contextlib.suppress(AttributeError):  # an empty slot
                slot.__set__(copy, self.copy(slot.__get__(original)))
        if type(original).__dictoffset__:
            attributes = object.__getattribute__(original, "__dict__")
            if attributes is original:  # the idiom `self.__dict__ = self`
                object.__setattr__(copy, "__dict__", copy)
                return
            copied = object.__getattribute__(copy, "__dict__")
            self.memo.setdefault(id(attributes), copied)
            for name, value in list(attributes.items()):
                copied[name] = self.copy(value)

    def by_fields(self, original: Any) -> Any:
        cls = type(original)
        base = native_base(cls)
        copy = self.remember(original, base.__new__(cls))
        if cls is not base and finalizer_of(cls):
            disarm(copy)
        can_wait = not self._rebuilding and cls.__hash__ in (None, object.__hash__)
        if self._depth > _MAX_DEPTH and can_wait:
            with self.keeping(False):
                self.later(lambda: self._fill(base, original, copy))
        elif self.is_keeping:
            with self.keeping(False):
                self._fill(base, original, copy)
        else:
            self._fill(base, original, copy)
        return copy

    def by_pickle_protocol(self, original: Any) -> Any:
        self._rebuilding += 1  # `__setstate__` needs its state complete, however deep that is
        try:
            with self.keeping(False):
                return self._rebuild(original)
        finally:
            self._rebuilding -= 1

    def _rebuild(self, original: Any) -> Any:
        reducer = copyreg.dispatch_table.get(type(original))
        recipe = reducer(original) if reducer else original.__reduce_ex__(4)
        if isinstance(recipe, str):  # the name of a global
            return original
        parts: Any = (*recipe, None, None, None, None)
        make, arguments, state, items, pairs, set_state = parts[:6]
        make, arguments = self.copy(make), self.copy(arguments)
        copy = make(*arguments)
        if self.remember(original, copy) is not original:
            disarm(copy)
        state, items, pairs = self.copy([state, list(items or ()), list(pairs or ())])
        if copy is original:
            return original
        if set_state and state is not None:
            set_state(copy, state)
        return _reconstruct(
            original, None, lambda: copy, (), None if set_state else state, items, pairs
        )

    def _fill(self, base: Any, original: Any, copy: Any) -> None:
        if base is not type(original) or base is OrderedDict:
            self.copy_attributes(original, copy)
        if base is defaultdict:
            copy.default_factory = self.copy(original.default_factory)
        elif base is deque:
            deque.__init__(copy, (), original.maxlen)
        if base is not object:
            _set_parts(base, copy, self._copies(_parts(base, original)))

    def _copies(self, items: list[Any]) -> list[Any]:
        return items if self.are_atoms(items) else [self.copy(item) for item in items]

    def _copy_frozen(self, original: Any) -> Any:
        cls = type(original)
        base = tuple if issubclass(cls, tuple) else frozenset
        items = list(base.__iter__(original))
        copies = self._copies(items)
        if id(original) in self.memo:  # it contains itself
            return self.memo[id(original)]
        if not cls.__dictoffset__ and list(map(id, copies)) == list(map(id, items)):
            return original
        copy = self.remember(original, base.__new__(cls, copies))
        if cls is not base:
            self.copy_attributes(original, copy)
        return copy

    def _find_rule(self, cls: type) -> tuple[CopyRule, bool]:
        """The rule, and whether an instance can stay in place while `keeping`."""
        is_users = is_users_class(cls)
        if cls.__flags__ & HEAP_TYPE:
            self.later(lambda: self.copy(cls))
        listed = self._listed_rule(cls)
        rule = listed or self._rule_by_layout(cls)
        can_stay = not (listed or is_users) and rule is Copier.by_fields
        can_stay &= package_of(cls.__module__) not in _SYNCHRONISING
        if issubclass(cls, torch.optim.Optimizer):
            rule = functools.partial(_as_training_state, rule)
        elif not is_users and cls.__module__ != "builtins" and (can_stay or listed is None):
            rule = functools.partial(Copier._unless_singleton, rule=rule, can_stay=can_stay)
        return self._rule_of.setdefault(cls, (rule, can_stay))

    def _rule_by_layout(self, cls: type) -> CopyRule:
        base = native_base(cls)
        if base in _CONTAINERS:
            return Copier.by_fields
        if base in (tuple, frozenset):
            return Copier._copy_frozen
        if native.is_function_type(cls):
            return lambda copier, function: native.guarded(copier.control, function)
        is_closed = any(native.is_closed(self.control.packages, each) for each in (cls, base))
        return Copier.placeholder if is_closed else Copier.by_pickle_protocol

    def _listed_rule(self, cls: type) -> CopyRule | None:
        # One of the user's modules may have the name of a library.
        bases = [base for base in cls.__mro__ if not is_users_class(base)]
        keys = [key for base in bases for key in (base, f"{base.__module__}.{base.__name__}")]
        paths = [str(base.__module__).split(".") for base in bases]
        keys += [".".join(path[:levels]) for path in paths for levels in (2, 1)]
        return next((self._rules[key] for key in keys if key in self._rules), None)

    def _unless_singleton(self, original: object, rule: CopyRule, can_stay: bool) -> Any:
        """A library compares its own globals by identity, as with `dataclasses.MISSING`."""
        name = type(original).__module__
        if name not in self._library_globals:
            module = sys.modules.get(name)
            is_library = isinstance(module, ModuleType) and not is_users_module(module)
            values = module_globals(module).values() if module and is_library else ()
            self._library_globals[name] = set(map(id, values))
        if id(original) not in self._library_globals[name]:
            return rule(self, original)
        if self.control.packages.trust(name) is Trust.BASE:
            self.monkeypatches.named.append(original)
            return original
        with self.keeping():
            return self._keep(original) if can_stay else rule(self, original)


def _parts(base: Any, container: Any) -> list[Any]:
    """The items, or the keys and values in turn, whatever a subclass makes of iterating."""
    if issubclass(base, dict):
        return list(itertools.chain.from_iterable(base.items(container)))
    return list(base.__iter__(container))


def _set_parts(base: Any, container: Any, parts: list[Any]) -> None:
    now = _parts(base, container)
    if len(now) == len(parts) and all(map(operator.is_, now, parts)):
        return
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(parts[::2], parts[1::2], strict=True):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, parts)


def _as_training_state(rule: CopyRule, copier: Copier, original: object) -> Any:
    with copier.training():
        return rule(copier, original)

"""A deep copy that keeps what `copy.deepcopy` loses.

Python objects are copied field by field, because `__getstate__` and `__deepcopy__` tend to drop
hooks and break aliases. Only objects with native state go through the pickle protocol. Whatever
fails becomes a placeholder.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType, NoneType
from typing import Any

import numpy as np
import torch

from ipy_inplace.records import quoted
from ipy_inplace.sandbox import kinds, tensors
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.finalizers import disarm, finalizer_of
from ipy_inplace.sandbox.layouts import native_base, slots_of
from ipy_inplace.sandbox.membership import current
from ipy_inplace.sandbox.memory import Memory
from ipy_inplace.sandbox.owners import HEAP_TYPE, is_users_class
from ipy_inplace.sandbox.placeholders import Placeholder
from ipy_inplace.source.ownership import is_users_module, module_globals

Rule = Callable[[Any, Any], Any]
"""Takes the copier and an original, and gives the copy."""

ATOMS = frozenset({NoneType, bool, int, float, complex, str, bytes, range, object, torch.dtype})

_MAX_DEPTH = 50  # deeper objects are filled in later, so that a long chain needs no long stack
_EXTRA_FRAMES = 3000


class Copier:
    def __init__(self, control: Control, memory: Memory, rules: dict[Any, Rule]) -> None:
        """`rules` are keyed by a class or by its dotted name, and cover its subclasses."""
        self.control = control
        self.memory = memory
        self.memo: dict[int, Any] = dict(control.replacements)
        self.counters: dict[object, torch.Tensor] = {}
        self.is_training = False
        """Whether the tensors now reached are likely to be written, and so are never shared."""
        self.variable: str | None = None
        self._rules = rules
        self._rule_of: dict[type, Rule] = {}
        self._library_globals: dict[str, set[int]] = {}
        self._originals: list[object] = []  # held, so that no id in the memo is used again
        self._later: deque[tuple[str | None, bool, Callable[[], object]]] = deque()
        self._depth = 0
        self._rebuilding = 0
        self._is_finished = [False]

    def copy(self, original: Any) -> Any:
        cls = type(original)
        if cls in ATOMS or (cls is tuple and ATOMS.issuperset(map(type, original))):
            return original
        if id(original) in self.memo:
            return self.memo[id(original)]
        if cls is list and ATOMS.issuperset(map(type, original)):
            return self.remember(original, original.copy())
        self.control.check()
        self._depth += 1
        try:
            rule = self._rule_of.get(cls) or self._rule_of.setdefault(cls, self._find_rule(cls))
            copy = rule(self, original)
        except (MemoryError, torch.OutOfMemoryError):
            self.control.decline("the copy does not fit in free memory")
        except Exception:
            copy = self.placeholder(original)
        finally:
            self._depth -= 1
        return self.remember(original, copy)

    def remember(self, original: object, copy: Any) -> Any:
        self.memo[id(original)] = copy
        self._originals.append(original)
        return copy

    def later(self, step: Callable[[], object], variable: str | None = None) -> None:
        self._later.append((variable or self.variable, self.is_training, step))

    def finish(self) -> None:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + _EXTRA_FRAMES)
        try:
            while self._later:
                self.variable, self.is_training, step = self._later.popleft()
                step()
        except Exception as error:
            subject = quoted(self.variable) if self.variable else "the state"
            self.control.decline(f"copying {subject} raised {quoted(repr(error))}", self.variable)
        finally:
            sys.setrecursionlimit(limit)
        self._is_finished[0] = True

    @contextlib.contextmanager
    def training(self, is_training: bool = True) -> Iterator[None]:
        before = self.is_training
        self.is_training |= is_training
        try:
            yield
        finally:
            self.is_training = before

    @staticmethod
    def are_atoms(items: Iterable[object]) -> bool:
        return ATOMS.issuperset(map(type, items))

    def placeholder(self, original: object) -> Placeholder:
        control, variable, is_finished = self.control, self.variable, self._is_finished
        kind, is_top = kinds.describe(type(original)), self._depth == 1 and variable is not None
        if variable is None:
            subject = kind
        else:
            subject = f"{quoted(variable)}, {kind}" if is_top else f"{kind} in {quoted(variable)}"

        def use() -> object:
            if current() is control:
                if not is_finished[0]:  # what is being rebuilt around it cannot be copied either
                    raise TypeError(f"{kind} cannot be copied")
                control.decline(f"it would use {subject}, which cannot be copied", variable)
            return original

        return Placeholder(use)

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
            self.later(lambda: self._fill(base, original, copy))
        else:
            self._fill(base, original, copy)
        return copy

    def by_pickle_protocol(self, original: Any) -> Any:
        self._rebuilding += 1  # `__setstate__` needs its state complete, however deep that is
        try:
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
        # A survey hands back originals, and nothing may be built from those.
        copy = original if self.memory.is_surveying else make(*arguments)
        if self.remember(original, copy) is not original:
            disarm(copy)
        state, items, pairs = self.copy([state, list(items or ()), list(pairs or ())])
        if copy is original or self.memory.is_surveying:
            return original
        if state is not None:
            (set_state or getattr(type(copy), "__setstate__", _set_fields))(copy, state)
        for item in items:
            copy.append(item)
        for key, value in pairs:
            copy[key] = value
        return copy

    def _fill(self, base: Any, original: Any, copy: Any) -> None:
        if base is not type(original) or base is OrderedDict:
            self.copy_attributes(original, copy)
        if base is object:
            return
        if issubclass(base, dict):
            if base is defaultdict:
                copy.default_factory = self.copy(original.default_factory)
            for key, value in list(base.items(original)):
                base.__setitem__(copy, self.copy(key), self.copy(value))
            return
        items = list(base.__iter__(original))
        if not self.are_atoms(items):
            items = [self.copy(item) for item in items]
        base.__init__(copy, items, *([original.maxlen] if base is deque else []))

    def _copy_frozen(self, original: Any) -> Any:
        cls = type(original)
        base = tuple if issubclass(cls, tuple) else frozenset
        items = list(base.__iter__(original))
        copies = items if self.are_atoms(items) else [self.copy(item) for item in items]
        if id(original) in self.memo:  # it contains itself
            return self.memo[id(original)]
        if not cls.__dictoffset__ and list(map(id, copies)) == list(map(id, items)):
            return original
        copy = self.remember(original, base.__new__(cls, copies))
        if cls is not base:
            self.copy_attributes(original, copy)
        return copy

    def _find_rule(self, cls: type) -> Rule:
        is_users = is_users_class(cls)
        if cls.__flags__ & HEAP_TYPE:
            self.later(lambda: self.copy(cls))
        rule = self._listed_rule(cls) or _rule_by_layout(cls)
        if issubclass(cls, torch.optim.Optimizer):
            return functools.partial(_as_training_state, rule)
        if is_users or cls.__module__ == "builtins" or rule is kinds.share:
            return rule
        return functools.partial(Copier._unless_singleton, rule=rule)

    def _listed_rule(self, cls: type) -> Rule | None:
        # One of the user's modules may have the name of a library.
        bases = [base for base in cls.__mro__ if not is_users_class(base)]
        keys = [key for base in bases for key in (base, f"{base.__module__}.{base.__name__}")]
        paths = [str(base.__module__).split(".") for base in bases]
        keys += [".".join(path[:levels]) for path in paths for levels in (2, 1)]
        return next((self._rules[key] for key in keys if key in self._rules), None)

    def _unless_singleton(self, original: object, rule: Rule) -> Any:
        """A library compares its own globals by identity, as with `dataclasses.MISSING`."""
        name = type(original).__module__
        if name not in self._library_globals:
            module = sys.modules.get(name)
            is_library = isinstance(module, ModuleType) and not is_users_module(module)
            values = module_globals(module).values() if module and is_library else ()
            self._library_globals[name] = set(map(id, values))
        return original if id(original) in self._library_globals[name] else rule(self, original)


def _rule_by_layout(cls: type) -> Rule:
    if issubclass(cls, torch.Tensor):
        return tensors.copy_tensor
    if issubclass(cls, np.ndarray):
        return tensors.copy_array
    base = native_base(cls)
    if base in (object, dict, OrderedDict, defaultdict, list, set, deque):
        return Copier.by_fields
    return Copier._copy_frozen if base in (tuple, frozenset) else Copier.by_pickle_protocol


def _as_training_state(rule: Rule, copier: Copier, original: object) -> Any:
    with copier.training():
        return rule(copier, original)


def _set_fields(instance: object, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(instance).update(attributes)
    for name, value in (slots or {}).items():
        setattr(instance, name, value)

"""DataLoaders: run their workers in this process, and copy their iterators."""

from __future__ import annotations

import copy
import itertools
import random
from types import GeneratorType
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, RandomSampler

from ipy_inplace.core.outcomes import Deviation
from ipy_inplace.sandbox.control import Control
from ipy_inplace.sandbox.copy.copier import Copier, CopyRule
from ipy_inplace.torch_api import parts


def _copy_generator(copier: Copier, generator: Any) -> Any:
    """No generator can be copied, but what is left of one of torch's samplers can be told."""
    frame = generator.gi_frame
    if frame is None:
        return generator  # exhausted
    if frame.f_globals.get("__name__") != BatchSampler.__module__:
        return copier.placeholder(generator)
    sampler = frame.f_locals["self"]
    if not generator.gi_suspended:
        return itertools.chain(copier.copy(sampler))  # which starts it only when asked
    if isinstance(sampler, BatchSampler):
        indices = copier.copy(frame.f_locals["sampler_iter"])
        return iter(BatchSampler(indices, sampler.batch_size, sampler.drop_last))
    draws_again = isinstance(sampler, RandomSampler) and (
        sampler.replacement or sampler.num_samples != len(sampler.data_source)
    )
    if generator.gi_yieldfrom is None or draws_again:
        return copier.placeholder(generator)
    return copier.copy(generator.gi_yieldfrom)


RULES: dict[Any, CopyRule] = {
    GeneratorType: _copy_generator,
    parts.WORKER_ITERATOR: Copier.placeholder,
}


def load_in_this_process(control: Control) -> None:
    def iterate(original: Any, loader: Any) -> Any:
        if not loader.num_workers:
            return original(loader)
        control.deviations.add(Deviation.NO_WORKERS)
        single = copy.copy(loader)
        parts.without_workers(single)
        iterator = original(single)
        _Workers(iterator, loader.num_workers)
        return iterator

    control.divert(torch.utils.data.DataLoader, "__iter__", iterate)


class _Workers:
    """Fetches as workers do: in turn, each with random streams that the main process never sees."""

    def __init__(self, iterator: Any, count: int) -> None:
        """It takes the place of the iterator's own fetcher."""
        self._fetcher, base_seed = parts.exchange_fetcher(iterator, self)
        self._states = [_seeded(base_seed, worker) for worker in range(count)]

    def fetch(self, index: Any) -> Any:
        main = _swap_streams(self._states.pop(0))
        try:
            return self._fetcher.fetch(index)
        finally:
            self._states.append(_swap_streams(main))


def _seeded(base_seed: int, worker: int) -> tuple[Any, ...]:
    numpy_seed = parts.numpy_seed_of_worker(base_seed, worker)
    return (
        random.Random(base_seed + worker).getstate(),
        np.random.RandomState(numpy_seed).get_state(),
        torch.Generator().manual_seed(base_seed + worker).get_state(),
    )


def _swap_streams(states: tuple[Any, ...]) -> tuple[Any, ...]:
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    return before

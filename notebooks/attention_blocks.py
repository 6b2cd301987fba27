"""A small attention block for `helper-module.ipynb`. `drop_weak_links` has a bug on purpose."""

import torch
from torch import nn


def drop_weak_links(weights: torch.Tensor, floor: float) -> torch.Tensor:
    weights.masked_fill_(weights < floor, 0.0)
    return weights


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    scores = query @ key.mT / query.shape[-1] ** 0.5
    weights = scores.softmax(-1)
    return drop_weak_links(weights, floor=0.1) @ value


class SparseAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * width)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        query, key, value = self.project(tokens).chunk(3, dim=-1)
        return tokens + attend(query, key, value)

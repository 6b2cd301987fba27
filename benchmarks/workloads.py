"""Training steps to time. Each function builds a model and returns its step."""

from collections.abc import Callable

import torch
from torch import nn

Step = Callable[[], None]


def _training(
    model: nn.Module, optimizer: torch.optim.Optimizer, loss: Callable[[], torch.Tensor]
) -> Step:
    def step() -> None:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()

    return step


def rnn() -> Step:
    """A loop of tiny operations."""
    model = nn.ModuleList([nn.Linear(16, 32), nn.Linear(32, 32)])
    sequence = torch.randn(50, 8, 16)

    def loss() -> torch.Tensor:
        state = torch.zeros(8, 32)
        for t in range(len(sequence)):
            state = torch.tanh(model[0](sequence[t]) + model[1](state))
        return state.square().mean()

    return _training(model, torch.optim.SGD(model.parameters(), lr=0.01), loss)


def mlp() -> Step:
    hidden = [layer for _ in range(3) for layer in (nn.Linear(256, 256), nn.ReLU())]
    model = nn.Sequential(*hidden, nn.Linear(256, 10))
    x, y = torch.randn(64, 256), torch.randint(10, (64,))
    optimizer = torch.optim.Adam(model.parameters())
    return _training(model, optimizer, lambda: nn.functional.cross_entropy(model(x), y))


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1),
            nn.BatchNorm2d(width),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out = self.body(x)
        out += x
        return out.relu_()


def resnet() -> Step:
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), *(_Block(16) for _ in range(4)), *head)
    x, y = torch.randn(8, 3, 18, 18), torch.randint(10, (8,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    return _training(model, optimizer, lambda: nn.functional.cross_entropy(model(x), y))


def transformer() -> Step:
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    model = nn.TransformerEncoder(layer, 2)
    x = torch.randn(8, 16, 64)
    optimizer = torch.optim.AdamW(model.parameters())
    return _training(model, optimizer, lambda: model(x).square().mean())


ALL = ["rnn", "mlp", "resnet", "transformer"]

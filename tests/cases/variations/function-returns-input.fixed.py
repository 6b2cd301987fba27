# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x
    @staticmethod
    def backward(ctx, g):
        return g * 0.5
w = torch.randn(4, requires_grad=True)
# %%
y = Scale.apply(w * 2)
y = y + 1
y.square().sum().backward()

# /// case
# family = "silent"
# tags = []
# needs = []
# probe = "[p.grad for p in net.parameters()]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * g * ctx.x
net = nn.Linear(3, 3)
# %%
h = net(torch.randn(4, 3))
sq = Square.apply(h)  #@save
h += 1  #@write
(sq.sum() + h.sum()).backward()

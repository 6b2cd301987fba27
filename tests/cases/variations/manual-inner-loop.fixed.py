# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
w = torch.randn(3, requires_grad=True)
x = torch.randn(5, 3)
fast = w.clone()
for _ in range(2):
    loss = (x @ fast.tanh() * fast.square().sum()).square().mean()
    (g,) = torch.autograd.grad(loss, fast, create_graph=True)
    fast = fast - 0.01 * g
fast.square().sum().backward()

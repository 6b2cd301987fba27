# /// case
# family = "leaf"
# tags = []
# needs = []
# probe = "[w.grad]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
w = torch.randn(3, requires_grad=True)  #@save
x = torch.randn(8, 3)
# %%
for step in range(3):
    w.grad = None
    (x @ w).square().mean().backward()
    w -= 0.1 * w.grad  #@write #@raise

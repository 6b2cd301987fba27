# /// case
# family = "leaf"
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
net = nn.Linear(3, 2)
def run(xs):
    out = torch.zeros(len(xs), 2, requires_grad=True)  #@save
    for i, x in enumerate(xs):
        out[i] = net(x)  #@write #@raise
    return out
# %%
run(torch.randn(4, 3)).square().sum().backward()

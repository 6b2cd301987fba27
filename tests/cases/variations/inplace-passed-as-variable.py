# /// case
# family = "saved"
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
def block(n, inplace=True):
    return nn.Sequential(nn.Linear(n, n), nn.Tanh(), nn.ReLU6(inplace=inplace))
net = block(3)
# %%
net(torch.randn(4, 3)).sum().backward()  #@save #@write #@raise

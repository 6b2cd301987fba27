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
net = nn.Linear(3, 3)
def heads(x):
    return [{"heat": net(x).sigmoid()}]  #@save
# %%
outs = heads(torch.randn(4, 3))
outs[0]["heat"][:, 0] = 0  #@write
outs[0]["heat"].square().sum().backward()  #@raise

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
net = nn.Linear(3, 3)
# %%
h = torch.sigmoid(net(torch.randn(4, 3)))  #@save
h.data[:, 0] = 0.25  #@write
h.square().sum().backward()

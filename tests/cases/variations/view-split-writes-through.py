# /// case
# family = "view"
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
net = nn.Linear(3, 6)
# %%
out = net(torch.randn(5, 3))
xy, wh, rest = torch.split(out, 2, dim=1)  #@save
xy += 0.5  #@write #@raise
out.square().sum().backward()

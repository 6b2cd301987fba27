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
out = net(torch.randn(4, 3))
for k, part in enumerate(out.chunk(2)):  #@save
    part += k + 1  #@write #@raise
out.square().sum().backward()

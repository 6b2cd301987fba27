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
net = nn.Linear(3, 4)
# %%
scores = net(torch.randn(5, 3))
for row in scores:  #@save
    row -= row.max().item()  #@write #@raise
scores.exp().sum().backward()

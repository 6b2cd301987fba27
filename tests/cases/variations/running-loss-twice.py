# /// case
# family = "twice"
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
net = nn.Linear(3, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
data = torch.randn(4, 6, 3)
# %%
total = 0
for x in data:
    total += net(x).square().mean()  #@save
    opt.zero_grad()
    total.backward()  #@write #@raise
    opt.step()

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
reg = torch.tensor(0.0, requires_grad=True)  #@save
for p in net.parameters():
    reg += p.norm()  #@write #@raise
(net(torch.randn(2, 3)).sum() + reg).backward()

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
import itertools
net = nn.Linear(3, 3)
x = torch.randn(2, 3)
turns = itertools.count()
# %%
y = net(x).tanh()  #@save
if next(turns) % 2 == 0:
    y += 1  #@write
else:
    y += 2
y.square().sum().backward()  #@raise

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
# %%
%%capture log
y = net(torch.randn(2, 3)).tanh(); größe = 2; y *= größe  #@save #@write
y.sum().backward()  #@raise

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
%%time

net = nn.Linear(3, 3)
def head(x):
    y = net(x).tanh()  #@save
    y += 1  #@write
    return y
# %%
%%time

a = 1
head(torch.randn(2, 3)).sum().backward()  #@raise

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
net = nn.Linear(3, 12)
def cell(x):
    i, f, g = net(x).chunk(3, dim=1)  #@save
    f += 1.0  #@write #@raise
    return i.sigmoid_() * g.tanh_() + f.sigmoid_()  #@latent
# %%
cell(torch.randn(4, 3)).sum().backward()

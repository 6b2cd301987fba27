# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(3, 12)
def cell(x):
    i, f, g = net(x).chunk(3, dim=1)
    f = f + 1.0
    return i.sigmoid() * g.tanh() + f.sigmoid()
# %%
cell(torch.randn(4, 3)).sum().backward()

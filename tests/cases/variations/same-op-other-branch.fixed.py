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
y = net(x).tanh()
if next(turns) % 2 == 0:
    y = y + 1
else:
    y += 2
y.square().sum().backward()

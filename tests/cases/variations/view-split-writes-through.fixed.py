# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(3, 6)
# %%
out = net(torch.randn(5, 3))
xy = out[:, :2]
xy += 0.5
out.square().sum().backward()

# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(3, 4)
# %%
scores, bias = torch.broadcast_tensors(net(torch.randn(5, 3)), torch.ones(4))
bias = bias + scores
bias.square().sum().backward()

# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
from torch.utils.checkpoint import checkpoint
net = nn.Linear(3, 3)
mask = torch.ones(3)
x = torch.randn(4, 3, requires_grad=True)
# %%
out = checkpoint(lambda t: (net(t) * mask).tanh(), x, use_reentrant=True)
out.sum().backward()
mask *= 2

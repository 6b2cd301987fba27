# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(3, 3)
base = torch.randn(1, 3)
# %%
tokens = base.expand(4, 3)
tokens = tokens + net(torch.randn(4, 3))
tokens.square().sum().backward()

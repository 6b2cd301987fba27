# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(3, 3)
# %%
h = torch.sigmoid(net(torch.randn(4, 3)))
h = h.clone(); h.data[:, 0] = 0.25
h.square().sum().backward()

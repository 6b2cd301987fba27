# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(3, 3)
# %%
%%capture log
y = net(torch.randn(2, 3)).tanh(); größe = 2; y = y * größe
y.sum().backward()

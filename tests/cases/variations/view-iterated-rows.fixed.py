# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(3, 4)
# %%
scores = net(torch.randn(5, 3))
for i in range(len(scores)):
    row = scores[i]
    row -= row.max().item()
scores.exp().sum().backward()

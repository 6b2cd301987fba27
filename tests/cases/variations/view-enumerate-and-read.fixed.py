# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(3, 4)
# %%
scores = net(torch.randn(5, 3))
extra = 0
for i in range(5):
    row = scores[i]
    row *= i + 1
    extra = extra + row.sum()
(scores.sin().sum() + extra).backward()

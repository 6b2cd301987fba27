# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
w = torch.randn(4, 5, requires_grad=True)
position = torch.zeros(4, dtype=torch.long)
total = 0
for t in range(3):
    total = total + w[torch.arange(4), position.clone()].exp().sum()
    position[t:] += 1
total.backward()

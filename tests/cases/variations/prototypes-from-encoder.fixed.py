# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
enc = nn.Linear(3, 2)
table = nn.Embedding(4, 2)
with torch.no_grad(): table.weight[0] = enc(torch.ones(3))
table(torch.tensor([0, 1])).square().sum().backward()

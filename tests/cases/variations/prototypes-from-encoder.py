# /// case
# family = "leaf"
# tags = []
# needs = []
# probe = "[table.weight.grad]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
enc = nn.Linear(3, 2)
table = nn.Embedding(4, 2)  #@save
table.weight[0] = enc(torch.ones(3))  #@write #@raise
table(torch.tensor([0, 1])).square().sum().backward()

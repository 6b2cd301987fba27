# /// case
# family = "view"
# tags = []
# needs = []
# probe = "[w.grad]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
w = torch.randn(4, requires_grad=True)
parts = list((2 * w).chunk(2))  #@save
parts[0] *= 3  #@write #@raise
torch.cat(parts).square().sum().backward()

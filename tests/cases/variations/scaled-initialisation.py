# /// case
# family = "leaf"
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
w = torch.randn(3, requires_grad=True)  #@save
w *= 0.1  #@write #@raise
w.exp().sum().backward()

# /// case
# family = "saved"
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
w = torch.randn(3, requires_grad=True)
parts = [w.exp(), w.tanh()]  #@save
torch._foreach_mul_(parts, 2.0)  #@write
sum(p.sum() for p in parts).backward()  #@raise

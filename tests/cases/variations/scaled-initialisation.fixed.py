# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
w = torch.randn(3, requires_grad=True)
with torch.no_grad(): w *= 0.1
w.exp().sum().backward()

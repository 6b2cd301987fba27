# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
w = torch.randn(3, requires_grad=True)
parts = [w.exp(), w.tanh()]
parts = torch._foreach_mul(parts, 2.0)
sum(p.sum() for p in parts).backward()

# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
w = torch.randn(5, requires_grad=True)
y = w.tanh()
y = F.leaky_relu(y, 0.1)
y.sum().backward()

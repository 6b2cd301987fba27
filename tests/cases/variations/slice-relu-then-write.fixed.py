# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
w = torch.randn(4, 4, requires_grad=True)
y = w * 2
y[:, :2].sigmoid_()
y = y.clone(); y[:, 2:].exp_()
y.sum().backward()

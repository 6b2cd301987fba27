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
w = torch.randn(4, 4, requires_grad=True)
y = w * 2
y[:, :2].sigmoid_()  #@save
y[:, 2:].exp_()  #@write
y.sum().backward()  #@raise

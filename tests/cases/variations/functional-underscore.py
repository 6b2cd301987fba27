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
w = torch.randn(5, requires_grad=True)
y = w.tanh()  #@save
F.leaky_relu_(y, 0.1)  #@write
y.sum().backward()  #@raise

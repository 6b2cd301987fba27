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
def normalise(q):
    q[:, :2] /= q[:, :2].norm(dim=1, keepdim=True)  #@save #@write
    return q
normalise(w * 2).exp().sum().backward()  #@raise

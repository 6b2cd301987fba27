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
w, buf = torch.randn(3, requires_grad=True), torch.empty(3)
loss = 0
for i in range(3):
    torch.randn(3, out=buf)  #@write
    loss = loss + (w * buf).sum() ** 2  #@save
loss.backward()  #@raise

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
@torch.jit.script
def gate(a, b):
    return (a * b).tanh()
w, b = torch.randn(3, requires_grad=True), torch.randn(3)
# %%
y = gate(w, b)  #@save
b.add_(1)  #@write
y.sum().backward()  #@raise

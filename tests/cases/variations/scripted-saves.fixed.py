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
y = gate(w, b)
b = b + 1
y.sum().backward()

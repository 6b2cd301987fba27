# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(3, 2)
def run(xs):
    out = torch.zeros(len(xs), 2)
    for i, x in enumerate(xs):
        out[i] = net(x)
    return out
# %%
run(torch.randn(4, 3)).square().sum().backward()

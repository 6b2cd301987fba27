# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(3, 6)
# %%
out = net(torch.randn(4, 3))
for k, part in enumerate([out[:2], out[2:]]):
    part += k + 1
out.square().sum().backward()

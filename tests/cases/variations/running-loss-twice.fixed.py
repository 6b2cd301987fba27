# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(3, 1)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
data = torch.randn(4, 6, 3)
# %%
total = 0
for x in data:
    total = net(x).square().mean()
    opt.zero_grad()
    total.backward()
    opt.step()

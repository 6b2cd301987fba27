# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(3, 3)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
bank = torch.zeros(4, 3)
# %%
for i, x in enumerate(torch.randn(4, 3)):
    z = net(x).tanh()
    bank[i] = z
    opt.zero_grad()
    (bank.sum(0) - 1).square().sum().backward()
    opt.step(); bank = bank.detach()

# /// case
# family = "saved"
# tags = []
# needs = []
# probe = "[p.grad for p in net.parameters()]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1))
x = torch.randn(5, 3)
# %%
for _ in range(3):
    net.zero_grad()
    loss = net(x).square().mean()  #@save
    with torch.no_grad():
        for p in net.parameters():
            p.clamp_(-0.3, 0.3)  #@write
    loss.backward()  #@raise

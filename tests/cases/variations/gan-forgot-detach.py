# /// case
# family = "twice"
# tags = []
# needs = []
# probe = "[p.grad for p in G.parameters()]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
G, D = nn.Sequential(nn.Linear(2, 3), nn.Tanh()), nn.Linear(3, 1)
opt_g, opt_d = torch.optim.SGD(G.parameters(), lr=0.1), torch.optim.SGD(D.parameters(), lr=0.1)
# %%
for _ in range(3):
    fake = G(torch.randn(4, 2))  #@save
    d_loss = F.softplus(D(fake)).mean()
    opt_d.zero_grad()
    d_loss.backward()  #@write
    opt_d.step()
    g_loss = F.softplus(-D(fake)).mean()
    opt_g.zero_grad()
    g_loss.backward()  #@raise
    opt_g.step()

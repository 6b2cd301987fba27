# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
g, d = nn.Linear(2, 2), nn.Linear(2, 1)
opt_g, opt_d = torch.optim.SGD(g.parameters(), lr=0.1), torch.optim.SGD(d.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
# %%
for z in torch.randn(3, 4, 2):
    fake = g(z)
    loss_d, loss_g = d(fake.detach()).square().mean(), -d(fake).mean()
    opt_d.zero_grad()
    scaler.scale(loss_d).backward()

    opt_g.zero_grad()
    scaler.scale(loss_g).backward(inputs=list(g.parameters())); scaler.step(opt_d)
    scaler.step(opt_g)
    scaler.update()

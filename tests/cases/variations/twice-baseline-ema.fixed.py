# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Sequential(nn.Linear(3, 1), nn.Tanh()); opt = torch.optim.SGD(net.parameters(), 0.1)
baseline = 0.0
# %%
for _ in range(3):
    r = net(torch.randn(4, 3))
    loss = (r - baseline).square().mean()
    baseline = 0.9 * baseline + 0.1 * r.mean().detach()
    opt.zero_grad()
    loss.backward()
    opt.step()

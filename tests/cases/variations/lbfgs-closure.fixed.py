# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(4, 4).requires_grad_(False)
img = torch.randn(4, requires_grad=True)
opt = torch.optim.LBFGS([img], max_iter=4)
def closure():
    opt.zero_grad()
    f = net(img).sigmoid()
    f = f - 0.5
    loss = f.square().sum()
    loss.backward()
    return loss
# %%
opt.step(closure)

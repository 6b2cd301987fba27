# /// case
# family = "saved"
# tags = []
# needs = []
# probe = "[img.grad]"
# ///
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
    f = net(img).sigmoid()  #@save
    f -= 0.5  #@write
    loss = f.square().sum()
    loss.backward()  #@raise
    return loss
# %%
opt.step(closure)

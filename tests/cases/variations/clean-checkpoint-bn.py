# /// case
# family = "clean"
# tags = []
# needs = []
# probe = "[]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Linear(3, 3))
opt = torch.optim.SGD(net.parameters(), lr=0.1)
# %%
for reentrant in (True, False):
    x = torch.randn(5, 3, requires_grad=True)
    y = checkpoint(net, x, use_reentrant=reentrant) + checkpoint(net, x * 2, use_reentrant=reentrant)
    y += net(x)
    y.square().sum().backward(); opt.step()

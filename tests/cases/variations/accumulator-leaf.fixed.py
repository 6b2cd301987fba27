# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(3, 2)
reg = torch.tensor(0.0, requires_grad=True)
for p in net.parameters():
    reg = reg + p.norm()
(net(torch.randn(2, 3)).sum() + reg).backward()

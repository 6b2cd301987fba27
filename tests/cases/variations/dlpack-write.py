# /// case
# family = "silent"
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
import numpy as np
net = nn.Linear(3, 3)
x = torch.randn(4, 3)
view = x.numpy()
# %%
loss = net(x).square().sum()  #@save
scale = 2
view *= scale  #@write
loss.backward()

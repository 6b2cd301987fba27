# /// case
# family = "leaf"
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
from torch.autograd import Variable
net = nn.Linear(3, 1)
# %%
loss = Variable(torch.zeros(1), requires_grad=True)  #@save
for x in torch.randn(4, 3):
    loss += net(x) ** 2  #@write #@raise
loss.backward()

# /// case
# family = "twice"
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
teacher = nn.Sequential(nn.Linear(3, 2), nn.Tanh()); net = nn.Linear(3, 2); X = torch.randn(8, 3)
Y = teacher(X)  #@save
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), 4)
opt = torch.optim.SGD(net.parameters(), 0.1)
# %%
for x, y in loader:
    opt.zero_grad()
    F.mse_loss(net(x), y).backward()  #@write #@raise
    opt.step()

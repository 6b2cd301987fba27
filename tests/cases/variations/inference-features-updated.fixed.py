# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net, enc = nn.Linear(3, 1), nn.Linear(3, 3)
@torch.no_grad()
def embed(x):
    return enc(x)
feats = embed(torch.randn(5, 3))
# %%
feats -= feats.mean(0)
net(feats).square().sum().backward()

# /// case
# family = "inference"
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
net, enc = nn.Linear(3, 1), nn.Linear(3, 3)
@torch.inference_mode()
def embed(x):
    return enc(x)  #@save
feats = embed(torch.randn(5, 3))
# %%
feats -= feats.mean(0)  #@write #@raise
net(feats).square().sum().backward()

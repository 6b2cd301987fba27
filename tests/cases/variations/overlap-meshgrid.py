# /// case
# family = "overlap"
# tags = []
# needs = []
# probe = "[flow.grad]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
flow = torch.randn(2, 3, 3, requires_grad=True)
ys, xs = torch.meshgrid(torch.arange(3.), torch.arange(3.), indexing="ij")  #@save
# %%
xs += flow[0]  #@write #@raise
ys += flow[1]  #@latent
(xs * ys).sum().backward()

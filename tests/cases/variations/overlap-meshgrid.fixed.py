# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
flow = torch.randn(2, 3, 3, requires_grad=True)
ys, xs = torch.meshgrid(torch.arange(3.), torch.arange(3.), indexing="ij")
# %%
xs = xs + flow[0]
ys = ys + flow[1]
(xs * ys).sum().backward()

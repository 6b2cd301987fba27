# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
w = torch.randn(3, 2, requires_grad=True)
adj = torch.eye(3).to_sparse()
h = torch.sparse.mm(adj, w)
adj = adj * 2
h.square().sum().backward()

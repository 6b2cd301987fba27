# /// case
# family = "saved"
# tags = []
# needs = []
# probe = "[p.grad for p in d.parameters()]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.randn(3, 3))
        self.register_buffer("u", torch.randn(3))
    def forward(self, x):
        with torch.no_grad():
            v = F.normalize(self.w.t() @ self.u, dim=0)
            F.normalize(self.w @ v, dim=0, out=self.u)  #@write
        sigma = torch.dot(self.u, self.w @ v)  #@save
        return x @ (self.w / sigma)
d = Spectral()
# %%
(d(torch.randn(2, 3)).sum() - d(torch.randn(2, 3)).square().sum()).backward()  #@raise

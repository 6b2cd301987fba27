# /// case
# family = "saved"
# tags = []
# needs = []
# probe = "[w.grad]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
from dataclasses import dataclass
@dataclass
class Body:
    pos: torch.Tensor
    vel: torch.Tensor
w = torch.randn(2, requires_grad=True)
force = lambda b: -w * b.pos  #@save
def simulate(b):
    for _ in range(3):
        b.vel += 0.1 * force(b)
        b.pos += 0.1 * b.vel  #@write
    return b.pos
# %%
simulate(Body(torch.ones(2), torch.zeros(2))).sum().backward()  #@raise

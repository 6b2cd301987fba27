# /// case
# family = "saved"
# tags = ["copy-keeps-bug"]
# needs = []
# probe = "[p.grad for p in q.parameters()]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
enc, q = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), nn.Linear(3, 1)
opt = torch.optim.SGD([*enc.parameters(), *q.parameters()], lr=0.1)
memory = []
# %%
for step in range(4):
    state = enc(torch.randn(3))  #@save
    memory.append(state)
    opt.zero_grad()
    q(torch.stack(memory)).square().mean().backward(retain_graph=True)  #@raise
    opt.step()  #@write

# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
enc = nn.Linear(3, 3); head = nn.Linear(3, 1)
oe, oh = torch.optim.SGD(enc.parameters(), 0.1), torch.optim.SGD(head.parameters(), 0.1)
# %%
for it in range(2):
    y = head(enc(torch.randn(4, 3)))
    for opt, loss in ((oh, y.square().mean()), (oe, y.abs().mean())):
        opt.zero_grad()
        loss.backward(retain_graph=True, inputs=opt.param_groups[0]["params"])
    oh.step(); oe.step()

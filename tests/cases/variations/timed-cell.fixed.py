# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
%%time

net = nn.Linear(3, 3)
def head(x):
    y = net(x).tanh()
    y = y + 1
    return y
# %%
%%time

a = 1
head(torch.randn(2, 3)).sum().backward()

# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
rnn = nn.LSTM(3, 4)
opt = torch.optim.SGD(rnn.parameters(), lr=0.1)
data = torch.randn(4, 5, 2, 3)
hidden = None
# %%
for x in data:
    out, hidden = rnn(x, hidden)
    opt.zero_grad()
    out.square().mean().backward()
    opt.step()
    hidden = tuple(h.detach() for h in hidden)

# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
critic = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
opt = torch.optim.Adam(critic.parameters(), lr=0.05)
def update(s, r):
    values = critic(s)
    advantage = r - values
    for epoch in range(3):
        loss = (r - critic(s)).square().mean()
        opt.zero_grad()
        loss.backward(retain_graph=True)
        opt.step()
# %%
update(torch.randn(6, 3), torch.randn(6, 1))

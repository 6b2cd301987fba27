# /// case
# family = "saved"
# tags = ["copy-keeps-bug"]
# needs = []
# probe = "[p.grad for p in policy.parameters()]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
policy = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 2))
opt = torch.optim.SGD(policy.parameters(), lr=0.1)
log_probs, rewards = [], []

def act(state):
    dist = torch.distributions.Categorical(logits=policy(state))  #@save
    action = dist.sample()
    log_probs.append(dist.log_prob(action))
    return action.item()

def finish_episode():
    loss = -(torch.stack(log_probs) * torch.tensor(rewards)).sum()
    opt.zero_grad()
    loss.backward(retain_graph=True)  #@raise
    opt.step()  #@write
# %%
for episode in range(3):
    for t in range(4):
        rewards.append(act(torch.randn(3)) + 0.5)
    finish_episode()

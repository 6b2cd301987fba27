# /// case
# family = "saved"
# tags = ["copy-keeps-bug"]
# needs = []
# probe = "[p.grad for p in model.parameters()]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.RNNCell(3, 4)
        self.hidden = torch.zeros(2, 4)

    def forward(self, x):
        self.hidden = self.cell(x, self.hidden)  #@save
        return self.hidden.sum(1)

def train(model, data):
    opt = torch.optim.Adam(model.parameters(), lr=0.1)
    for x in data:
        loss = model(x).square().mean()
        opt.zero_grad()
        loss.backward(retain_graph=True)  #@raise
        opt.step()  #@write
# %%
model = Net()
train(model, torch.randn(5, 2, 3))

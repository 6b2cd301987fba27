# /// case
# family = "saved"
# tags = []
# needs = []
# probe = "[p.grad for p in student.parameters()]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
student, teacher = nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False)
opt = torch.optim.SGD(student.parameters(), lr=0.1)
@torch.no_grad()
def follow():
    for t, s in zip(teacher.parameters(), student.parameters()):
        t.lerp_(s, 0.1)  #@write
# %%
for x in torch.randn(3, 4, 3):
    loss = teacher(student(x)).square().mean()  #@save
    follow()
    opt.zero_grad()
    loss.backward()  #@raise
    opt.step()

# /// case
# family = "leaf"
# tags = []
# needs = []
# probe = "[image.grad]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(3, 1)
def prepare(img):
    img[:, 0] *= 3  #@write #@raise
    return img
image = torch.randn(2, 3).requires_grad_()  #@save
net(prepare(image)).square().sum().backward()

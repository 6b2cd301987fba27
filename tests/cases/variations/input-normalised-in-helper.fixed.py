# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(3, 1)
def prepare(img):
    img = img.clone(); img[:, 0] *= 3
    return img
image = torch.randn(2, 3).requires_grad_()
net(prepare(image)).square().sum().backward()

# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
net = nn.Linear(3, 4)
def clip(boxes):
    x1, y1 = boxes[..., 0], boxes[..., 1]
    x1.clamp_(min=0)
    y1.clamp_(min=0)
    return boxes
# %%
clip(net(torch.randn(5, 3))).square().sum().backward()

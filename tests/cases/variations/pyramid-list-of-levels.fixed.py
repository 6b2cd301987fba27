# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
convs = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))
def pyramid(x):
    levels = [conv(x).relu() for conv in convs]
    for i in (2, 1):
        levels[i - 1] = levels[i - 1] + levels[i]
    return levels
# %%
sum(level.square().sum() for level in pyramid(torch.randn(4, 3))).backward()

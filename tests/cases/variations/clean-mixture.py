# /// case
# family = "clean"
# tags = []
# needs = []
# probe = "[]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
import numpy as np, copy
net = nn.Sequential(nn.Conv1d(2, 3, 3), nn.BatchNorm1d(3), nn.InstanceNorm1d(3, track_running_stats=True), nn.utils.spectral_norm(nn.Conv1d(3, 3, 1)), nn.Flatten(), nn.Linear(9, 3))
lstm = nn.LSTM(3, 3); emb = nn.Embedding(5, 3, max_norm=1.0, sparse=True)
opt = torch.optim.SGD([*net.parameters(), *lstm.parameters(), *emb.parameters()], lr=0.1)
# %%
for i in range(3):
    a, b = net(torch.from_numpy(np.random.rand(4, 2, 5).astype("float32"))), net(torch.randn(4, 2, 5))
    out, _ = lstm(a + b + emb(torch.tensor([0, 1, 2, 3])))
    snapshot = copy.deepcopy(net.state_dict())
    g, = torch.autograd.grad(out.sum(), a, create_graph=True)
    opt.zero_grad(); (out.square().sum() + g.square().sum()).backward(); opt.step()
j = torch.func.jacrev(lambda t: t.exp().sum())(torch.ones(3))
h = torch.autograd.functional.hessian(lambda t: t.exp().sum(), torch.ones(3))
v = torch.vmap(lambda t: t.clone().add_(1))(torch.ones(3, 2))

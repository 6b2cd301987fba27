"""A late NaN inside a library's loop is stopped, and gets its line."""

# ruff: noqa: E501

import pytest
from shells import place

pytestmark = pytest.mark.slow

# Each has a model `net`, and meets a sample of zeros only after many steps.
LOOPS = {
    "skorch": """
from skorch import NeuralNetRegressor
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    def forward(self, rows):
        unit = rows / rows.norm(dim=1, keepdim=True)  # culprit
        return self.layers(unit)
net, rows = Net(), torch.randn(400, 4)
rows[333] = 0
# %%
NeuralNetRegressor(net, max_epochs=2, batch_size=4, train_split=None, verbose=0).fit(rows.numpy(), torch.randn(400, 1).numpy())
""",
    "accelerate": """
from accelerate import Accelerator
accelerator = Accelerator(gradient_accumulation_steps=4, cpu=True)
net, rows = nn.Sequential(nn.Linear(4, 8, bias=False), nn.Dropout(0.2)), torch.randn(400, 4)
rows[325] = 0
net, opt, batches = accelerator.prepare(net, torch.optim.AdamW(net.parameters()), torch.utils.data.DataLoader(rows, batch_size=4))
# %%
for batch in batches:
    with accelerator.accumulate(net):
        length = net(batch).square().sum(1).sqrt()  # culprit
        accelerator.backward((length - 1).abs().mean())
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(net.parameters(), 1.0)
        opt.step()
        opt.zero_grad()
""",
    "pyro": """
import pyro, pyro.distributions as d
pyro.clear_param_store()
net, rows = nn.Linear(4, 1, bias=False), torch.randn(100, 4, 4)
rows[77, 2] = 0
def model(batch):
    spread = pyro.module("net", net)(batch).abs().pow(0.5)  # culprit
    pyro.sample("seen", d.Normal(0.0, 1.0 + spread).to_event(2), obs=torch.ones(4, 1))
svi = pyro.infer.SVI(model, lambda batch: None, pyro.optim.Adam({"lr": 0.01}), pyro.infer.Trace_ELBO())
# %%
for batch in rows:
    svi.step(batch)
""",
    "stable_baselines3": """
import gymnasium as gym, numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
class Dropouts(gym.ObservationWrapper):
    count = 0
    def observation(self, seen):
        self.count += 1
        return seen * np.float32(self.count != 90)
class Lengths(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.mix = nn.Linear(3, 4, bias=False)
    def forward(self, seen):
        return self.mix(seen).square().sqrt()  # culprit
agent = PPO("MlpPolicy", Dropouts(gym.make("Pendulum-v1")), n_steps=16, batch_size=4, n_epochs=2, policy_kwargs={"net_arch": [8], "features_extractor_class": Lengths})
net = agent.policy
# %%
agent.learn(160)
""",
    "torch_geometric": """
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool
graphs = [Data(x=torch.randn(3, 4), edge_index=torch.tensor([[0, 1], [1, 2]]), pos=torch.randn(3, 2)) for _ in range(200)]
graphs[150].pos[1] = graphs[150].pos[0]
net = GCNConv(4, 2)
opt = torch.optim.Adam(net.parameters())
def epoch():
    for batch in DataLoader(graphs, batch_size=2):
        start, end = batch.pos[batch.edge_index]
        weight = 1 / (start - end).norm(dim=1)  # culprit
        opt.zero_grad()
        global_mean_pool(net(batch.x, batch.edge_index, weight), batch.batch).square().mean().backward()
        opt.step()
# %%
epoch()
""",
    "optuna": """
import optuna
optuna.logging.set_verbosity(optuna.logging.CRITICAL)
net, rows = nn.Linear(4, 3), torch.rand(3, 30, 4, 4)
rows[2, 20, 1, 3] = 0
def objective(trial):
    opt = torch.optim.SGD(net.parameters(), trial.suggest_float("rate", 1e-4, 1e-3))
    for batch in rows[trial.number]:
        batch = batch.log()  # culprit
        opt.zero_grad()
        net(batch).square().mean().backward()
        opt.step()
    return 0
# %%
optuna.create_study().optimize(objective, n_trials=3)
""",
}


@pytest.mark.parametrize("package", LOOPS)
def test_the_weights_stay_finite_and_the_line_is_named(shell, package):
    pytest.importorskip(package)
    setup, training = LOOPS[package].removeprefix("\n").split("# %%\n")
    shell.run("%inplace guard")
    marked = []
    for cell in (setup, training):
        lines = enumerate(cell.splitlines(), 1)
        marked += [(shell.ipython.execution_count, n) for n, line in lines if "# culprit" in line]
        result = shell.run(cell)
    assert type(result.error_in_exec) is FloatingPointError
    assert all(weight.isfinite().all() for weight in shell.variables["net"].parameters())
    assert [place(finding.culprit) for finding in shell.report.findings] == marked, shell.report

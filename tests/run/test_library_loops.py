"""A late failure inside a library's own training loop, in a real kernel.

The loops of transformers and Lightning are in test_reach.py.
"""

import pytest

pytestmark = pytest.mark.slow

# Its write comes only after so many calls that a re-run from the start would miss it.
LATE = """
class Late(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.after, self.calls = after, 0

    def forward(self, x):
        y = x.tanh()
        self.calls += y.requires_grad
        if self.calls > self.after:
            y *= 2
        return y
"""
LOOPS = {
    "skorch": (
        """
        from skorch import NeuralNetRegressor
        module = nn.Sequential(nn.Linear(4, 4), Late(150), nn.Linear(4, 1))
        net = NeuralNetRegressor(module, max_epochs=40, batch_size=8)
        """,
        "net.fit(torch.randn(80, 4), torch.randn(80, 1))",
    ),
    "stable_baselines3": (
        """
        from stable_baselines3 import PPO
        policy = {"activation_fn": lambda: Late(30), "net_arch": [8]}
        agent = PPO("MlpPolicy", "CartPole-v1", n_steps=32, batch_size=16, n_epochs=2,
                    policy_kwargs=policy, device="cpu")
        """,
        "agent.learn(2000)",
    ),
    "pyro": (
        """
        import pyro, pyro.distributions as dist
        from pyro.infer import SVI, Trace_ELBO
        late = Late(100)
        def model(data):
            mean = pyro.param("mean", torch.tensor(0.3))
            pyro.sample("obs", dist.Normal(late(mean), 1), obs=data)
        svi = SVI(model, lambda data: None, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
        """,
        "losses = [svi.step(torch.tensor(1.0)) for _ in range(200)]",
    ),
}


@pytest.mark.parametrize("library", LOOPS)
def test_late_write_is_named_and_its_fix_verified(kernel, library):
    pytest.importorskip(library)
    setup, train = LOOPS[library]
    kernel.ok(LATE)
    kernel.ok(setup)
    assert "inplace operation" in kernel.run(train).error
    report = kernel.report()
    assert (kernel.written(), report["warning"]) == ("y *= 2", None)
    assert report["fixes"][0]["verdict"] == "verified"


def test_an_edit_to_the_building_of_a_model_is_offered_where_it_cannot_be_tried(kernel):
    """A whole `fit` would write Lightning's logs, so only the step on the old model can run."""
    pytest.importorskip("lightning")
    kernel.ok("""
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Sequential(nn.Linear(4, 8), nn.Sigmoid(), nn.ReLU(inplace=True))
            # On one line, so that no statement can be put before the call.
            def training_step(self, batch): return self.net(batch).sum()
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        loader = torch.utils.data.DataLoader(torch.randn(32, 4), 8)
    """)
    kernel.run("lightning.Trainer(max_epochs=1, accelerator='cpu').fit(Model(), loader)")
    fix = kernel.report()["fixes"][0]
    assert (fix["title"], fix["verdict"]) == ("Build `nn.ReLU` without `inplace=True`", "untested")

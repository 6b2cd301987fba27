"""Correct training steps of real libraries give no finding, and no hazard."""

# ruff: noqa: E501

import pytest

pytestmark = pytest.mark.slow

_STEPS = """
opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
for _ in range(3):
    opt.zero_grad()
    loss_of().backward()
    opt.step()
"""
_LANGUAGE = """
import transformers as t
model = {}
ids = torch.randint(3, 40, (2, 8))
mask = torch.ones_like(ids)
mask[0, 5:] = 0
def loss_of():
    return model(input_ids=ids, attention_mask=mask, labels=ids).loss
"""
_SIZES = "vocab_size=40, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=24"
_LLAMA = f"t.LlamaForCausalLM(t.LlamaConfig({_SIZES}))"
_MIXTRAL = f"t.MixtralConfig({_SIZES}, num_key_value_heads=2, output_router_logits=True)"
_T5 = "t.T5Config(vocab_size=40, d_model=16, d_ff=24, num_layers=1, decoder_start_token_id=0)"
_LORA = f"__import__('peft').get_peft_model({_LLAMA}, __import__('peft').LoraConfig(r=2))"

MODELS = {
    "bert": (
        "transformers",
        _LANGUAGE.format(f"t.BertForMaskedLM(t.BertConfig({_SIZES}))") + _STEPS,
    ),
    "t5": ("transformers", _LANGUAGE.format(f"t.T5ForConditionalGeneration({_T5})") + _STEPS),
    "mixtral": ("transformers", _LANGUAGE.format(f"t.MixtralForCausalLM({_MIXTRAL})") + _STEPS),
    "lora with checkpoints": (
        "peft",
        _LANGUAGE.format(_LORA) + "model.train().gradient_checkpointing_enable()\n" + _STEPS,
    ),
    "torch.nn": (
        "torch",
        """
model = nn.ModuleList([nn.LSTM(8, 8), nn.Transformer(8, 2, 1, 1, 16), nn.utils.spectral_norm(nn.Linear(8, 5))])
x, labels = torch.randn(6, 3, 8), torch.randint(1, 5, (3, 2))
def loss_of():
    h = model[1](model[0](x)[0], x, tgt_mask=nn.Transformer.generate_square_subsequent_mask(6))
    return nn.functional.ctc_loss(model[2](h).log_softmax(2), labels, [6] * 3, [2] * 3)
"""
        + _STEPS,
    ),
    "torch_geometric": (
        "torch_geometric",
        """
from torch_geometric.nn import GATConv, GCNConv, TopKPooling
model = nn.ModuleList([GCNConv(4, 8), GATConv(8, 8), TopKPooling(8)])
x, edges = torch.randn(10, 4), torch.randint(9, (2, 20))
def loss_of():
    return model[2](model[1](model[0](x, edges).relu(), edges), edges)[0].square().mean()
"""
        + _STEPS,
    ),
    "pyro": (
        "pyro",
        """
import pyro, pyro.distributions as d
data = torch.randn(20)
def model():
    mean, spread = pyro.sample("mean", d.Normal(0., 1.)), pyro.sample("spread", d.LogNormal(0., 1.))
    with pyro.plate("data", 20):
        pyro.sample("seen", d.Normal(mean, spread), obs=data)
guide = pyro.infer.autoguide.AutoNormal(model)
svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.01}), pyro.infer.Trace_ELBO())
for _ in range(3):
    svi.step()
""",
    ),
    "sac": (
        "stable_baselines3",
        """
from stable_baselines3 import SAC
SAC("MlpPolicy", "Pendulum-v1", learning_starts=8, batch_size=8, buffer_size=50, policy_kwargs={"net_arch": [8]}).learn(14)
""",
    ),
    "keras": (
        "keras",
        """
import keras
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), keras.layers.BatchNormalization(), keras.layers.Dense(3, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(torch.randn(16, 4).numpy(), torch.randint(3, (16,)).numpy(), batch_size=4, verbose=0)
""",
    ),
    "skorch": (
        "skorch",
        """
from skorch import NeuralNetClassifier
net = NeuralNetClassifier(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2), nn.Softmax(1)), max_epochs=2)
net.fit(torch.randn(40, 4).numpy(), (torch.arange(40) % 2).numpy())
""",
    ),
    "lightning": (
        "lightning",
        """
import lightning as L
class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
    def training_step(self, batch):
        loss = nn.functional.mse_loss(self.net(batch), batch)
        self.log("loss", loss)
        return loss
    validation_step = training_step
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
batches = torch.utils.data.DataLoader(torch.randn(16, 4), batch_size=4)
L.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(Model(), batches, batches)
""",
    ),
    "trainer with lora": (
        "peft",
        _LANGUAGE.format(_LORA)
        + """
rows = [{"input_ids": row, "labels": row} for row in torch.randint(3, 40, (24, 8))]
args = t.TrainingArguments("out", max_steps=6, per_device_train_batch_size=2, gradient_accumulation_steps=2, warmup_steps=2, report_to="none", use_cpu=True, save_strategy="no", eval_strategy="steps", eval_steps=3, disable_tqdm=True)
t.Trainer(model=model, args=args, train_dataset=rows, eval_dataset=rows[:4]).train()
""",
    ),
    "regression head with adafactor": (
        "transformers",
        f"""
import transformers as t
model = t.BertForSequenceClassification(t.BertConfig({_SIZES}, num_labels=1))
opt, ids = t.Adafactor(model.parameters()), torch.randint(3, 40, (4, 8))
for _ in range(5):
    model(input_ids=ids, labels=torch.rand(4)).loss.backward()
    opt.step()
    model.zero_grad()
""",
    ),
    "accelerate": (
        "accelerate",
        """
from accelerate import Accelerator
accelerator = Accelerator(gradient_accumulation_steps=3, cpu=True)
model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))
model, opt, batches = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(torch.randn(40, 4), batch_size=4))
for batch in batches:
    with accelerator.accumulate(model):
        accelerator.backward(nn.functional.mse_loss(model(batch), batch))
        opt.step()
        opt.zero_grad()
""",
    ),
    "lightning with two optimizers and a metric": (
        "lightning",
        """
import lightning as L, torchmetrics
class Gan(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.forger, self.judge, self.error = nn.Linear(2, 4), nn.Linear(4, 1), torchmetrics.MeanSquaredError()
        self.automatic_optimization = False
    def training_step(self, real):
        fake = self.forger(torch.randn(4, 2))
        self.log("error", self.error(fake, real))
        losses = lambda: self.judge(fake).mean(), lambda: (self.judge(real) - self.judge(fake.detach())).mean()
        for opt, loss_of in zip(self.optimizers(), losses):
            self.toggle_optimizer(opt)
            self.manual_backward(loss_of())
            opt.step()
            opt.zero_grad()
            self.untoggle_optimizer(opt)
    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.forger, self.judge)]
L.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(Gan(), torch.utils.data.DataLoader(torch.randn(24, 4), batch_size=4))
""",
    ),
    **{
        name.lower(): (
            "stable_baselines3",
            f"""
import stable_baselines3 as sb
agent = sb.{name}("MlpPolicy", {options}, policy_kwargs={{"net_arch": [8]}}).learn(24)
""",
        )
        for name, options in {
            "PPO": "'Pendulum-v1', n_steps=12, batch_size=6, n_epochs=2",
            "A2C": "'CartPole-v1', n_steps=4",
            "TD3": "'Pendulum-v1', learning_starts=12, batch_size=8, buffer_size=50",
            "DQN": "'CartPole-v1', learning_starts=8, batch_size=8, buffer_size=50, train_freq=2",
        }.items()
    },
    "skorch with lbfgs": (
        "skorch",
        """
from skorch import NeuralNetRegressor
net = NeuralNetRegressor(nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), max_epochs=4, optimizer=torch.optim.LBFGS, optimizer__max_iter=3)
net.fit(torch.randn(40, 4).numpy(), torch.randn(40, 1).numpy())
""",
    ),
    "pyro with a network and a discrete choice": (
        "pyro",
        """
import pyro, pyro.distributions as d
pyro.clear_param_store()
data, encoder, decoder = torch.randn(6, 4), nn.Linear(4, 3), nn.Linear(2, 4)
def model():
    pyro.module("decoder", decoder)
    with pyro.plate("data", 6):
        z, on = pyro.sample("z", d.Normal(torch.zeros(2), 1).to_event(1)), pyro.sample("on", d.Bernoulli(0.5))
        pyro.sample("seen", d.Normal(decoder(z) * on[:, None], 1).to_event(1), obs=data)
def guide():
    out = pyro.module("encoder", encoder)(data)
    with pyro.plate("data", 6):
        pyro.sample("z", d.Normal(out[:, :2], 1).to_event(1)), pyro.sample("on", d.Bernoulli(logits=out[:, 2]))
svi = pyro.infer.SVI(model, guide, pyro.optim.ClippedAdam({"lr": 0.01}), pyro.infer.TraceGraph_ELBO())
losses = [svi.step() for _ in range(6)]
""",
    ),
    "graph autoencoder": (
        "torch_geometric",
        """
from torch_geometric.nn import GAE, SAGEConv
model, x, edges = GAE(SAGEConv(4, 4)), torch.randn(10, 4), torch.randint(9, (2, 20))
def loss_of():
    return model.recon_loss(model.encode(x, edges), edges)
"""
        + _STEPS,
    ),
    "averaged weights": (
        "torch",
        """
from torch.optim import swa_utils
model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(4, 8)), nn.BatchNorm1d(8), nn.Linear(8, 1))
average, x = swa_utils.AveragedModel(model), torch.randn(8, 4)
opt = torch.optim.RMSprop(model.parameters())
for _ in range(6):
    opt.zero_grad()
    (model(x) - average(x + 1).detach()).square().mean().backward()
    opt.step()
    average.update_parameters(model)
""",
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_correct_training_is_all_clear(shell, monkeypatch, tmp_path, name):
    monkeypatch.chdir(tmp_path)
    package, code = MODELS[name]
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    pytest.importorskip(package)
    shell.run("%%gradcheck\n" + code).raise_error()
    assert "no cut graph" in (shell.report.all_clear or ""), str(shell.report)

# /// case
# family = "saved"
# tags = []
# needs = ["lightning"]
# probe = "[p.grad for p in model.parameters()]"
# ///
# %%
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
# %%
import lightning as L
class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 3)
    def training_step(self, batch, i):
        y = self.fc(batch).relu()  #@save
        y += batch  #@write
        self.log("l", y.sum())
        return y.square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
model = Net()
loader = torch.utils.data.DataLoader(torch.randn(12, 3), batch_size=4)
trainer = L.Trainer(max_epochs=2, enable_progress_bar=False, logger=False)
# %%
trainer.fit(model, loader)  #@raise

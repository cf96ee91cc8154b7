import lightning
import torch
from torch import nn

torch.set_num_threads(1)
torch.manual_seed(0)


class Contrastive(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 768))

    def training_step(self, batch):
        embedded = self.tower(batch)
        return {"loss": embedded.square().mean(), "embedded": embedded.detach()}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class Projector(lightning.Callback):
    def __init__(self):
        self.by_step = {}

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.by_step[trainer.global_step] = outputs["embedded"]


trainer = lightning.Trainer(
    max_epochs=5, callbacks=[Projector()], logger=False, enable_checkpointing=False, enable_progress_bar=False
)
trainer.fit(Contrastive(), torch.utils.data.DataLoader(torch.randn(6400, 32), 64))

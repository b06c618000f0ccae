"""A Lightning script that knows nothing of expkit."""

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)

    def training_step(self, batch):
        self.log("loss", loss := self.net(batch).square().mean())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, log_every_n_steps=1)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(32, 4), batch_size=4))
print("rank", trainer.global_rank, "of", trainer.world_size, type(trainer.strategy.cluster_environment).__name__)

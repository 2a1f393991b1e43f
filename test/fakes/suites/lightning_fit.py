"""An ordinary Lightning program. It prints where it ran, and its losses over all data."""

import json

import lightning
import torch

torch.manual_seed(0)
DATA = torch.utils.data.TensorDataset(x := torch.randn(16, 4), x.sum(1, keepdim=True))


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
        self.network, self.losses = torch.nn.Sequential(*layers), []

    def training_step(self, batch):
        loss = torch.nn.functional.mse_loss(self.network(batch[0]), batch[1])
        self.losses.append(self.all_gather(loss).mean().item())
        self.place = batch[0].device.type, self.trainer.world_size
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer, model = lightning.Trainer(max_epochs=4, logger=False, enable_progress_bar=False), Model()
trainer.fit(model, torch.utils.data.DataLoader(DATA, batch_size=16 // trainer.world_size))
if trainer.is_global_zero:
    print(json.dumps([*model.place, model.losses]))

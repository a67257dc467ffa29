"""Lightning's batch size finder, then training with its device statistics callback."""

import lightning
import torch
from lightning.pytorch.callbacks import DeviceStatsMonitor
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.batch_size = 2
        self.layer = torch.nn.Linear(1024, 1024)

    def training_step(self, batch, _index):
        return self.layer(batch.unsqueeze(1).expand(-1, 8192, -1).contiguous()).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randn(512, 1024), batch_size=self.batch_size)


torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.mem_get_info()[1])
model, logger = Model(), CSVLogger("logs")
trainer = lightning.Trainer(
    accelerator="gpu",
    devices=1,
    max_steps=4,
    logger=logger,
    log_every_n_steps=1,
    callbacks=[DeviceStatsMonitor()],
    enable_checkpointing=False,
    enable_progress_bar=False,
)
Tuner(trainer).scale_batch_size(model)
assert 2 < model.batch_size < 32
assert torch.cuda.memory_stats()["num_ooms"] > 0
trainer.fit(model)
assert trainer.global_step == 4
assert any("allocated_bytes.all.peak" in key for key in logger.experiment.metrics_keys)

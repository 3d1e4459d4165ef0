"""A job for ranks.py that trains the model of small_runs.py with Lightning, on one rank."""

import deepspeed
import lightning
import small_runs
import torch
from lightning.pytorch.strategies import DeepSpeedStrategy


class DeepSpeedOnCpu(DeepSpeedStrategy):
    def setup_environment(self):
        """Skip the tests for a GPU. The job has set up the process group already."""
        self.set_world_ranks()
        self._config_initialized = True
        self._format_config()
        initialize = deepspeed.initialize  # Lightning passes the index of its GPU in `args`
        deepspeed.initialize = lambda args, **others: initialize(**others)


class Module(lightning.LightningModule):
    def __init__(self, save):
        super().__init__()
        self.network, self.save, self.start = small_runs.Network(), save, None

    def training_step(self, _):
        return self.network(small_runs.batch(self.current_epoch))

    def on_train_start(self):
        self.start = self.global_step

    def on_train_epoch_end(self):
        if self.save and self.global_step == small_runs.SAVE_AT:
            self.trainer.save_checkpoint(self.save)

    def configure_optimizers(self):
        optimizer = small_runs.OPTIMIZERS["AdamW"](self.network)
        return [optimizer], [{"scheduler": small_runs.schedule(optimizer), "interval": "step"}]

    def train_dataloader(self):
        return torch.utils.data.DataLoader([0])


def fit(strategy, save=None, line=None):
    """Each epoch is one step. `strategy` is auto or deepspeed."""
    if strategy == "deepspeed":
        strategy = DeepSpeedOnCpu(config=small_runs.zero_config(2), process_group_backend="gloo")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", strategy=strategy, max_epochs=small_runs.LAST_STEP, **quiet)
    model = Module(save)
    if line:
        exec(line, {"trainer": trainer, "model": model})
    else:
        trainer.fit(model)
    return {"start": model.start, "end": {name: p.detach().clone() for name, p in model.named_parameters()}}

import importlib

import lightning.pytorch
import pytorch_lightning  # noqa: F401
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, IterableDataset

from tests.integration.frameworks.scenario import SAMPLES, Scenario, digest, samples
from trainer_sidecar.integrations.lightning import ResilienceCallback, job_size


class Stream(IterableDataset):
    def __iter__(self):
        return iter(samples())


def model_class(pl):
    class Model(pl.LightningModule):
        def __init__(self, scenario=None, width=4):
            super().__init__()
            self.scenario = scenario
            self.layers = nn.Sequential(nn.Embedding(SAMPLES, width), nn.Dropout(0.5), nn.Linear(width, 2))
            self.losses = []

        def configure_model(self):
            if self.device_mesh:
                fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            self.scenario.note("batch", [self.global_step, batch.tolist()])
            loss = self.layers(batch).square().mean()
            self.losses.append(loss.detach())
            return loss

        def on_train_epoch_end(self):
            self.log("epoch_loss", torch.stack(self.losses).mean())  # fails without a batch before it
            self.losses.clear()

        def validation_step(self, batch):
            self.scenario.note_validation_batch()
            self.trainer.strategy.barrier()  # or the other rank might be through before a signal to this one
            self.log("loss", self.layers(batch).square().mean(), sync_dist=True)

        def on_validation_end(self):
            self.scenario.note("validated", self.global_step)

        def configure_optimizers(self):
            self.scenario.reach("start")
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.1)
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 2), "interval": "step"}]

    return Model


def with_two_optimizers(model_class):
    """Lightning then counts two steps for each batch."""

    class Model(model_class):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.automatic_optimization = False
            self.save_hyperparameters({"rate": 0.1})

        def training_step(self, batch):
            self.manual_backward(super().training_step(batch))
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def on_load_checkpoint(self, checkpoint):
            assert checkpoint["hyper_parameters"] == {"rate": 0.1}

        def configure_optimizers(self):
            return [torch.optim.AdamW(self.layers[index].parameters(), lr=self.hparams.rate) for index in (0, 2)]

    return Model


class Logger(lightning.pytorch.loggers.Logger):
    name, version = "log", 0

    def __init__(self, scenario):
        self.scenario = scenario

    def log_metrics(self, metrics, step=None):
        if "stragglers/suspects" in metrics:
            self.scenario.note("scores", metrics)

    def log_hyperparams(self, params):
        pass


class Thaw(lightning.pytorch.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.layers[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.make_trainable(module.layers[0])
            module.layers[1].p, module.trainer.accumulate_grad_batches = 0.25, 3


def train(
    folder,
    events=(),
    steps=8,
    width=4,
    workers=0,
    validate=False,
    start_from=None,
    load=None,
    distribute=True,
    options=(),
    package="lightning.pytorch",
    stream=False,
    sharded=False,
    finder=False,
    thaw=False,
    save_hook=False,
    manual=False,
    arguments=(),
    stateful_callbacks=False,
    scaler=False,
    more_steps=0,
):
    pl, scenario = importlib.import_module(package), Scenario(folder, events)
    if load:
        return digest(model_class(pl).load_from_checkpoint(load))
    if more_steps:
        scenario.join_a_job()
    torch.manual_seed(0)
    model = (with_two_optimizers(model_class(pl)) if manual else model_class(pl))(scenario, width)
    scenario.model = model
    ours = ResilienceCallback(**{"path": scenario.folder / "checkpoints", "interval": "1h", **dict(options)})
    finders = [pl.callbacks.LearningRateFinder(num_training_steps=1, update_attr=False)] if finder else []
    stateful = [
        pl.callbacks.EarlyStopping("loss", min_delta=1e9, patience=3),
        pl.callbacks.ModelCheckpoint(scenario.folder / "own", monitor="loss", save_top_k=2),
    ]
    if scaler:
        arguments = {"plugins": [pl.plugins.MixedPrecision("16-mixed", "cpu", scenario.make_scaler())]}
    trainer = pl.Trainer(
        **dict(arguments),
        callbacks=[ours, *finders, *([Thaw()] if thaw else []), *(stateful if stateful_callbacks else [])],
        **(job_size() if distribute else {}),
        strategy=pl.strategies.ModelParallelStrategy(2, 1) if sharded else "auto",
        max_steps=steps,
        accumulate_grad_batches=1 if manual else 2,
        num_sanity_val_steps=0,
        default_root_dir=scenario.folder / "own",
        logger=Logger(scenario),
        enable_checkpointing=validate,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    save = trainer.strategy.save_checkpoint

    def watched_save(*arguments, **options):
        scenario.reach("save")
        save(*arguments, **options)

    trainer.strategy.save_checkpoint = watched_save
    if save_hook:
        model.on_save_checkpoint = lambda checkpoint: None
    loader = DataLoader(Stream() if stream else samples(), batch_size=2, shuffle=not stream, num_workers=workers)
    trainer.fit(model, loader, DataLoader(samples(), batch_size=4) if validate else None, ckpt_path=start_from)
    if more_steps:
        trainer.fit_loop.epoch_loop.max_steps += more_steps
        trainer.fit(model, loader)
    scenario.note("finished")
    return digest(model)

"""One rank of test_checkpoints.py. It uses only documented names, so that any release of rtj can run it.

A step is two batches, and on two ranks an epoch is six steps. The result depends on the order of the data, the random
state, the optimizer and the schedule.
"""

import json
import os
import signal
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

import trainer_sidecar

STEPS = 16
SAMPLES = torch.arange(48)
STOP_AT_BATCH = int(os.environ["STOP_AT_BATCH"])

torch.manual_seed(0)
layers = nn.Sequential(nn.Embedding(len(SAMPLES), 4), nn.Dropout(0.5), nn.Linear(4, 2))
batches = []


def loss_of(model, batch):
    batches.append(batch.tolist())
    if len(batches) == STOP_AT_BATCH:
        os.kill(os.getpid(), signal.SIGTERM)
    if 0 < STOP_AT_BATCH <= len(batches):
        time.sleep(0.2)  # no documented call says when the ranks have voted, and any later step would do as well
    return (model(batch) - 1).square().mean()


def optimizer_and_schedule():
    optimizer = torch.optim.AdamW(layers.parameters(), lr=0.1)
    return optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.5)


def loop():
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer, schedule = optimizer_and_schedule()
    loader = DataLoader(SAMPLES, batch_size=2, sampler=DistributedSampler(SAMPLES))
    with trainer_sidecar.Training({"model": model, "optimizer": optimizer, "schedule": schedule}, loader) as training:
        for micro_batches in training.steps(STEPS, global_batch=8):
            for batch in micro_batches:
                (loss_of(model, batch) * micro_batches.weight).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()


def lightning():
    from lightning.pytorch import LightningModule, Trainer

    from trainer_sidecar.integrations.lightning import ResilienceCallback, job_size

    class Model(LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = layers

        def training_step(self, batch):
            return loss_of(self.layers, batch)

        def configure_optimizers(self):
            optimizer, schedule = optimizer_and_schedule()
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    trainer = Trainer(
        callbacks=[ResilienceCallback()],
        **job_size(),
        accelerator="cpu",
        max_steps=STEPS,
        accumulate_grad_batches=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Model(), DataLoader(SAMPLES, batch_size=2, shuffle=True))


def huggingface():
    from transformers import Trainer, TrainingArguments

    from trainer_sidecar.integrations.huggingface import ResilienceCallback

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = layers

        def forward(self, labels):
            return {"loss": loss_of(self.layers, labels)}

    arguments = TrainingArguments(
        max_steps=STEPS,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=0.1,
        save_strategy="no",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    data = [{"labels": sample} for sample in SAMPLES]
    Trainer(Model(), arguments, train_dataset=data, callbacks=[ResilienceCallback()]).train()


try:
    {"loop": loop, "lightning": lightning, "huggingface": huggingface}[os.environ["ADAPTER"]]()
finally:
    weights = [each.tolist() for each in layers.parameters()]
    report = {"package": str(Path(trainer_sidecar.__file__).parent), "batches": batches, "weights": weights}
    Path(f"report-{os.environ['RANK']}.json").write_text(json.dumps(report))

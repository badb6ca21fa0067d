import torch
from torch import nn
from transformers import (
    EarlyStoppingCallback,
    PreTrainedConfig,
    PreTrainedModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from tests.integration.frameworks.scenario import SAMPLES, Scenario, digest, samples
from trainer_sidecar.integrations.huggingface import ResilienceCallback


class Config(PreTrainedConfig):
    model_type = "tiny"
    width: int = 4
    extra_layer: bool = False


class Model(PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.layers = nn.Sequential(nn.Embedding(SAMPLES, config.width), nn.Dropout(0.5), nn.Linear(config.width, 2))
        if config.extra_layer:
            self.layers.append(nn.Linear(2, 2))
        self.post_init()

    def forward(self, labels):
        self.on_batch(labels)
        return {"loss": (self.layers(labels) - 1).square().mean()}


class Logger(TrainerCallback):
    def __init__(self, scenario):
        self.scenario = scenario

    def on_log(self, args, state, control, logs, **_):
        if "stragglers/suspects" in logs:
            self.scenario.note("scores", logs)

    def on_evaluate(self, args, state, control, **_):
        self.scenario.note("validated", state.global_step)


class Annotator(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        state.is_annotated = True  # not one of its fields, so the Trainer does not save it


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
    extra_layer=False,
    arguments=(),
    peft_route=None,
    gathers=False,
    own_loader=False,
    stateful_callbacks=False,
    scaler=False,
    more_steps=0,
):
    scenario = Scenario(folder, events)
    if load:
        return digest(Model.from_pretrained(load))

    class Watched(Trainer):
        def get_train_dataloader(self):
            scenario.reach("start")
            return super().get_train_dataloader()

        def _save(self, *arguments, **options):
            if gathers == "after a failed write" and self.state.global_step < steps:
                scenario.fill_the_disk()
            super()._save(*arguments, **options)

        def _save_optimizer_and_scheduler(self, output_dir):
            """With `gathers`, as under FSDP: collective calls follow what rank 0 alone writes."""
            if gathers and scenario.rank == 0 and self.state.global_step < steps:
                if gathers == "after another failure":
                    scenario.fill_the_disk()
                torch.save({}, f"{output_dir}/no such folder/model.bin")
            if gathers:
                torch.distributed.barrier()
            super()._save_optimizer_and_scheduler(output_dir)

        def _save_rng_state(self, output_dir):
            scenario.reach("save")
            super()._save_rng_state(output_dir)

    if own_loader:
        Watched._load_scaler = lambda *arguments: Trainer._load_scaler(*arguments)

    def on_batch(batch):
        if model.training:
            scenario.note("batch", [trainer.state.global_step, batch.tolist()])
        else:
            scenario.note_validation_batch()

    if more_steps:
        scenario.join_a_job()
    torch.manual_seed(0)
    model = Model(Config(width=width, extra_layer=extra_layer))
    model.on_batch, scenario.model = on_batch, model
    if peft_route:
        import peft

        lora = peft.LoraConfig(r=2, target_modules=["layers.2"])
        embedding = model.layers[0]
        if peft_route == "added":
            model.add_adapter(lora)
        else:
            model = peft.get_peft_model(model, lora)
        embedding.requires_grad_()
    strategy = "epoch" if validate else "no"
    settings = {
        "output_dir": scenario.folder / "own",
        "max_steps": steps,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.1,
        "lr_scheduler_type": "inverse_sqrt",
        "warmup_steps": 1,
        "logging_steps": 1,
        "eval_strategy": strategy,
        "save_strategy": strategy,
        "dataloader_num_workers": workers,
        "use_cpu": distribute,
        "report_to": "none",
        "disable_tqdm": True,
    }
    data = [{"labels": sample} for sample in samples()]
    trainer = Watched(model, TrainingArguments(**settings | dict(arguments)), train_dataset=data, eval_dataset=data)
    trainer.add_callback(Logger(scenario))
    if stateful_callbacks:
        trainer.add_callback(EarlyStoppingCallback(3, early_stopping_threshold=1e9))
        trainer.add_callback(Annotator())
    trainer.add_callback(
        ResilienceCallback(**{"path": scenario.folder / "checkpoints", "interval": "1h", **dict(options)})
    )
    if scaler:
        trainer.accelerator.scaler = scenario.make_scaler()  # by itself it has one only on a GPU
    trainer.train(resume_from_checkpoint=start_from)
    if more_steps:
        trainer.args.max_steps = more_steps  # it counts from 0 again
        trainer.train()
    scenario.note("finished")
    return digest(model)

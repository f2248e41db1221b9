"""One training, under each trainer. An epoch is one step of two accumulated batches of 12, so the
order of the samples and their spread over the ranks do not matter.

Only a process that then forks the ranks imports this: the trainers take seconds to import, and
keep state in the process.
"""

import os
import re
import tempfile
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import trainops
import trainops.trainers.accelerate
import trainops.trainers.lightning
import trainops.trainers.transformers
from tests import manual
from tests.trainops.trainers.networks import NETWORKS, PICTURES, pictures
from tests.trainops.trainers.task import BATCH, CLASSES, CLIP, Model, make_optimizer, samples

MANUAL = Path(__file__).parents[3] / "docs" / "trainers.md"


def from_manual(name):
    """What the manual's line imports under `name`."""
    names = {}
    exec(re.search(rf"^from trainops\S+ import {name}$", MANUAL.read_text(), re.M)[0], names)
    return names[name]


def loader(size):
    return DataLoader(samples(), BATCH // size)


class Module(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.backbone, self.head = model.backbone, model.head

    def training_step(self, batch):
        return self.head(self.backbone(batch["x"]), batch["labels"])

    def configure_optimizers(self):
        return make_optimizer(self)


def lightning(model, folder, size, device, half, epochs, resume, strategy=None, clip=CLIP):
    saves = strategy is None
    strategy = strategy or from_manual("ShardedHeadStrategy")()
    trainer = pl.Trainer(
        strategy=strategy,
        accelerator=device,
        devices=1,
        num_nodes=size,
        plugins=[TorchElasticEnvironment()],
        precision={None: "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}[half],
        gradient_clip_val=clip,
        accumulate_grad_batches=2,
        max_epochs=epochs,
        callbacks=[pl.callbacks.ModelCheckpoint(folder, "last", enable_version_counter=False)]
        * saves,
        enable_checkpointing=saves,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Module(model)
    if strategy == "ddp":
        trainops.exclude_from_ddp(module)
    trainer.fit(module, loader(size), ckpt_path=resume and resume / "last.ckpt")


def accelerate(model, folder, size, device, half, epochs, resume, kind=None):
    accelerator = (kind or from_manual("Accelerator"))(
        cpu=device == "cpu", mixed_precision=half, gradient_accumulation_steps=2
    )
    model, optimizer, batches = accelerator.prepare(model, make_optimizer(model), loader(size))
    if resume:
        accelerator.load_state(resume)
    for _ in range(2 if resume else 0, epochs):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), CLIP)
                optimizer.step()
                optimizer.zero_grad()
    accelerator.save_state(folder)


def hugging_face(model, folder, size, device, half, epochs, resume, kind=None):
    arguments = transformers.TrainingArguments(
        output_dir=folder,
        use_cpu=device == "cpu",
        ddp_backend=dist.get_backend() if size > 1 else None,
        per_device_train_batch_size=BATCH // size,
        gradient_accumulation_steps=2,
        max_grad_norm=CLIP,
        num_train_epochs=epochs,
        lr_scheduler_type="constant",
        save_strategy="no" if kind else "epoch",
        report_to="none",
        disable_tqdm=True,
        **({half: True} if half else {}),
    )
    optimizers = make_optimizer(model.to(device)), None
    trainer = (kind or from_manual("Trainer"))(
        model, arguments, train_dataset=samples(), optimizers=optimizers
    )
    trainer.train(resume and str(resume / "checkpoint-2"))


def train(trainer, folder, size, device, half, epochs, resume, model):
    globals()[trainer](model, folder, size, device, half, epochs, resume)
    torch.save(trainops.whole_state_dict(model.to(device)), folder / f"rank{os.environ['RANK']}.pt")


def train_unaided(trainer, folder, size, *_):
    """With the trainer's own classes, after the one fix that DDP's error asks for."""
    model, arguments = trainops.exclude_from_ddp(Model()), (folder, size, "cpu", None, 2, None)
    with pytest.raises(RuntimeError, match=r"Use trainops\.clip_grad_norm_"):
        if trainer == "lightning":
            lightning(model, *arguments, strategy="ddp")
        elif trainer == "accelerate":
            accelerate(model, *arguments, kind=trainops.trainers.accelerate.accelerate.Accelerator)
        else:
            hugging_face(model, *arguments, kind=transformers.Trainer)
    if dist.get_rank() == 0 and trainer != "hugging_face":
        with pytest.raises(RuntimeError, match="the others would be in no file"):
            if trainer == "lightning":
                pl.plugins.TorchCheckpointIO().save_checkpoint(model.state_dict(), folder / "a")
            else:
                trainops.trainers.accelerate.accelerate.utils.save(model.state_dict(), folder / "a")
    dist.barrier()


def recipe(trainer, folder, size, device, edition, _):
    """The manual's, as torchrun would start it."""
    os.environ.update(
        LOCAL_RANK=os.environ["RANK"],
        LOCAL_WORLD_SIZE=str(size),
        GROUP_RANK="0",
        TORCHELASTIC_RUN_ID="recipe",
        CUDA_VISIBLE_DEVICES="",
    )
    os.chdir(folder)
    dataset, batch = pictures(), PICTURES // size
    sampler = DistributedSampler(dataset) if trainer == "norm_layer" else None
    names = {
        "make_model": NETWORKS[trainer],
        "dataset": dataset,
        "loader": DataLoader(dataset, batch, sampler=sampler),
        "example": default_collate(dataset)["pixel_values"],
        "device": device,
    }
    if trainer == "hugging_face":
        names["arguments"] = transformers.TrainingArguments(
            use_cpu=True,
            ddp_backend="gloo",
            per_device_train_batch_size=batch,
            optim="sgd",
            learning_rate=0.1,
            lr_scheduler_type="constant",
            max_grad_norm=0,
            save_strategy="no",
            report_to="none",
        )
    torch.manual_seed(0)
    exec(manual.examples("docs/trainers.md", edition, "python")[[*NETWORKS].index(trainer)], names)
    if dist.get_rank() == 0:
        assert names["report"].parity.passed and not names["report"].folding.kept


class Counted(torch.nn.Linear):
    """Divides by the count of all ranks and batches, as language models do, or takes a mean."""

    def __init__(self, divides):
        super().__init__(5, CLASSES)
        self.divides = divides

    def forward(self, x, labels, **others):
        losses = torch.nn.functional.cross_entropy(super().forward(x), labels, reduction="none")
        count = others["num_items_in_batch"].to(x.device) if self.divides else len(losses)
        return {"loss": losses.sum() / count}


def default_scaling(_, folder, size, *__):
    """Its step is the mean's over both ranks and two batches, of which some labels are ignored."""
    for divides in False, True:
        model, data = Counted(divides), samples()
        for sample in data[:7] * divides:
            sample["labels"] = torch.tensor(-100)
        weight, bias = (p.detach().double().requires_grad_() for p in model.parameters())
        batch = default_collate(data)
        logits = batch["x"].double() @ weight.T + bias
        torch.nn.functional.cross_entropy(logits, batch["labels"]).backward()
        arguments = transformers.TrainingArguments(
            output_dir=folder,
            use_cpu=True,
            ddp_backend="gloo",
            per_device_train_batch_size=BATCH // size,
            gradient_accumulation_steps=2,
            optim="sgd",
            learning_rate=1.0,
            max_grad_norm=0,
            max_steps=1,
            save_strategy="no",
            report_to="none",
        )
        from_manual("Trainer")(model, arguments, train_dataset=data).train()
        torch.testing.assert_close(model.weight, (weight - weight.grad).float())


def _rank(rank, store, function, trainer, folder, size, device, *arguments):
    os.environ.update(
        dict.fromkeys(["RANK", "GROUP_RANK"], str(rank)),
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"),
        WORLD_SIZE=str(size),
        LOCAL_RANK="0" if trainer == "lightning" or device == "cuda" else str(rank),
        LOCAL_WORLD_SIZE="1",
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="0",
        NCCL_HOSTID=f"rank-{rank}",
        OMP_NUM_THREADS="1",
    )
    torch.set_num_threads(1)
    is_resumed = function == "train" and arguments[-1]
    torch.manual_seed(1 if is_resumed else 0)  # it starts elsewhere
    model = Model()  # before the process group, as a script makes it
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{store}", world_size=size, rank=rank)
    globals()[function](trainer, folder, size, device, *arguments, model)
    dist.barrier()
    dist.destroy_process_group()  # a fork exits at once, maybe before NCCL has sent its last bytes


def launch(function, trainer, folder, size, *arguments):
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (f"{scratch}/store", function, trainer, folder, size, *arguments)
        torch.multiprocessing.start_processes(_rank, arguments, size, start_method="fork")

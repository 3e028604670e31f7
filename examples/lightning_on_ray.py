"""Lightning under a TorchTrainer. After a failure it goes on from the middle of its epoch.

python examples/lightning_on_ray.py /data/train /data/val /shared/runs
"""

import sys
import tempfile

import lightning
import ray.train
import torch
from ray.train.lightning import RayDDPStrategy, RayLightningEnvironment, prepare_trainer
from ray.train.torch import TorchTrainer

from ray_wds import Loader, build_model
from ray_wds.vision import ImageClassification


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = build_model("small_cnn", num_classes=10)

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

    def validation_step(self, batch):
        accuracy = (self.model(batch[0]).argmax(1) == batch[1]).float().mean()
        self.log("val_acc", accuracy, batch_size=len(batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


class ReportCheckpoints(lightning.Callback):
    """Lightning puts the loader's state into its checkpoint, and this hands that to Ray."""

    def __init__(self, every_steps: int) -> None:
        self.every_steps = every_steps

    def on_train_batch_end(self, trainer, *_) -> None:
        if trainer.global_step % self.every_steps == 0:
            with tempfile.TemporaryDirectory() as folder:
                trainer.save_checkpoint(f"{folder}/last.ckpt")
                mine = ray.train.Checkpoint(folder) if trainer.is_global_zero else None
                ray.train.report({"step": trainer.global_step}, mine)


def train(config: dict) -> None:
    transform = ImageClassification("cifar", train=True)
    size = {"global_batch_size": config["global_batch_size"]}
    train_loader = Loader(config["train"], shuffle=True, transform=transform, **size)
    val_loader = Loader(config["val"], transform=transform.with_options(train=False), **size)
    trainer = lightning.Trainer(
        max_epochs=2,
        strategy=RayDDPStrategy(),
        plugins=[RayLightningEnvironment()],
        callbacks=[ReportCheckpoints(config["every_steps"]), *config.get("callbacks", [])],
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    checkpoint = ray.train.get_checkpoint()
    with tempfile.TemporaryDirectory() as folder:
        start = checkpoint and f"{checkpoint.to_directory(folder)}/last.ckpt"
        prepare_trainer(trainer).fit(Classifier(), train_loader, val_loader, ckpt_path=start)


def main(train_shards: str, val_shards: str, storage_path: str, **changes) -> ray.train.Result:
    config = {"train": train_shards, "val": val_shards, "global_batch_size": 128}
    return TorchTrainer(
        train,
        train_loop_config=config | {"every_steps": 100} | changes,
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            storage_path=storage_path, failure_config=ray.train.FailureConfig(max_failures=3)
        ),
    ).fit()


if __name__ == "__main__":
    print(main(*sys.argv[1:]).checkpoint)

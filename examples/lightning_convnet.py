"""A Lightning script for a small convolutional net. Only `strategy=` is hpcshard's.

    mpiexec -n 2 python examples/lightning_convnet.py --steps 20
    mpiexec -n 3 python examples/lightning_convnet.py --steps 40

The second command resumes the first, and ends with the weights of 40 steps on one rank.
"""

import argparse

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import Accuracy

from hpcshard.torch.lightning import Strategy


class ConvNet(lightning.LightningModule):
    def __init__(self, dropout):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(dropout), nn.Linear(8 * 5 * 5, 4)),
        )
        self.accuracy = Accuracy("multiclass", num_classes=4)

    def training_step(self, batch):
        images, labels = batch
        return nn.functional.cross_entropy(self.layers(images), labels)

    def validation_step(self, batch):
        images, labels = batch
        self.accuracy.update(self.layers(images), labels)
        self.log("accuracy", self.accuracy)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=3e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def pictures(count):
    """Four patterns under noise."""
    patterns = torch.randn(4, 1, 12, 12, generator=torch.Generator().manual_seed(0))
    labels = torch.randint(4, (count,))
    return TensorDataset(patterns[labels] + 2 * torch.randn(count, 1, 12, 12), labels)


def train(strategy, steps, dropout):
    lightning.seed_everything(0, verbose=False)
    trainer = lightning.Trainer(
        strategy=strategy,
        max_steps=steps,
        accumulate_grad_batches=6,  # A step's batches, over all ranks.
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    training = DataLoader(pictures(500), batch_size=8, shuffle=True)
    trainer.fit(ConvNet(dropout), training, DataLoader(pictures(100), batch_size=16))
    return trainer


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--run-dir", default="runs/convnet")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--dropout", type=float, default=0.1)
    args = parser.parse_args()
    trainer = train(Strategy(args.run_dir), args.steps, args.dropout)
    digest = trainer.optimizers[0].digest()
    if trainer.is_global_zero:
        print("weights", digest)

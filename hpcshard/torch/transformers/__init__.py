"""Hugging Face's Trainer on hpcshard. `Trainer` is public; the modules are internal."""

from hpcshard.torch.transformers.accelerator import hide_job_size
from hpcshard.torch.transformers.trainer import Trainer

__all__ = ["Trainer"]

hide_job_size()  # On import, since a script makes its TrainingArguments before its Trainer.

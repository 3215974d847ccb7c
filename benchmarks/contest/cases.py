"""What is trained: a workload, a dtype, a number of microbatches a rank, and an optimizer."""

from dataclasses import dataclass, replace

SHAPES = {
    "mlp": {"layers": 16, "width": 2048, "rows": 8},
    "odd": {"layers": 24, "width": 771, "rows": 8, "hidden": (1201, 517, 1543, 929)},
    "distilgpt2": {"n_layer": 6, "tokens": 32},
    "small": {"layers": 100, "width": 100, "rows": 8},
    "narrow": {"layers": 12, "width": 1024, "rows": 64},
    "brief": {"layers": 12, "width": 1024, "rows": 2},
    "gpt": {"layers": 4, "width": 512, "vocabulary": 2048, "rows": 1, "tokens": 64},
    "busy": {"layers": 4, "width": 512, "vocabulary": 2048, "rows": 8, "tokens": 256},
}
# Without bfloat16 instructions, a row costs as much as a whole float32 microbatch or more.
BFLOAT16_SHAPES = {"mlp": {"width": 768, "rows": 1}, "distilgpt2": {"tokens": 2}}
TINY_SHAPES = {
    "mlp": {"layers": 3, "width": 32, "rows": 4},
    "odd": {"layers": 3, "width": 13, "rows": 4, "hidden": (7, 19)},
    "distilgpt2": {"n_layer": 2, "n_embd": 24, "n_head": 2, "vocab_size": 101, "tokens": 8},
    "small": {"layers": 3, "width": 10, "rows": 4},
    "gpt": {"layers": 2, "width": 32, "vocabulary": 50, "rows": 1, "tokens": 8},
    "busy": {"layers": 2, "width": 32, "vocabulary": 50, "rows": 4, "tokens": 16},
}
OPTIMIZERS = {"adamw": "AdamW", "muon": "Muon + AdamW", "rmsprop": "RMSprop"}
UNTUNED = "-untuned"
TITLES = {"mlp": "MLP", "distilgpt2": "distilgpt2", "small": "Small tensors"}
TITLES |= {"narrow": "Narrow MLP", "brief": "Narrow MLP, 2 rows", "odd": "Odd MLP"}
TITLES |= {"gpt": "GPT, 64 tokens", "busy": "GPT, 2,048 tokens"}
TOLERANCES = {"float32": 0.002, "bfloat16": 0.1}
"""How far two contenders' updates may lie apart, over their length."""


@dataclass(frozen=True)
class Case:
    workload: str
    dtype: str
    microbatches: int
    is_tuned: bool = True
    """Whether malloc is."""
    is_tiny: bool = False
    optimizer: str = "adamw"

    @classmethod
    def parse(cls, name):
        workload, dtype, count, *rest = name.removesuffix(UNTUNED).split("-")
        (optimizer,) = rest or ["adamw"]
        if workload not in SHAPES or dtype not in TOLERANCES or int(count) < 1:
            raise ValueError(name)
        if optimizer not in OPTIMIZERS:
            raise ValueError(name)
        return cls(workload, dtype, int(count), not name.endswith(UNTUNED), optimizer=optimizer)

    @property
    def name(self):
        words = [self.workload, self.dtype, str(self.microbatches), self.optimizer]
        return "-".join(words).removesuffix("-adamw") + UNTUNED * (not self.is_tuned)

    @property
    def tolerance(self):
        """Torch's Muon iterates in bfloat16, whatever the weights are."""
        return TOLERANCES["bfloat16" if self.optimizer == "muon" else self.dtype]

    @property
    def shape(self):
        if self.is_tiny:
            return TINY_SHAPES.get(self.workload, TINY_SHAPES["mlp"])
        smaller = BFLOAT16_SHAPES.get(self.workload, {}) if self.dtype == "bfloat16" else {}
        return SHAPES[self.workload] | smaller

    @property
    def adamw(self):
        """With the usual eps, Adam would hide a gradient that is wrongly scaled."""
        lr = 1e-2 if self.dtype == "bfloat16" else 1e-3
        return {"lr": lr, "eps": 1e-2, "weight_decay": 0.01}

    def tiny(self):
        return replace(self, is_tiny=True)

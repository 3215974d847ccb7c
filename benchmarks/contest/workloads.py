"""The models. Each maps a microbatch to its loss, and has `blocks` for FSDP2 to wrap."""

import itertools

import torch
from torch import nn


class MLP(nn.Module):
    def __init__(self, layers, width, rows):
        super().__init__()
        self.shape = (rows, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))

    def forward(self, x):
        for block in self.blocks:
            x = torch.tanh(block(x))
        return x.float().square().mean()

    def microbatch(self, generator, dtype):
        return torch.randn(self.shape, generator=generator).to(dtype)


class OddMLP(MLP):
    """Residual blocks with LayerNorm, whose mid-sized tensors fit no bucket evenly."""

    def __init__(self, layers, width, rows, hidden):
        super().__init__(0, width, rows)
        for inner in itertools.islice(itertools.cycle(hidden), layers):
            up, down = nn.Linear(width, inner), nn.Linear(inner, width)
            self.blocks.append(nn.Sequential(nn.LayerNorm(width), up, nn.Tanh(), down))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x.float().square().mean()


class Rows(nn.Module):
    """A residual layer whose matrix has a tensor for each row."""

    def __init__(self, width):
        super().__init__()
        for row in range(width):
            self.register_parameter(f"row{row}", nn.Parameter(torch.empty(width)))

    def forward(self, x):
        return x + 0.1 * torch.tanh(x @ torch.stack(list(self._parameters.values())))


class SmallTensors(MLP):
    def __init__(self, layers, width, rows):
        super().__init__(0, width, rows)
        self.blocks.extend(Rows(width) for _ in range(layers))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.float().square().mean()


class GPT2(nn.Module):
    """With `n_layer=6`, the defaults are distilgpt2's configuration. Dropout is off."""

    def __init__(self, tokens, **config):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.tokens = tokens
        dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        self.model = GPT2LMHeadModel(GPT2Config(use_cache=False, **dropout, **config))

    @property
    def blocks(self):
        return self.model.transformer.h

    def forward(self, tokens):
        return self.model(tokens, labels=tokens).loss

    def microbatch(self, generator, dtype):
        return torch.randint(self.model.config.vocab_size, (1, self.tokens), generator=generator)


class GPT(nn.Module):
    """In plain torch, with heads of 64 or fewer, and no dropout."""

    def __init__(self, layers, width, vocabulary, rows, tokens):
        super().__init__()
        self.shape = (rows, tokens + 1)
        self.embed, self.place = nn.Embedding(vocabulary, width), nn.Embedding(tokens, width)
        sizes, order = (
            (width, -(-width // 64), 4 * width),
            {"batch_first": True, "norm_first": True},
        )
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(*sizes, 0.0, "gelu", **order) for _ in range(layers)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False))

    def forward(self, tokens):
        x = self.embed(tokens[:, :-1]) + self.place.weight
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], dtype=x.dtype)
        for block in self.blocks:
            x = block(x, mask, is_causal=True)
        logits = self.head(x).flatten(0, 1).float()
        return nn.functional.cross_entropy(logits, tokens[:, 1:].flatten())

    def microbatch(self, generator, dtype):
        return torch.randint(self.embed.num_embeddings, self.shape, generator=generator)


MODELS = {"mlp": MLP, "narrow": MLP, "brief": MLP, "small": SmallTensors, "distilgpt2": GPT2}
MODELS |= {"odd": OddMLP, "gpt": GPT, "busy": GPT}


@torch.no_grad()
def build(workload, shape, dtype):
    """A float32 model with seeded weights, all of which `dtype` holds exactly."""
    with torch.device("meta"):
        model = MODELS[workload](**shape)
    generator, made = torch.Generator().manual_seed(0), {}
    for module in model.modules():
        for name, blank in module._parameters.items():
            if blank is not None:
                if blank not in made:  # Tied weights stay tied.
                    made[blank] = nn.Parameter(_seeded(blank.shape, generator, dtype))
                    if isinstance(module, nn.LayerNorm) and name == "weight":
                        made[blank] += 1
                module._parameters[name] = made[blank]
    return model


def _seeded(shape, generator, dtype):
    bound = (3 / shape[-1]) ** 0.5
    values = torch.empty(shape).uniform_(-bound, bound, generator=generator)
    for piece in values.view(-1).split(1 << 16):  # A whole copy would count as peak memory.
        piece.copy_(piece.to(dtype))
    return values

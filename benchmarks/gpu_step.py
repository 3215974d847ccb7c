"""A whole training step of a Llama-shaped transformer, with hpcshard and with PyTorch alone.

Every contender has bfloat16 weights and gradients. hpcshard adds float32 sums, masters and moments.
Plain fused AdamW keeps everything in bfloat16, which loses small updates, so there is also a
contender with float32 masters and moments.
"""

import contextlib
import gc
import os
import statistics
import tempfile
import time
from dataclasses import dataclass, replace

import torch
from harness import say
from torch import distributed, nn
from torch.nn import functional

import hpcshard.torch

DEVICE = "cuda"
WARMUPS = 2
STREAMS = {"default": torch.cuda.default_stream, "side": torch.cuda.Stream}
FIXED_BYTES, LAYER_BYTES = 6 << 30, 3 << 29
"""A little more than the hungriest contender needs on a rank."""


@dataclass(frozen=True)
class Shape:
    """1.1 billion parameters, and a microbatch of 4,096 tokens."""

    layers: int = 22
    width: int = 2048
    hidden: int = 5632
    heads: int = 32
    key_heads: int = 4
    vocabulary: int = 32000
    rows: int = 2
    length: int = 2048


class Block(nn.Module):
    def __init__(self, shape):
        super().__init__()
        width, hidden, self.head_width = shape.width, shape.hidden, shape.width // shape.heads
        keys, self.sharing = shape.key_heads * self.head_width, shape.heads // shape.key_heads
        self.first_norm = nn.RMSNorm(width)
        self.q, self.k, self.v, self.out = (linear(width, n) for n in (width, keys, keys, width))
        self.second_norm = nn.RMSNorm(width)
        self.gate, self.up = linear(width, hidden), linear(width, hidden)
        self.down = linear(hidden, width)

    def forward(self, x, cos, sin):
        y = self.first_norm(x)
        q, k, v = (
            project(y).unflatten(2, (-1, self.head_width)).transpose(1, 2)
            for project in (self.q, self.k, self.v)
        )
        q, k = (t * cos + t.roll(self.head_width // 2, -1) * sin for t in (q, k))
        k, v = (t.repeat_interleave(self.sharing, 1) for t in (k, v))
        y = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        y = self.second_norm(x)
        return x + self.down(functional.silu(self.gate(y)) * self.up(y))


class Llama(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.embed = nn.Embedding(shape.vocabulary, shape.width)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm, self.head = nn.RMSNorm(shape.width), linear(shape.width, shape.vocabulary)
        half = shape.width // shape.heads // 2
        angles = torch.arange(shape.length)[:, None] * 1e4 ** (-torch.arange(half) / half)
        self.register_buffer("cos", angles.cos().repeat(1, 2), persistent=False)
        self.register_buffer("sin", torch.cat([-angles.sin(), angles.sin()], 1), persistent=False)

    def forward(self, tokens):
        x, length = self.embed(tokens[:, :-1]), tokens.shape[1] - 1
        for block in self.blocks:
            x = block(x, self.cos[:length], self.sin[:length])
        logits = self.head(self.norm(x)).flatten(0, 1).float()
        return functional.cross_entropy(logits, tokens[:, 1:].flatten())


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def adamw(parameters):
    return torch.optim.AdamW(parameters, 1e-5, fused=True)


def free_memory():
    import cupy

    gc.collect()
    torch.cuda.empty_cache()
    cupy.get_default_memory_pool().free_all_blocks()


class Trial:
    """Each method builds a fresh model, and returns median milliseconds on the slowest rank."""

    def __init__(self, mesh, shape, repeats):
        self.mesh, self.shape, self.repeats = mesh, shape, repeats
        size = shape.rows, shape.length + 1
        self.tokens = torch.randint(shape.vocabulary, size, device=DEVICE)
        self.few_tokens = self.tokens[:1, :9]  # So few that the GPU waits for the host.
        torch.cuda.synchronize()

    def model(self):
        free_memory()
        torch.manual_seed(0)
        with torch.device(DEVICE):
            return Llama(self.shape).bfloat16()

    def measure(self, **phases):
        """The phases run in turn, and the GPU finishes each before the next begins."""
        comm, times = self.mesh.sharding, {name: [] for name in phases}
        for _ in range(WARMUPS + self.repeats):
            for name, phase in phases.items():
                torch.cuda.synchronize()
                comm.Barrier()
                start = time.perf_counter()
                phase()
                torch.cuda.synchronize()
                times[name].append(max(comm.allgather(time.perf_counter() - start)))
        return {name: 1e3 * statistics.median(found[WARMUPS:]) for name, found in times.items()}

    def compute(self):
        model = self.model()

        def both_passes(tokens):
            return lambda: (model(tokens).backward(), model.zero_grad())

        return self.measure(compute=both_passes(self.tokens), idle=both_passes(self.few_tokens))

    def pytorch(self, *, masters, ddp):
        model = self.model()
        weights = [*model.parameters()]
        copies = [weight.detach().float() for weight in weights] if masters else []
        for copy in copies:
            copy.grad = torch.empty_like(copy)
        opt = adamw(copies or weights)
        if ddp:
            options = {"gradient_as_bucket_view": True, "broadcast_buffers": False}
            model = nn.parallel.DistributedDataParallel(model, **options)

        def step():
            model(self.tokens).backward()
            with torch.no_grad():
                if masters:
                    torch._foreach_copy_([c.grad for c in copies], [w.grad for w in weights])
                opt.step()
                if masters:
                    torch._foreach_copy_(weights, copies)
            model.zero_grad()

        return self.measure(step=step)["step"]

    def ours(self):
        model = self.model()
        opt = hpcshard.torch.shard(model, adamw(model.parameters()), self.mesh)
        gradients = [(weight, torch.randn_like(weight)) for weight in model.parameters()]

        def step():
            opt.backward(model(self.tokens))
            assert not opt.step().skipped

        def reduce():
            with opt.microbatch():
                for weight, gradient in gradients:
                    weight.grad = gradient

        def passes(tokens):
            return lambda: opt.backward(model(tokens))

        phases = {"step": step, "passes": passes(self.tokens)}
        if self.mesh.size == 1:  # With more, this would time the wait for messages.
            phases["idle_passes"] = passes(self.few_tokens)
        return self.measure(**phases, their_update=opt.step, reduce=reduce, update=opt.step)


def fitting(mesh, shape, sharers):
    """With fewer layers, if the GPU is too small."""
    room = torch.cuda.mem_get_info()[1] // sharers - FIXED_BYTES
    layers = min(mesh.sharding.allgather(max(1, room // LAYER_BYTES)))
    return replace(shape, layers=min(shape.layers, layers))


@contextlib.contextmanager
def process_group(mesh, backend):
    """The ranks are on one node, and meet through a file."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        meeting = mesh.sharding.bcast(f"file://{folder}/meeting")
        distributed.init_process_group(backend, meeting, rank=mesh.rank, world_size=mesh.size)
        yield
        distributed.destroy_process_group()
        mesh.sharding.Barrier()


def our_figures(trial, stream):
    with torch.cuda.stream(STREAMS[stream]()):
        found = trial.compute() | trial.ours()
    figures = {f"{name}_ms": found[name] for name in ("step", "compute", "reduce", "update")}
    figures["reduce_exposed_ms"] = exposed = found["passes"] - found["compute"]
    say(trial.mesh, f"  hpcshard on the {stream + ' stream':25} {found['step']:8.1f} ms")
    alone = "passes {compute:.1f}, reduction {reduce:.1f}, update and gather {update:.1f}"
    say(trial.mesh, f"    alone: {alone.format(**found)} ms")
    say(trial.mesh, f"    the reduction lengthens the passes by {exposed:.1f} ms")
    if trial.mesh.size > 1:
        figures["overlap"] = overlap = 1 - exposed / found["reduce"]
        say(trial.mesh, f"    overlap: {overlap:.0%} of the reduction is hidden")
    else:
        figures["host_ms"] = host = found["idle_passes"] - found["idle"]
        say(
            trial.mesh, f"    host time: {host:.1f} ms in hooks, beside torch's {found['idle']:.1f}"
        )
    return figures


def compare(mesh, shape, repeats):
    """Prints the figures, and returns them."""
    gpus = len(set(mesh.sharding.allgather(mesh._comms.device.name)))
    shape = fitting(mesh, shape, -(-mesh.size // gpus))
    trial, ddp = Trial(mesh, shape, repeats), mesh.size > 1
    with torch.device("meta"):
        count = sum(weight.numel() for weight in Llama(shape).parameters())
    figures = {"ranks": mesh.size, "gpus": gpus, "parameters": count, "layers": shape.layers}
    figures["tokens_on_a_rank"] = tokens = shape.rows * shape.length
    say(mesh, f"a step of {count:,} parameters in bfloat16, {tokens:,} tokens on a rank")
    say(mesh, f"  ranks: {mesh.size}, GPUs: {gpus}")
    if gpus < mesh.size:
        say(mesh, "  Ranks take turns on a GPU, where NCCL cannot run. gloo sums on the host.")
    for stream in STREAMS:
        figures[f"hpcshard_{stream}_stream"] = our_figures(trial, stream)

    backend = "nccl" if gpus == mesh.size else "gloo"
    name = f"DDP ({backend})" if ddp else "fused AdamW"
    figures["pytorch"] = {"name": name}
    with process_group(mesh, backend) if ddp else contextlib.nullcontext():
        for masters, state in ((True, "float32"), (False, "bfloat16")):
            figures["pytorch"][f"{state}_state_ms"] = ms = trial.pytorch(masters=masters, ddp=ddp)
            ratio = figures["hpcshard_default_stream"]["step_ms"] / ms
            label = f"{name}, {state} state{', as ours' * masters}"
            say(mesh, f"  {label:41} {ms:8.1f} ms  ours takes {ratio:.2f} x")
    return figures

"""Trains a byte-level GPT. Stop it at any time, and run it again on any number of ranks.

    mpiexec -n 2 python train_gpt.py --steps 30
    mpiexec -n 4 python train_gpt.py --steps 60 --pipeline 2 --schedule zero-bubble
    mpiexec -n 3 python train_gpt.py --steps 90 --auto

The last line is a digest of the weights. Neither ranks, stages nor stops change it.
"""

# ruff: noqa: E402
import os

# The bits of a matrix product depend on the number of threads. BLAS reads these on import.
THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
if not any(name in os.environ for name in THREADS):
    os.environ.update(dict.fromkeys(THREADS, "1"))

import argparse
import codecs
import importlib
import sys
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from types import SimpleNamespace

import gpt
import ml_dtypes
import numpy as np

import hpcshard as hs

SEED = 0
DTYPES = {
    "float32": np.float32,
    "float64": np.float64,
    "bfloat16": ml_dtypes.bfloat16,
    "float16": np.float16,
}
# The model, batch, microbatch, peak learning rate, and the steps over which that decays. The decay
# does not follow --steps, so that a finished run can be taken further.
SIZES = {
    "tiny": (gpt.Size(blocks=4, width=64, heads=4, context=32), 32, 4, 2e-3, 2000),
    "small": (gpt.Size(blocks=6, width=256, heads=4, context=128), 64, 4, 1e-3, 5000),
    "medium": (gpt.Size(blocks=12, width=768, heads=12, context=512), 256, 8, 6e-4, 20_000),
}


def parse(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--steps", type=int, default=60, help="the total to reach (default: 60)")
    add("--run-dir", default="runs/gpt", help="for checkpoints and metrics (default: runs/gpt)")
    add("--save-every", type=int, metavar="STEPS", help="besides the save at the end")
    add("--text", type=Path, metavar="FILE", help="default: the Python reference")
    add("--size", choices=SIZES, default="tiny")
    add("--data", type=int, help="length of the data axis; sharding takes the remaining ranks")
    add("--presum", type=int, metavar="K", help="microbatches that a node adds up by itself")
    add("--pipeline", type=int, help="number of stages (default: 1)")
    add("--auto", action="store_true", help="choose the mesh and buffer size for this allocation")
    add("--schedule", choices=["gpipe", "1f1b", "interleaved", "zero-bubble"])
    add("--muon", action="store_true", help="Muon for the blocks' matrices, AdamW for the rest")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", choices=DTYPES, default="float32")
    args = parser.parse_args(argv)
    if args.auto and (args.data, args.pipeline) != (None, None):
        parser.error("--auto chooses --data and --pipeline, so leave them out")
    return args


def make_mesh(args):
    if not args.auto:
        stages = 1 if args.pipeline is None else args.pipeline
        return hs.Mesh(data=args.data, pipeline=stages, device=args.device, presum=args.presum)
    size, batch, microbatch, *_ = SIZES[args.size]
    return hs.auto_mesh(
        gpt.parameters(size),
        microbatches=batch // microbatch,
        tokens=microbatch * size.context,
        dtype=args.dtype,
        schedule=args.schedule or "1f1b",
        device=args.device,
        presum=args.presum,
    )


def read_samples(path, context):
    """The text in rows of `context` + 1 bytes, each of which starts where the last one ends."""
    try:
        text = path.read_bytes() if path else "\n".join(topics.values()).encode()
    except OSError as error:
        sys.exit(f"cannot read --text {path}: {error.strerror}")
    text = text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")
    if len(text) <= context:
        sys.exit(f"--text {path} has {len(text)} bytes, but this size needs at least {context + 1}")
    windows = np.lib.stride_tricks.sliding_window_view(np.frombuffer(text, np.uint8), context + 1)
    return windows[::context]


def plain_trainer(factories, loss_of, mesh, rule, **options):
    """The optimizer and a training step, for ranks that each hold the whole model."""
    streams = np.random.default_rng(SEED).spawn(len(factories))
    layers = {name: factories[name](rng) for name, rng in zip(factories, streams, strict=True)}
    initial = {f"{name}.{key}": v for name in layers for key, v in layers[name].params.items()}
    opt = hs.ShardedOptimizer(initial, rule, mesh, **options)
    for name, layer in layers.items():
        layer.params = {key: opt.params[f"{name}.{key}"] for key in layer.params}

    def backward(saved, dy):
        """In backward order, so that each gradient is reduced and dropped before the next."""
        for name, layer in reversed(layers.items()):
            dy, gradients = layer.backward(saved.pop(), dy)
            for key, gradient in gradients:
                yield f"{name}.{key}", gradient

    def train(microbatches, load):
        for mb in microbatches:
            x, targets = load(mb)
            saved = []
            for layer, rng in zip(layers.values(), mb.rng.spawn(len(layers)), strict=True):
                x, kept = layer.forward(x, SimpleNamespace(rng=rng, training=True))
                saved.append(kept)
            loss, dy = loss_of(x, targets, opt.loss_scale)
            opt.accumulate(backward(saved, dy), weight=len(mb.indices), loss=loss)
        opt.step()

    return opt, train


def main(args):
    """Returns the digest on rank 0."""
    mesh = make_mesh(args)
    xp = importlib.import_module("cupy") if args.device == "cuda" else np
    size, batch, microbatch, peak, decay = SIZES[args.size]
    samples = read_samples(args.text, size.context)
    sampler = hs.Sampler(len(samples), mesh, batch=batch, microbatch=microbatch, seed=SEED)

    def load(mb):
        tokens = xp.asarray(samples[mb.indices])
        return tokens[:, :-1], tokens[:, 1:]

    model = gpt.layers(size, DTYPES[args.dtype], xp), partial(gpt.cross_entropy, xp=xp)
    lr = hs.cosine_schedule(peak, decay, warmup=decay // 200, final=peak / 10)
    options = {
        "rule": hs.AdamW(lr, betas=(0.9, 0.95), weight_decay=0.1),
        "groups": {"*.gain": {"weight_decay": 0.0}},
        "ties": gpt.TIES,
        "clip_norm": 1.0,
        "comm_buffer_mb": "auto" if args.auto else None,
        "loss_scale": "dynamic" if args.dtype == "float16" else None,
    }
    if args.muon:  # Scaled so that AdamW's learning rate suits it.
        muon = hs.Muon(lr, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
        options["groups"] |= {"*.up": muon, "*.down": muon}
    if mesh.pipeline.size == 1 and not args.schedule:
        opt, train = plain_trainer(*model, mesh, **options)
    else:
        schedule = args.schedule or "1f1b"
        opt = hs.Pipeline(
            *model, mesh, schedule=schedule, costs=gpt.costs(size), seed=SEED, **options
        )
        train = opt.step

    # An overflow in float16 is no fault: the step is skipped, and the loss scale comes down.
    with (
        np.errstate(over="ignore", invalid="ignore"),
        hs.Run(args.run_dir, opt, sampler=sampler, save_every=args.save_every) as run,
    ):
        for step in run.steps(args.steps):
            train(sampler.at(step), load)
    digest = opt.digest()
    return digest if mesh.rank == 0 else None


if __name__ == "__main__" and (digest := main(parse())):
    print(f"weights {digest}")

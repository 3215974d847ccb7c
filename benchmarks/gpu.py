"""Times hpcshard on GPUs. Ranks share them if there are too few.

parts:
  update   the fused update, against a device copy and PyTorch's
  offload  a step with its state on the GPU, and on the host
  step     a whole step of a transformer on one rank, against fused AdamW
  ddp      the same on a rank for each GPU, and at least two, against DDP
"""

import argparse
import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
from harness import launch, race, say

import hpcshard as hs
from hpcshard.core.dtypes import DTYPES
from hpcshard.device.binding import bind_gpu

PARAMETERS = 128 << 20
PASSES = 8  # In one timing, so that the wait at its end hardly counts.
UPDATE_BYTES = {"float32": 28, "bfloat16": 32}
"""Read and written for one parameter: sums, two moments, the weight and any master."""
NO_TORCH = "not measured, since no PyTorch with CUDA is installed"


def optimizer(mesh, size, dtype="float32", **options):
    """And one microbatch of gradients."""
    values = np.resize(np.linspace(0.1, 1, 1000).astype(DTYPES[dtype]), size // 16)
    params = {f"t{index}": values.copy() for index in range(16)}
    opt = hs.ShardedOptimizer(params, hs.AdamW(), mesh, **options)
    device = opt._engine.device
    return opt, {name: device.upload(values) for name in params}


def timed(work, wait, passes=PASSES):
    def contender():
        for _ in range(passes):
            work()
        wait()

    return contender


def our_update(mesh, size, dtype):
    opt, grads = optimizer(mesh, size, dtype)
    opt.accumulate(grads)
    engine, touched = opt._engine, np.ones(len(grads), bool)
    rules, device = engine.settings.rules, engine.device
    return timed(
        lambda: engine._updater.apply(rules, [1e-3], engine.counters, 1.0, touched),
        device.synchronize,
    )


def torch_with_cuda():
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    return torch if torch and torch.cuda.is_available() else None


def torch_update(size):
    """None without a PyTorch that has CUDA."""
    if not (torch := torch_with_cuda()):
        return None
    params = [torch.rand(size // 16, device="cuda", requires_grad=True) for _ in range(16)]
    for param in params:
        param.grad = torch.rand_like(param)
    return timed(torch.optim.AdamW(params, fused=True).step, torch.cuda.synchronize)


def verdict(is_met):
    return "met" if is_met else "MISSED"


def update(mesh, size):
    device = mesh._comms.device
    source, target = (device.zeros(size, DTYPES["float32"]) for _ in range(2))
    contenders = {dtype: our_update(mesh, size, dtype) for dtype in UPDATE_BYTES}
    contenders["copy"] = timed(lambda: device.assign(target, source), device.synchronize)
    if theirs := torch_update(size):
        contenders["torch"] = theirs
    seconds = {name: total / PASSES for name, total in race(mesh.sharding, contenders).items()}

    copying = 8 * size / seconds["copy"]
    figures = {"parameters": size, "copy_gb_per_s": copying / 1e9}
    figures |= {f"{name}_ms": value * 1e3 for name, value in seconds.items()}
    say(mesh, f"{device.describe()}, {size:,} parameters; a copy moves {copying / 1e9:.0f} GB/s")
    say(mesh, "AdamW update (targets: 85% of the copy's bandwidth, and no slower than PyTorch)")
    for dtype, count in UPDATE_BYTES.items():
        figures[f"{dtype}_share_of_copy"] = share = count * size / seconds[dtype] / copying
        say(
            mesh,
            f"  {dtype:22} {seconds[dtype] * 1e3:7.2f} ms  {share:.0%}  {verdict(share >= 0.85)}",
        )
    if theirs:
        ratio = seconds["float32"] / seconds["torch"]
        say(mesh, f"  float32 / fused PyTorch {ratio:6.2f} x  {verdict(ratio <= 1)}")
    else:
        say(mesh, f"  fused PyTorch: {NO_TORCH}")
    return figures


def offload(mesh, size):
    def step(opt, grads):
        return lambda: (opt.accumulate(grads), opt.step())

    contenders = {choice: step(*optimizer(mesh, size, offload=choice)) for choice in (False, True)}
    say(mesh, f"accumulate + step on {mesh.size} ranks")
    figures = {"parameters": size, "ranks": mesh.size}
    for choice, seconds in race(mesh.sharding, contenders, repeats=5).items():
        say(mesh, f"  offload={choice!s:14} {seconds * 1e3:7.2f} ms")
        figures["offloaded_ms" if choice else "on_gpu_ms"] = seconds * 1e3
    return figures


def step(mesh, _):
    """The transformer has a size of its own."""
    if not torch_with_cuda():
        say(mesh, f"a whole step: {NO_TORCH}")
        return {"skipped": NO_TORCH}
    import gpu_step

    return gpu_step.compare(mesh, gpu_step.Shape(), repeats=9 if mesh.size == 1 else 3)


PARTS = {"update": update, "offload": offload, "step": step, "ddp": step}


def ranks_for(part, gpus):
    return {"offload": 2, "ddp": max(2, gpus)}.get(part, 1)


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    meaning = f"parameters in `update` and `offload` (default: {PARAMETERS})"
    parser.add_argument("size", nargs="?", type=int, default=PARAMETERS, help=meaning)
    parser.add_argument("--part", choices=PARTS, action="append", help="default: all")
    parser.add_argument("--figures", type=Path, metavar="FILE", help="add a JSON line for each")
    parser.add_argument("--on-rank", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def run_on_rank(part, args):
    mesh = hs.Mesh(device="cuda")
    figures = PARTS[part](mesh, args.size)
    if args.figures and mesh.rank == 0:
        with args.figures.open("a") as file:
            print(json.dumps(figures), file=file)


def main(args):
    try:
        gpus = bind_gpu(0).visible
    except hs.HpcshardError as error:
        sys.exit(f"this benchmark needs a GPU: {error}")
    options = ["--on-rank", *(["--figures", args.figures] if args.figures else [])]
    for part in args.part or PARTS:
        launch(ranks_for(part, gpus), __file__, args.size, "--part", part, *options)


if __name__ == "__main__":
    args = parse()
    if args.on_rank:
        run_on_rank(args.part[0], args)
    else:
        main(args)

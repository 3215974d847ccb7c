"""Fine-tunes a Hugging Face causal language model on a text file, on any number of ranks.

    mpiexec -n 2 python finetune_hf.py --text book.txt --steps 100
    mpiexec -n 3 python finetune_hf.py --text book.txt --steps 200 --export my-model

The second command resumes the first. The last line is a digest of the weights, which neither ranks
nor stops change. `from_pretrained` loads the exported folder.
"""

import os

# The bits of a matrix product depend on the number of threads. Torch reads these on import.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # Deterministic cuBLAS needs it.

import argparse
import codecs
import math
from functools import partial
from pathlib import Path

import torch
import transformers
from torch.nn import functional

import hpcshard as hs
import hpcshard.torch


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse(argv=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def add(flag, default, meaning, **options):
        parser.add_argument(
            flag, default=default, help=f"{meaning} (default: {default})", **options
        )

    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="UTF-8 or UTF-16")
    add("--model", "distilbert/distilgpt2", "a name on the Hugging Face hub, or a folder")
    add("--steps", 100, "the total to reach", type=int)
    add("--run-dir", "runs/finetune", "for checkpoints and metrics")
    add("--save-every", None, "besides the save at the end", type=positive, metavar="STEPS")
    add("--export", "RUN_DIR/model", "for the finished model", metavar="DIR")
    add("--length", 128, "tokens in a sample", type=positive)
    add("--batch", 16, "samples in a step, over all ranks", type=positive)
    add("--microbatch", 2, "samples in a forward pass", type=positive)
    add("--presum", None, "microbatches that a node adds up by itself", type=positive, metavar="K")
    add("--held-out", 16, "samples at the end of the text that are not trained on", type=positive)
    add("--lr", 5e-5, "the learning rate after the warm-up", type=float)
    add("--warmup", 10, "steps over which it rises", type=positive)
    add("--device", "cpu", "where the model runs", choices=["cpu", "cuda"])
    add("--dtype", "float32", "of the weights", choices=["float32", "bfloat16"])
    parser.add_argument("--muon", action="store_true", help="for the matrices but the embeddings")
    args = parser.parse_args(argv)
    is_default = args.export == parser.get_default("export")
    args.export = Path(args.run_dir, "model") if is_default else Path(args.export)
    return args


def read_text(path):
    try:
        with path.open("rb") as file:
            is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        return path.read_text("utf-16" if is_utf16 else "utf-8-sig")
    except OSError as error:
        raise hs.HpcshardError(f"cannot read --text {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise hs.HpcshardError(f"save --text {path} as UTF-8: {error}") from None


def read_samples(args, tokenizer):
    """Rows of `length` + 1 tokens, each starting where the last ends: to train on, and held out."""
    tokens = tokenizer(read_text(args.text), verbose=False)["input_ids"]
    if len(tokens) <= (args.held_out + 1) * args.length:
        raise hs.HpcshardError(
            f"--text {args.text} has {len(tokens)} tokens, too few for {args.held_out} held-out "
            f"samples of {args.length} and one to train on. Lower --held-out or --length"
        )
    rows = torch.tensor(tokens).unfold(0, args.length + 1, args.length)
    return rows[: -args.held_out], rows[-args.held_out :]


def pretrained(kind, name, mesh, **options):
    """Rank 0 goes first, so that one rank downloads and the others find the files cached."""

    def load():
        try:
            return kind.from_pretrained(name, **options)
        except (OSError, ValueError) as error:
            raise hs.HpcshardError(f"cannot load --model {name}: {error}") from None

    loaded = load() if mesh.rank == 0 else None
    mesh.world.barrier()
    return load() if loaded is None else loaded


def loss_of(model, rows):
    rows = rows.to(model.device)
    logits = model(input_ids=rows[:, :-1], use_cache=False).logits
    return functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())


def main(args):
    mesh = hs.Mesh(device=args.device, presum=args.presum)
    if args.device == "cuda":  # Attention's backward pass, for one, would add in any order.
        torch.use_deterministic_algorithms(True)
    say = print if mesh.rank == 0 else lambda *_, **__: None
    transformers.logging.disable_progress_bar()
    tokenizer = pretrained(transformers.AutoTokenizer, args.model, mesh)
    training, held_out = read_samples(args, tokenizer)
    torch.manual_seed(0)  # For any weights that the pretrained model lacks.
    dtype = getattr(torch, args.dtype)
    model = pretrained(transformers.AutoModelForCausalLM, args.model, mesh, dtype=dtype)
    if args.length > (limit := getattr(model.config, "max_position_embeddings", None) or math.inf):
        raise hs.HpcshardError(f"--length is {args.length}, but this model takes at most {limit}")
    if args.export.is_file():
        raise hs.HpcshardError(f"--export {args.export} is a file, but must name a folder")
    model.to(args.device)

    matrices = [p for p in model.parameters() if p.ndim > 1]
    others = [p for p in model.parameters() if p.ndim <= 1]
    groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
    muon = []
    if args.muon:  # Scaled so that AdamW's learning rate suits it.
        tables = {m.weight for m in model.modules() if isinstance(m, torch.nn.Embedding)}
        tables.add(model.get_output_embeddings().weight)
        hidden = dict.fromkeys(p for p in matrices if p.ndim == 2 and p not in tables)
        groups[0]["params"] = [p for p in matrices if p not in hidden]
        muon = [torch.optim.Muon(list(hidden), args.lr, adjust_lr_fn="match_rms_adamw")]
    adamw = torch.optim.AdamW(groups, args.lr)
    opt = hpcshard.torch.shard(model, [*muon, adamw] if muon else adamw, mesh, clip_norm=1.0)
    # The schedule does not follow --steps, so that a finished run can be taken further.
    scheduler = torch.optim.lr_scheduler.LambdaLR(opt, lambda n: min(1, (n + 1) / args.warmup))
    sampler = hs.Sampler(len(training), mesh, batch=args.batch, microbatch=args.microbatch)
    loader = hpcshard.torch.Loader(training, sampler)

    with hs.Run(args.run_dir, opt, sampler=sampler, save_every=args.save_every) as run:

        def report():
            loss = hs.torch.evaluate(model, held_out, partial(loss_of, model), mesh, microbatch=1)
            run.log(held_out_loss=loss)
            say(f"held-out loss {loss:.4f} at step {opt.steps_taken}", flush=True)

        report()
        for step in run.steps(args.steps):
            for rows in loader.at(step):
                opt.backward(loss_of(model, rows), weight=len(rows))
            opt.step()
            opt.zero_grad()
            scheduler.step()
        report()

    if mesh.rank == 0:  # Every rank holds all the weights.
        model.save_pretrained(args.export)
        tokenizer.save_pretrained(args.export)
    say(f"exported {args.export}")
    say(f"weights {opt.digest()}")


if __name__ == "__main__":
    main(parse())

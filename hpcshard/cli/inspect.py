"""Describe a checkpoint: its step, mesh, tensors, size, digest and history of resizes.

PATH is one checkpoint, or a run folder, which stands for its newest. The digest is that of
`opt.digest()`, and takes one pass over the weights.

example: hpcshard inspect runs/demo
"""

import argparse
import json
from typing import Any

from msgspec import to_builtins
from rich.filesize import decimal

from hpcshard.checkpoint.files import path_of
from hpcshard.checkpoint.index import INDEX_NAME
from hpcshard.checkpoint.reader import Reader, newest_at
from hpcshard.core.checks import counted
from hpcshard.core.columns import aligned
from hpcshard.core.digest import model_digest, tensor_digest


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a checkpoint or a run folder")
    parser.add_argument("--quick", action="store_true", help="read only the index: no digest")
    parser.add_argument("--json", action="store_true", help="print the facts as JSON")


def run(args: argparse.Namespace) -> int:
    reader = newest_at(path_of("PATH", args.path))
    facts = _facts(reader) | {"digest": None if args.quick else _digest(reader)}
    if args.json:
        print(json.dumps(facts, indent=2))
    else:
        print(*aligned(_tensor_rows(facts)), "", *aligned(_summary_rows(facts)), sep="\n")
    return 0


def _digest(reader: Reader) -> str:
    """What `opt.digest()` gave when it was saved. Reads and verifies the weights."""
    entries = reader.index.parameters.items()
    return model_digest({n: tensor_digest(e.dtype, e.shape, reader.pieces(e)) for n, e in entries})


def _facts(reader: Reader) -> dict[str, Any]:
    """All that the index alone tells."""
    index, mesh = reader.index, reader.index.history[-1].mesh
    index_size = (reader.folder / INDEX_NAME).stat().st_size
    roles = dict.fromkeys(index.parameters, "frozen") | dict.fromkeys(index.updates, "trained")
    return {
        "path": str(reader.folder),
        "format": index.format,
        "step": index.step,
        "time": index.time,
        "ranks": mesh.size,
        "mesh": to_builtins(mesh),
        "rule": ", ".join(sorted(set(index.rules.values()))),
        "parameters": sum(entry.size for entry in index.parameters.values()),
        "files": 1 + sum(part.files for part in index.parts.values()),
        "bytes": index_size + sum(part.files * part.size for part in index.parts.values()),
        "loss_scale": index.loss_scale and index.loss_scale.value,
        "sampler": index.sampler,
        "environment": index.environment,
        "history": [{"ranks": resize.mesh.size, **to_builtins(resize)} for resize in index.history],
        "tensors": {
            name: {"dtype": entry.dtype, "shape": entry.shape, "role": roles.get(name, "buffer")}
            for name, entry in (index.parameters | index.buffers).items()
        },
        "rules": index.rules,
        "ties": index.ties,
    }


def _tensor_rows(facts: dict[str, Any]) -> list[tuple[str, ...]]:
    tensors, rules = facts["tensors"], facts["rules"]
    by = {name: f" by {rule}" for name, rule in rules.items() if rule != facts["rule"]}
    rows = [("tensor", "dtype", "shape", "role")]
    rows += [
        (name, t["dtype"], str(t["shape"]), t["role"] + by.get(name, ""))
        for name, t in tensors.items()
    ]
    return [*rows, *((alias, "", "", f"tied to {name}") for alias, name in facts["ties"].items())]


def _summary_rows(facts: dict[str, Any]) -> list[tuple[str, ...]]:
    rows = [
        ("checkpoint", facts["path"]),
        ("step", str(facts["step"])),
        ("saved", facts["time"]),
        ("mesh", _mesh(facts)),
        ("parameters", f"{facts['parameters']:,}"),
        ("size", f"{decimal(facts['bytes'])} in {facts['files']} files"),
        ("rule", facts["rule"]),
        ("loss scale", facts["loss_scale"] and f"{facts['loss_scale']:g}"),
        ("sampler", ", ".join(f"{k}={v}" for k, v in (facts["sampler"] or {}).items())),
        *facts["environment"].items(),
        *((f"from step {resize['step']}", _mesh(resize)) for resize in facts["history"]),
        ("digest", facts["digest"]),
    ]
    return [row for row in rows if row[1]]


def _mesh(facts: dict[str, Any]) -> str:
    axes = " x ".join(f"{axis}={length}" for axis, length in facts["mesh"].items())
    return f"{counted(facts['ranks'], 'rank')} ({axes})"

"""Every measurement in which a peer, or the message-passing floor, did better than hpcshard."""

import contextlib
import itertools

from contest.contenders import NAMES
from jobs import WHEELS
from parts import checkpoints, muon, nodes, step, training
from tables import ratio, table


def comparisons(figures):
    """(where, the other, what is compared, the other's figure over ours)."""
    for name in figures.get("training", ()):
        for peer in (peer for group in training.PEERS.values() for peer in group):
            with contextlib.suppress(KeyError):  # It was left out, or failed.
                ours, theirs = training.pairing(figures["training"], name, peer)
                where = training.title(name), NAMES[peer]
                yield *where, "time", ratio(theirs["seconds"], ours["seconds"])
                yield *where, "memory", theirs["peak_bytes"] / max(ours["peak_bytes"], 1)
    for name, heat in figures.get("muon", {}).items():
        for peer in (muon.DDP, muon.ZERO):
            with contextlib.suppress(KeyError):
                share = heat[peer]["peak_bytes"] / max(heat[muon.OURS]["peak_bytes"], 1)
                yield muon.title(name), peer, "time", muon.speedup(heat, peer)
                yield muon.title(name), peer, "memory", share
    steps = {name: found for name, found in figures.get("step", {}).items() if name in WHEELS}
    for link, found in figures.get("network", {}).items():
        steps[f"TCP, {link}"] = {name: r["seconds"] for name, r in found["step"].items()}
        for peer, result in found["mlp"].items():
            with contextlib.suppress(KeyError):
                share = ratio(result["seconds"], found["mlp"]["hpcshard"]["seconds"])
                yield f"MLP, TCP, {link}", peer, "time", share
    for where, heat in figures.get("nodes", {}).items():
        for ours, peer in itertools.product(nodes.OURS, nodes.PEERS):
            with contextlib.suppress(KeyError):
                share = ratio(heat[NAMES[peer]]["seconds"], heat[NAMES[ours]]["seconds"])
                note = {"overlap": "", "presum": ", no `overlap`", "hpcshard": ", no `presum`"}[
                    ours
                ]
                yield where + note, NAMES[peer], "time", share
    for place, found in steps.items():
        for shape, seconds in found.items():
            yield f"{shape}, {place}", step.FLOOR, "time", ratio(found[step.FLOOR], seconds)
    for name, (title, _) in checkpoints.MEASURES.items():
        if found := figures.get("checkpoints", {}).get(name):
            yield (
                title,
                "torch.distributed.checkpoint",
                "time",
                ratio(found["theirs"], found["ours"]),
            )
    for name, found in figures.get("pipelines", {}).items():
        for ours, note in (
            {"ours": "", "layers": ", 8 modules"}.items() if "theirs" in found else ()
        ):
            share = ratio(found["theirs"], found[ours])
            yield name + note, "torch.distributed.pipelining", "time", share


def as_table(figures, earlier=()):
    """Of the `earlier` rows, those stay whose cases were not measured again."""
    found = list(comparisons(figures))
    measured = {where for where, *_ in found}
    rows = [row for row in earlier if row[0] not in measured]
    rows += [
        [where, other, f"{share:.1%} of hpcshard's {what}"]
        for where, other, what, share in found
        if share < 1
    ]
    return table(["Case", "Lost to", "Which takes"], rows) if rows or not found else "None."

"""What hpcshard is meant to reach, and whether a run's figures do. Printed, but not published."""

import contextlib
from functools import partial

from contest.contenders import FLOOR, NAMES
from jobs import WHEELS
from parts import audits, muon, network, overheads, scaling, step, training
from tables import duration, median, ratio, table, times

MLP = training.HEADLINE
WHOLE, SHARDED = training.PEERS["whole"], training.PEERS["sharded"]
EVERY_PEER = (*WHOLE, *SHARDED)
SAME_UPDATE = "All contenders compute the same update"
LINEAR = 11
"""Ten times, and a tenth more for the spread."""


def faster(case, peers, factor, figures):
    speedups = {peer: training.speedup(figures["training"], case, peer) for peer in peers}
    closest = min(speedups, key=speedups.get)
    against = f" ({NAMES[closest]})" if len(peers) > 1 else ""
    return times(speedups[closest]) + against, speedups[closest] >= factor


def mlp_faster(peers, factor, figures):
    """Judged where the peers do best."""
    text, is_met = faster(MLP, peers, factor, figures)
    with contextlib.suppress(KeyError):
        untuned, is_met_too = faster(training.AS_IT_COMES, peers, factor, figures)
        return f"{text}; with malloc untuned, {untuned}", is_met and is_met_too
    return text, is_met


def smallest(figures):
    """Our highest peak against the peers' lowest, with malloc tuned or not."""
    cases = {MLP} | ({training.AS_IT_COMES} & figures["training"].keys())
    pairs = [training.pairing(figures["training"], c, peer) for c in cases for peer in EVERY_PEER]
    ours, theirs = (
        list(map(training.bytes_a_parameter, side)) for side in zip(*pairs, strict=True)
    )
    return f"{max(ours):.1f} bytes a parameter, against {min(theirs):.1f}", max(ours) < min(theirs)


def muon_faster(peer, factor, figures):
    speedup = muon.speedup(figures["muon"][muon.HEADLINE], peer)
    return times(speedup), speedup >= factor


def muon_state(figures):
    heat = figures["muon"][muon.HEADLINE]
    held, bound = muon.most_state(heat[muon.OURS]), muon.state_bound(heat)
    return f"{held / 1e6:.1f} MB, against {bound / 1e6:.1f}", 0 < held <= bound


def same_weights(figures):
    heats = [heat for case in figures["training"].values() for heat in case.values()]
    heats += [link["mlp"] for link in figures.get("network", {}).values()]
    heats += [*figures.get("nodes", {}).values(), *figures.get("muon", {}).values()]
    results = [result for heat in heats for name, result in heat.items() if name != FLOOR]
    verdicts = [result.get("agrees") for result in results]  # None where there was no comparing.
    for part in ("pipelines", "checkpoints"):
        verdicts += [r["agrees"] for r in figures.get(part, {}).values() if "agrees" in r]
    gaps = {}
    for name, case in figures["training"].items():
        found = (result.get("difference", 0) for heat in case.values() for result in heat.values())
        gaps.setdefault(name.split("-")[1], []).extend(found)
    worst = ", ".join(f"{max(found):.0e} in {dtype}" for dtype, found in gaps.items())
    text = f"{verdicts.count(True)} of {len(verdicts)} runs do; within {worst}"
    return text, False if False in verdicts else (bool(verdicts) and all(verdicts)) or None


def same_digest(figures):
    digests = figures["digests"]
    if len(digests) < 2:
        raise KeyError("digests")
    count = len(set(digests.values()))
    return f"{len(digests)} ways to run, {count} digest{'s' * (count > 1)}", count == 1


def over_floor(library, figures):
    seconds = figures["step"][library]
    factor = ratio(seconds[step.ONE_TENSOR], seconds[step.FLOOR])
    return times(factor, digits=3), factor <= 1


def over_the_wire(figures):
    links = [figures["network"][name] for name in network.LINKS]
    results = [result for link in links for part in link.values() for result in part.values()]
    least = min(map(network.share_on_the_wire, results))
    return f"at least {least:.3f} of them", least >= 1


def linear(what, figures):
    factors = scaling.growth_factors(figures["scaling"][what])
    text = ", ".join(f"{name} {times(factor)}" for name, factor in factors.items())
    return text, max(factors.values()) <= LINEAR


def huge(figures):
    result = figures["scaling"]["huge"]
    text = f"{result['bytes'] / 2**30:.2f} GiB, {result['wrong']:,} wrong elements"
    return text, result["bytes"] > 2**31 and not result["wrong"]


def flat(figures):
    result = figures["scaling"]["long"]
    rise = scaling.drift(result)
    text = f"+{rise / 1e6:.2f} MB in {result['steps']:,} steps"
    return text, rise < 1e6 and result["steps"] >= 10_000


def planning(figures):
    seconds = median(figures["overheads"]["plan"]["seconds"])
    return duration(seconds), seconds < 5


def time_split(figures):
    share = max(overheads.share_of_step(figures["overheads"][name]) for name in overheads.SPLITS)
    return f"{share:.2%} at most", share < 0.01


def audit_cost(figures):
    share = max(audits.cost(figures["audits"][name]) for name in audits.CASES)
    return f"{share:.2%} at most", share < 0.015


TARGETS = {
    f"MLP: {times(1.6)} as fast as the fastest peer": partial(mlp_faster, EVERY_PEER, 1.6),
    f"MLP: {times(2.8)} as fast as FSDP2": partial(mlp_faster, ["fsdp2"], 2.8),
    f"MLP: {times(3.5)} as fast as DeepSpeed ZeRO-2": partial(mlp_faster, ["deepspeed"], 3.5),
    "MLP: the lowest peak memory": smallest,
    "distilgpt2: faster than every peer": partial(faster, "distilgpt2-float32-1", EVERY_PEER, 1),
    "MLP, 8 microbatches: faster than peers that shard gradients": partial(
        faster, "mlp-float32-8", SHARDED, 1
    ),
    "MLP, 8 microbatches: `stage=1` faster than the others": partial(
        faster, "mlp-float32-8", WHOLE, 1
    ),
    f"Muon: {times(1.3)} as fast as DDP": partial(muon_faster, muon.DDP, 1.3),
    f"Muon: no slower than {muon.ZERO}": partial(muon_faster, muon.ZERO, 1),
    "Muon: a rank's state is within its share plus the largest tensor's": muon_state,
    SAME_UPDATE: same_weights,
    "No fast path changes a bit": same_digest,
    **{
        f"{name}: `accumulate` + `step` of 1 tensor within the floor": partial(over_floor, name)
        for name in WHEELS
    },
    "Between namespaces, a step's bytes cross the link": over_the_wire,
    **{
        f"Ten times the {what}: linear, give or take a tenth": partial(linear, what)
        for what in scaling.GROWTHS
    },
    "A tensor over 2 GiB is stepped, saved and loaded": huge,
    "Memory is flat (+1 MB at most) over 10,000 steps": flat,
    "Planning for 4,096 ranks takes under 5 s": planning,
    "The time split costs under 1%": time_split,
    "`audit_every=100` costs under 1.5%": audit_cost,
}


def verdicts(figures):
    """Each target's figure, and whether it is met. Both are None where a figure is lacking."""
    found = {}
    for name, judge in TARGETS.items():
        try:
            found[name] = judge(figures)
        except KeyError:
            found[name] = None, None
    return found


def as_table(figures):
    words = {True: "met", False: "**missed**", None: "not measured"}
    rows = [[name, text or "", words[is_met]] for name, (text, is_met) in verdicts(figures).items()]
    return table(["Target", "Measured", ""], rows)

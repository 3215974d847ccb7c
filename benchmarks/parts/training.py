"""A whole PyTorch training step, against DDP, ZeroRedundancyOptimizer, FSDP2 and DeepSpeed.

All of them at once would not fit in memory, so a case has two heats, and hpcshard runs in both.
"""

from dataclasses import replace
from functools import partial

from contest.cases import TITLES, UNTUNED, Case
from contest.contenders import FLOOR, NAMES, contenders_for
from contest.heats import run_heat
from tables import ratio, table, timing

HEADLINE = "mlp-float32-1"
AS_IT_COMES = HEADLINE + UNTUNED
ROUNDS = {
    AS_IT_COMES: (2, 5),
    HEADLINE: (8, 11),
    "mlp-float32-8": (1, 3),
    "mlp-bfloat16-1": (5, 11),
    "mlp-bfloat16-8": (1, 5),
    "odd-float32-1": (4, 9),
    "distilgpt2-float32-1": (4, 5),
    "small-float32-1": (2, 5),
}
"""The default cases, with their untimed and timed rounds. Peers' heaps are slow to settle."""
PEERS = {"whole": ("ddp", "zero"), "sharded": ("fsdp2", "deepspeed")}
"""By how they keep gradients."""


def sections(suite):
    for name in suite.cases or ROUNDS:
        case = replace(Case.parse(name), is_tiny=suite.tiny)
        yield name, partial(measure, suite, case, *map(suite.rounds, ROUNDS.get(name, (2, 3))))


def measure(suite, case, warmups, rounds):
    contenders = contenders_for(case)
    heats = {
        "whole": [rival("whole", case), "floor", *PEERS["whole"]],
        "sharded": ["hpcshard", *PEERS["sharded"]],
    }
    results = {}
    for heat, keys in heats.items():
        chosen = [contenders[key] for key in keys if key not in suite.without]
        results[heat] = run_heat(suite.pool, case, chosen, rounds, warmups)
        if not case.is_tuned:
            suite.pool.rest()  # An untuned malloc adapts to what it has seen.
    return results


def rival(heat, case):
    """Our contender in a heat. Like the peers that keep whole gradients, stage 1 reduces once."""
    return "stage1" if heat == "whole" and case.microbatches > 1 else "hpcshard"


def pairing(figures, name, peer):
    """Our results and a peer's, from the same heat."""
    heat = next(heat for heat, peers in PEERS.items() if peer in peers)
    results = figures[name][heat]
    return results[NAMES[rival(heat, Case.parse(name))]], results[NAMES[peer]]


def speedup(figures, name, peer):
    ours, theirs = pairing(figures, name, peer)
    return ratio(theirs["seconds"], ours["seconds"])


def bytes_a_parameter(result):
    return result["peak_bytes"] / result["parameters"]


def title(name):
    case = Case.parse(name)
    note = "" if case.is_tuned else ", untuned malloc"
    return f"{TITLES[case.workload]}, {case.dtype}, {case.microbatches}{note}"


def cell(result, ours=None):
    if "seconds" not in (result := result or {}):
        return result.get("problem", "left out").partition(":")[0]
    text = timing(result["seconds"], ours and ours.get("seconds"))
    return text if result.get("agrees", True) else f"{text}, WRONG WEIGHTS"


def tables(figures):
    return {
        "whole": _times(figures, "whole", [FLOOR]),
        "sharded": _times(figures, "sharded", []),
        "memory": _memory(figures),
        "settings": _settings(figures),
    }


def _times(figures, heat, floors):
    others = [*(NAMES[peer] for peer in PEERS[heat]), *floors]
    rows = []
    for name, heats in figures.items():
        ours = heats[heat].get(NAMES[rival(heat, Case.parse(name))])
        rows.append([title(name), cell(ours), *(cell(heats[heat].get(o), ours) for o in others)])
    return table(["Model, dtype, microbatches", "hpcshard", *others], rows)


def _memory(figures):
    present = {name for heats in figures.values() for heat in heats.values() for name in heat}
    names = [name for name in NAMES.values() if name in present - {FLOOR}]
    rows = []
    for name, heats in figures.items():
        results = ([heat.get(system, {}) for heat in heats.values()] for system in names)
        peaks = ([bytes_a_parameter(r) for r in found if "peak_bytes" in r] for found in results)
        cells = (f"{max(found):.1f}" if found else "" for found in peaks)
        rows.append([title(name), *cells])
    return table(["Model, dtype, microbatches", *names], rows)


def _settings(figures):
    """What a system uses in every case, and then what single cases add."""
    used = {}
    for name, heats in figures.items():
        for results in heats.values():
            for system, result in results.items():
                for key, value in result.get("settings", {}).items():
                    cases = used.setdefault(system, {}).setdefault(f"`{key}={value}`", {})
                    cases[name] = None
    rows = []
    for system, settings in used.items():
        everywhere = {name for cases in settings.values() for name in cases}
        groups = {}
        for setting, cases in settings.items():
            groups.setdefault(_describe(set(cases), everywhere), []).append(setting)
        rows += [[system, where, ", ".join(found)] for where, found in groups.items()]
    return table(["System", "Cases", "Settings"], rows)


def _describe(names, everywhere):
    if names == everywhere:
        return "all"
    for word in sorted({word for name in names for word in name.split("-")[:2]}):
        if names == {name for name in everywhere if word in name.split("-")}:
            return word
    return ", ".join(sorted(names))

"""A training step with optimizers that need whole tensors, against DDP and its sharded wrapper."""

from dataclasses import replace
from functools import partial

from contest.cases import OPTIMIZERS, TITLES, Case
from contest.contenders import WITH_ANY_OPTIMIZER, contenders_for
from contest.heats import run_heat
from tables import ratio, table

from parts import training

HEADLINE = "gpt-float32-1-muon"
ROUNDS = {HEADLINE: (3, 9), "busy-float32-1-muon": (1, 5), "gpt-float32-1-rmsprop": (5, 15)}
"""The cases, with their untimed and timed rounds."""
OURS, DDP, ZERO = WITH_ANY_OPTIMIZER.values()


def sections(suite):
    for name, (warmups, rounds) in ROUNDS.items():
        # Untuned, tiny cases can share their ranks with other parts.
        case = replace(Case.parse(name), is_tiny=suite.tiny, is_tuned=not suite.tiny)
        chosen = [one for key, one in contenders_for(case).items() if key not in suite.without]
        counts = suite.rounds(rounds), suite.rounds(warmups)
        yield name, partial(run_heat, suite.pool, case, chosen, *counts)


def title(name):
    case = Case.parse(name)
    return f"{TITLES[case.workload]}, {OPTIMIZERS[case.optimizer]}"


def speedup(heat, peer):
    return ratio(heat[peer]["seconds"], heat[OURS]["seconds"])


def most_state(result):
    return max(rank["bytes"] for rank in result["state"])


def state_bound(heat):
    """A rank's share of the state, plus the largest tensor's. Each of DDP's ranks has it all."""
    ranks = heat[DDP]["state"]
    return ranks[0]["bytes"] / len(ranks) + ranks[0]["largest"]


def tables(figures):
    times, memory = [], []
    for name, heat in figures.items():
        ours, *peers = results = [heat.get(system, {}) for system in (OURS, DDP, ZERO)]
        gaps = [peer["difference"] for peer in peers if "difference" in peer]
        cells = [training.cell(ours), *(training.cell(peer, ours) for peer in peers)]
        times.append([title(name), *cells, f"{max(gaps):.0e}" if gaps else ""])
        memory.append([title(name), *map(_memory, results)])
    return {
        "times": table(["", OURS, DDP, ZERO, "Updates differ by"], times),
        "memory": table(["Bytes a parameter: state, peak", OURS, DDP, ZERO], memory),
    }


def _memory(result):
    if "peak_bytes" not in result:
        return ""
    state = most_state(result) / result["parameters"]
    return f"{state:.2f}, {training.bytes_a_parameter(result):.1f}"

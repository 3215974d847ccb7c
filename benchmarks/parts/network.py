"""The optimizer's step and the MLP's over TCP, between two network namespaces."""

import contextlib
import functools
from dataclasses import replace

from contest.cases import Case
from contest.contenders import NAMES, contenders_for
from contest.heats import run_heat
from harness import take_turns
from namespaces import bytes_sent_in, linked_namespaces
from tables import table, timing

import hpcshard as hs
from parts import step, training

LINKS = {"Unlimited": None, "10 Gbit/s": 10}
SYSTEMS = ("hpcshard", "ddp", "zero")
"""FSDP2 and DeepSpeed are far behind these two peers already within a node."""


def optimizer_steps(parameters, rounds):
    mesh = hs.Mesh()
    comm = mesh.sharding
    contenders = step.steps_beside_floor(mesh, parameters, [step.ONE_TENSOR, step.MATRICES])
    results = {}
    for name, seconds in take_turns(comm, contenders, repeats=rounds, warmups=1).items():
        before = bytes_sent_in("self")
        comm.Barrier()
        contenders[name]()
        comm.Barrier()
        sent = comm.allreduce(bytes_sent_in("self") - before)
        results[name] = {"seconds": seconds, "wire_bytes": sent, "parameters": parameters}
    return results


def sections(suite):
    def measure(gbit):
        link().limit(gbit)
        site, size = link().site(), step.parameters_in(suite)
        case = replace(Case.parse("mlp-float32-1"), is_tiny=suite.tiny)
        chosen = [contenders_for(case)[key] for key in SYSTEMS if key not in suite.without]
        return {
            "step": suite.pool.run(optimizer_steps, size, suite.rounds(7), site=site),
            "mlp": run_heat(
                suite.pool, case, chosen, suite.rounds(5), site=site, meter=link().bytes_sent
            ),
        }

    with contextlib.ExitStack() as stack:
        link = functools.cache(lambda: stack.enter_context(linked_namespaces()))
        for name, gbit in LINKS.items():
            yield name, functools.partial(measure, gbit)


def share_on_the_wire(result):
    """Two ranks must swap half a gradient and half the weights: 8 bytes a parameter in all."""
    return result["wire_bytes"] / (8 * result["parameters"])


def tables(figures):
    header = ["", *figures, "Bytes counted, over the least possible"]
    steps, mlps = [], []
    for name in next(iter(figures.values()), {}).get("step", ()):
        results = [link["step"] for link in figures.values()]
        cells = (
            timing(r[name]["seconds"], name != step.FLOOR and r[step.FLOOR]["seconds"])
            for r in results
        )
        steps.append([name, *cells, _counted([r[name] for r in results])])
    for name in next(iter(figures.values()), {}).get("mlp", ()):
        heats, ours = [link["mlp"] for link in figures.values()], NAMES["hpcshard"]
        cells = (training.cell(h.get(name), name != ours and h.get(ours)) for h in heats)
        mlps.append([name, *cells, _counted([heat.get(name, {}) for heat in heats])])
    return {"step": table(header, steps), "mlp": table(header, mlps)}


def _counted(results):
    return ", ".join(f"{share_on_the_wire(r):.3f}" for r in results if "wire_bytes" in r)

"""A step of several microbatches a rank on two nodes, with and without `presum`."""

import contextlib
import functools
from dataclasses import replace

from contest.cases import Case
from contest.contenders import NAMES, contenders_for
from contest.heats import run_heat
from namespaces import linked_namespaces
from tables import table

from parts import training

CASES = {"64 rows": "narrow-float32-8", "2 rows": "brief-float32-8"}
LINKS = {"10 Gbit/s": 10, "1 Gbit/s": 1}
SYSTEMS = ("presum", "hpcshard", "ddp", "deepspeed")


def sections(suite):
    def measure(name, gbit):
        link().limit(gbit)
        case = replace(Case.parse(name), is_tiny=suite.tiny)
        chosen = [contenders_for(case)[key] for key in SYSTEMS if key not in suite.without]
        options = {"site": link().site, "meter": link().bytes_sent}
        return run_heat(suite.pool, case, chosen, suite.rounds(5), warmups=1, **options)

    with contextlib.ExitStack() as stack:
        link = functools.cache(lambda: stack.enter_context(linked_namespaces()))
        for rows, name in CASES.items():
            for speed, gbit in LINKS.items():
                yield f"{rows}, {speed}", functools.partial(measure, name, gbit)


def tables(figures):
    heats, ours, rows = list(figures.values()), NAMES["presum"], []
    for name in heats[0] if heats else ():
        cells = (training.cell(heat.get(name), name != ours and heat.get(ours)) for heat in heats)
        last = heats[-1].get(name, {})
        sent = f"{last['wire_bytes'] / 2 / last['parameters']:.2f}" if "wire_bytes" in last else ""
        rows.append([name, *cells, sent])
    return {"step": table(["", *figures, "Bytes a parameter that a node sends"], rows)}

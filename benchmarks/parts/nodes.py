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
OURS = ("overlap", "presum", "hpcshard")
PEERS = ("ddp", "deepspeed", "hybrid")
SHAPES = {
    "one": (1, (10, 1), (*OURS, "ddp", "deepspeed")),
    "two": (2, (1,), (*OURS, "ddp", "hybrid")),
}
"""Each table's ranks a node, Gbit/s and contenders."""


def _heats(shape):
    """(section, column, case, Gbit/s)."""
    each, speeds, _ = SHAPES[shape]
    for rows, name in CASES.items():
        for gbit in speeds:
            column = f"{rows}, {gbit} Gbit/s"
            yield f"2 \N{MULTIPLICATION SIGN} {each} ranks, {column}", column, name, gbit


def sections(suite):
    def measure(shape, name, gbit):
        each, _, systems = SHAPES[shape]
        link().limit(gbit)
        case = replace(Case.parse(name), is_tiny=suite.tiny)
        chosen = [contenders_for(case, each)[key] for key in systems if key not in suite.without]
        options = {"site": link().site(each), "meter": link().bytes_sent, "burst": 3}
        return run_heat(suite.pool, case, chosen, suite.rounds(3), warmups=0, **options)

    with contextlib.ExitStack() as stack:
        link = functools.cache(lambda: stack.enter_context(linked_namespaces()))
        for shape in SHAPES:
            for section, _, name, gbit in _heats(shape):
                yield section, functools.partial(measure, shape, name, gbit)
            suite.pool.rest()


def tables(figures):
    return {
        shape: _table({column: figures[s] for s, column, *_ in _heats(shape) if s in figures})
        for shape in SHAPES
    }


def _table(columns):
    heats, ours, rows = list(columns.values()), NAMES[OURS[0]], []
    for name in heats[0] if heats else ():
        cells = (training.cell(heat.get(name), name != ours and heat.get(ours)) for heat in heats)
        last = heats[-1].get(name, {})
        sent = f"{last['wire_bytes'] / 2 / last['parameters']:.2f}" if "wire_bytes" in last else ""
        rows.append([name, *cells, sent])
    return table(["", *columns, "Bytes a parameter that a node sends"], rows)

"""A heat: a few contenders, each on processes of its own, that take steps in turn."""

import contextlib
import sys
from importlib.util import find_spec

import numpy as np
from jobs import HERE, JobFailed

from contest.contenders import FLOOR

LEFTOVER_BYTES = 100 << 20
"""Processes that keep more than this of a model are not used again."""


def run_heat(pool, case, contenders, rounds, warmups=2, *, site=HERE, meter=None, burst=1):
    """Each contender's results by name. Their updates are compared with that of the first's rank 0.

    `meter` returns a count of bytes, which is read around each turn. A turn is `burst` steps. If
    several, the first is not timed, so that each timed one inherits what another left under way.
    """
    results = {c.name: {"settings": c.settings, "env": c.env} for c in contenders}
    running, updates = {}, {}

    @contextlib.contextmanager
    def surviving(name):
        try:
            yield
        except JobFailed as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            results[name] = {"problem": f"failed: {str(error).splitlines()[0]}"}
            running.pop(name, None)

    for contender in contenders:
        if not find_spec(contender.needs):
            results[contender.name] = {"problem": f"missing: no {contender.needs} installed"}
            continue
        with surviving(contender.name):
            running[contender.name] = job = _job_for(contender, pool, site)
            count, *_ = job.call(
                "contest.trainer:build", case, contender.system, contender.settings
            )
            results[contender.name]["parameters"] = count
    for number in range(-warmups, rounds):
        for name in _rotated(list(running), number):
            with surviving(name):
                _step(running[name], results[name] if number >= 0 else {}, meter, burst)
    for name, job in list(running.items()):
        with surviving(name):
            results[name]["state"] = job.call("contest.trainer:state")
            peaks, updates[name], leftovers = zip(*job.call("contest.trainer:finish"), strict=True)
            results[name]["peak_bytes"] = max(peaks)
            job.close() if max(leftovers) > LEFTOVER_BYTES else pool.give_back(job)
    updates.pop(FLOOR, None)
    for name, ranks in updates.items() if contenders[0].name in updates else ():
        gap = max(difference(update, updates[contenders[0].name][0]) for update in ranks)
        results[name] |= {"difference": gap, "agrees": gap <= case.tolerance}
    return results


def difference(update, reference):
    """Relative to the reference's length. An update that is zero or not finite matches nothing."""
    length = float(np.linalg.norm(reference))
    gap = float(np.linalg.norm(update - reference)) / length if length else np.inf
    return gap if np.isfinite(gap) else 1.0


def _job_for(contender, pool, site):
    tag = "deepspeed" * (contender.needs == "deepspeed")  # It changes torch's global state.
    ranks = len(site.wrappers) or 2
    return pool.take(ranks, site.with_env(contender.env), mpi=contender.is_ours, tag=tag)


def _rotated(names, number):
    first = number % max(len(names), 1)
    return names[first:] + names[:first]


def _step(job, result, meter, burst):
    before = meter() if meter else 0
    starts, *ends = zip(*job.call("contest.trainer:step", burst), strict=True)
    seconds = np.diff([min(starts), *map(max, ends)]).tolist()
    result.setdefault("seconds", []).extend(seconds[1:] or seconds)
    if meter:
        result["wire_bytes"] = (meter() - before) / burst

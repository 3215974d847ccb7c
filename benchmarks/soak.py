"""Disturbs a training job at random moments, and checks that it ends with the same bits.

Each launch has another rank count, mesh, bucket size and way of saving, and goes on with one of two
runs: with `presum` or without. The job saves after every step, so most faults land inside a save.
Set TMPDIR to soak another file system.

example: python benchmarks/soak.py --faults 1000
"""

import argparse
import contextlib
import itertools
import json
import os
import queue
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
from harness import ENVIRONMENT
from soak_job import KEEP

from hpcshard.checkpoint.folders import checkpoints_in, set_aside_in
from hpcshard.checkpoint.reader import problems_of
from hpcshard.core.records import json_object

JOB = Path(__file__).with_name("soak_job.py")
PRESUMS = (None, 2)
HANG_SECONDS = 120
"""The longest that a job may take to start, to come through a fault, or to end."""


class Job:
    """A launch of soak_job.py on the given runs, one after another."""

    def __init__(self, scratch, ranks, runs, *, supervised=False):
        launcher = ["mpiexec", "-n", str(ranks)]
        if supervised:
            hpcshard = Path(sys.executable).with_name("hpcshard")
            launcher = [hpcshard, "launch", f"--np={ranks}", f"--state-dir={scratch}", "--"]
        # Killed ranks leave their shared memory behind.
        env = ENVIRONMENT | {"OMPI_MCA_btl_sm_backing_directory": str(scratch)} | os.environ
        self._log, self._hung = scratch / "log", False
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*launcher, sys.executable, JOB, json.dumps(runs, default=str)],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.pids, self.steps, self._output = [], [], queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        self._kill()
        self._reader.join()
        self.process.communicate()
        if kind:
            print(self.log(), file=sys.stderr)

    def log(self):
        return self._log.read_text(errors="replace")

    def until(self, key, count=1):
        """Read on to the job's next lines with this key. Returns the last."""
        with self._limit():
            found = list(itertools.islice((line for line in self._lines() if key in line), count))
        require(len(found) == count, f"the job ended with no {key!r}")
        return found[-1]

    def trains(self, seconds=0.0):
        """Wait for steps beyond those that it has told of by now."""
        list(itertools.islice(self._lines(), self._output.qsize()))
        self.until("step", 2)
        time.sleep(seconds)

    def end(self):
        """Its exit status, and its last lines."""
        with self._limit():
            lines = list(self._lines())
            return self.process.wait(), lines

    def send(self, number, ranks):
        for rank in ranks:
            with contextlib.suppress(ProcessLookupError):  # The launcher was quicker.
                os.kill(self.pids[rank], number)

    def _read(self):
        for text in self.process.stdout:
            if line := json_object(text.encode()):  # Launchers print too.
                self._output.put(line)
        self._output.put(None)

    def _lines(self):
        while line := self._output.get():
            self.pids = line.get("pids", self.pids)
            self.steps += [line["step"]] if "step" in line else []
            yield line
        self._output.put(None)

    @contextlib.contextmanager
    def _limit(self):
        timer = threading.Timer(HANG_SECONDS, self._kill)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
        require(not self._hung, f"a hang outlasted {HANG_SECONDS} s")

    def _kill(self):
        self._hung = True
        if self.process.poll() is None:
            for process in [
                *psutil.Process(self.process.pid).children(recursive=True),
                self.process,
            ]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


class Launch:
    """One launch with random settings. Each fault is a method, which checks what came of it."""

    def __init__(self, scratch, chance, most_ranks, presum, ending):
        self._scratch, self._chance, self._ending = scratch, chance, ending
        self.folder = run_folder(scratch, presum)
        self._count = count = chance.randint(1 + (ending == "freeze"), most_ranks)
        self._run = {
            **{"folder": self.folder, "presum": presum, "steps": 10**9},
            "data": chance.choice([data for data in range(1, count + 1) if count % data == 0]),
            "buffer_mb": chance.choice([None, 0.02, 0.1]),
            "async_save": chance.random() < 0.5,
        }
        self._run["hurry"] = self._hurry = scratch / "hurry"
        self._hurry.unlink(missing_ok=True)
        if ending in PLANTED:
            then = "raise" if ending == "exception" else chance.choice(["leave", "retry"])
            rank = chance.choice([None, chance.randrange(count)])
            self._run["trip"] = {"rank": rank, "share": chance.random(), "then": then}

    def go_through(self, passing):
        """Returns what happened."""
        supervised = self._ending == "vanish"
        with Job(self._scratch, self._count, [self._run], supervised=supervised) as self._job:
            self._job.until("pids")
            told = [getattr(self, fault)() for fault in (*passing, self._ending)]
        return f"on {self._count} ranks: {'; '.join(told)}"

    def ctrl_c(self):
        self._at_some_moment()
        self._job.send(signal.SIGINT, [self._chance.randrange(self._count)])
        require(self._job.until("interrupted")["is_saved"], "Ctrl-C did not save")
        return "Ctrl-C caught"

    def pause(self):
        self._at_some_moment()
        self._job.send(signal.SIGSTOP, victims := self._victims())
        time.sleep(self._chance.random())
        self._job.send(signal.SIGCONT, victims)
        return f"{victims} paused"

    def kill(self):
        if not self._job.steps and self._chance.random() < 0.15:
            time.sleep(0.03 * self._chance.random())  # While it resumes.
        else:
            self._at_some_moment()
        require(self._job.process.poll() is None, "a launch ended before it was killed")
        self._job.send(signal.SIGKILL, victims := self._victims())
        self._job.end()
        return f"{victims} killed"

    def term(self, number=signal.SIGTERM):
        self._at_some_moment()
        self._job.send(number, victims := self._victims())
        self._job.end()
        self._require_ending("stopped")
        require(newest_step(self.folder) == self._job.steps[-1], "a stop lost a step")
        return f"{number.name} to {victims}"

    def usr1(self):
        return self.term(signal.SIGUSR1)

    def freeze(self):
        """One rank stops for good, and the others are asked to stop."""
        self._at_some_moment()
        frozen, *others = self._chance.sample(range(self._count), self._count)
        self._job.send(signal.SIGSTOP, [frozen])
        self._job.send(signal.SIGTERM, others)
        self._hurry.touch()
        self._job.end()
        self._require_ending("hung")
        return f"[{frozen}] frozen"

    def exception(self):
        """At a random line of a step. However the job ends, the digest will show what it saved."""
        status, _ = self._job.end()
        planted = [line for line in self._job.log().splitlines() if "planted at" in line]
        require(planted, "the exception was not raised")
        return f"{planted[0]}, then {self._run['trip']['then']} and status {status}"

    caught = exception

    def vanish(self):
        """An empty folder takes the place of the run's disk. The job may be killed meanwhile."""
        self._job.until("step", 4)
        self._at_some_moment()
        # On another file system it looks like an unmount, and on the same like a removal.
        where = self._chance.choice(["/dev/shm", self._scratch])
        first, is_killed = self._job.steps[0], self._chance.random() < 0.5
        with tempfile.TemporaryDirectory(dir=where) as empty:
            mount(self._scratch, empty)
            self._job.send(signal.SIGKILL, self._victims() * is_killed)
            time.sleep(2 * self._chance.random())
            mount(self._scratch, self._scratch / "disk")
            self._job.trains()
            self._job.process.terminate()
            self._job.end()
            require(not list(Path(empty).glob("*/step-*")), "a run began in the empty mount point")
        require(self._job.steps.count(first) == 1, "a relaunch went back to an earlier step")
        return f"folder vanished{' and job killed' * is_killed}"

    def _at_some_moment(self):
        self._job.trains(0.15 * self._chance.random())

    def _victims(self):
        everyone = list(range(self._count))
        return self._chance.choice([everyone, [self._chance.choice(everyone)]])

    def _require_ending(self, state):
        record = self.folder / "stop.json"
        found = json.loads(record.read_text())["state"] if record.exists() else None
        require(found == state, f"the run's state is {found}, not {state}")


PASSING, PLANTED = ("ctrl_c", "pause"), ("exception", "caught")
KINDS = (*PASSING, *PLANTED, "kill", "kill", "term", "usr1", "freeze", "vanish")


def launches(kinds, count, chance):
    """Faults from a shuffled deck, as each launch's passing ones and the one that ends it."""
    decks = (chance.sample(kinds, len(kinds)) for _ in itertools.count())
    faults = list(itertools.islice(itertools.chain.from_iterable(decks), count))
    plan = [([], fault) for fault in faults if fault not in PASSING] or [([], "kill")]
    if all(ending in PLANTED for _, ending in plan):  # Those launches end by themselves.
        plan += [([], "kill")] * any(fault in PASSING for fault in faults)
    hosts = [passing for passing, ending in plan if ending not in PLANTED]
    for fault in filter(PASSING.__contains__, faults):
        chance.choice(hosts).append(fault)
    return plan


def run_folder(scratch, presum):
    return scratch / "mnt" / f"presum-{presum}"


def mount(scratch, disk):
    (scratch / "link").symlink_to(disk)
    (scratch / "link").replace(scratch / "mnt")


def newest_step(folder):
    """Checks that whatever has been committed is sound."""
    checkpoints = checkpoints_in(folder) if folder.exists() else {}
    for path in checkpoints.values():
        require(not (problems := problems_of(path)), problems)
    require(not checkpoints or not set_aside_in(folder), "a checkpoint was set aside as damaged")
    return max(checkpoints, default=0)


def finish(scratch, ranks, runs):
    """Each run's digest, extra, and norms by step."""
    with Job(scratch, ranks, runs) as job:
        status, lines = job.end()
        require(status == 0, "a launch that nobody disturbed has failed")
    outcomes = [line for line in lines if "digest" in line]
    for run, outcome in zip(runs, outcomes, strict=True):
        rows = map(json.loads, (run["folder"] / "metrics.jsonl").read_text().splitlines())
        outcome["norms"] = [(row["step"], row["grad_norm"]) for row in rows]
    return outcomes


def soak(scratch, kinds, count, most_ranks, seed):
    chance, steps, done, inside = random.Random(seed), dict.fromkeys(PRESUMS, 0), Counter(), 0
    (scratch / "disk").mkdir()
    mount(scratch, scratch / "disk")
    for (passing, ending), presum in zip(launches(kinds, count, chance), itertools.cycle(PRESUMS)):
        launch = Launch(scratch, chance, most_ranks, presum, ending)
        before = set(launch.folder.glob(".step-*"))
        what = launch.go_through(passing)
        inside += bool(set(launch.folder.glob(".step-*")) - before)
        steps[presum], earlier = newest_step(launch.folder), steps[presum]
        require(steps[presum] >= earlier, f"the checkpoint of step {earlier} was lost")
        done.update([*passing, ending])
        print(f"{done.total()}: presum={presum}, step {steps[presum]}, {what}", flush=True)

    totals = [{"presum": presum, "steps": step + 3} for presum, step in steps.items()]
    runs = [t | {"folder": run_folder(scratch, t["presum"]), "async_save": True} for t in totals]
    plain = [t | {"folder": scratch / f"uninterrupted-{t['presum']}"} for t in totals]
    outcomes, references = (
        finish(scratch, chance.randint(1, most_ranks), runs),
        finish(scratch, 1, plain),
    )
    for run, outcome, expected in zip(runs, outcomes, references, strict=True):
        folder, last = run["folder"], run["steps"]
        for key in expected:
            require(outcome[key] == expected[key], f"{folder.name} differs in its {key}")
        require(
            list(checkpoints_in(folder)) == [*range(last + 1)][-KEEP:], "retention did not hold"
        )
        require(not list(folder.glob(".step-*")), "leftovers remain")
        print(f"presum={run['presum']}, {last} steps: same digest, {outcome['digest']}")
    tally = ", ".join(f"{number} {kind}" for kind, number in sorted(done.items()))
    print(f"{done.total()} faults ({tally}), of which {inside} cut a save off")


def require(condition, problem):
    if not condition:
        sys.exit(f"soak failed: {problem}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--kinds", nargs="+", choices=sorted({*KINDS}), default=KINDS)
    parser.add_argument("--ranks", type=int, default=5, help="the most in a launch")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        soak(Path(scratch), args.kinds, args.faults, max(args.ranks, 2), args.seed)


if __name__ == "__main__":
    main()

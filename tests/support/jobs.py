"""Watches jobs from outside, as a user would: through their logs and their run folders."""

import contextlib
import json
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import psutil

from support import launcher
from support.waiting import wait_for

HPCSHARD = Path(sys.executable).with_name("hpcshard")
TOY = (sys.executable, "-m", "support.toy_job")
GPT = launcher.EXAMPLES / "train_gpt.py"


class RunWatcher:
    """A run in `folder`/run, whose output goes to `log`."""

    def __init__(self, folder, log):
        self.folder, self.log = folder, log

    def output(self):
        return self.log.read_text(errors="replace") if self.log.exists() else ""

    def until(self, condition, timeout=120):
        return wait_for(condition, timeout=timeout, explain=self.output)

    def says(self, text):
        self.until(lambda: text in self.output())

    def metrics(self):
        with contextlib.suppress(FileNotFoundError):
            lines = (self.folder / "run/metrics.jsonl").read_text().split("\n")[:-1]
            return [json.loads(line) for line in lines]
        return []

    def trains_on(self, ranks, steps=3):
        """Wait until the last few steps were taken by so many ranks. Returns the newest."""

        def newest():
            rows = self.metrics()[-steps:]
            return [row["ranks"] for row in rows] == [ranks] * steps and rows[-1]["step"]

        return self.until(newest)

    def sizes(self):
        """The rank counts that the steps which stand were taken on, in order."""
        counts = [row["ranks"] for row in self.metrics()]
        return [count for at, count in enumerate(counts) if counts[at - 1 : at] != [count]]

    def digest(self):
        return [line for line in self.output().splitlines() if line.startswith("weights ")][-1]


def command_with(constants):
    """`hpcshard`, with other values for constants such as "state._LONGEST_PAUSE_SECONDS"."""
    if not constants:
        return [HPCSHARD]
    lines = (
        f"from hpcshard.launch import {name.partition('.')[0]}; {name} = {value!r}\n"
        for name, value in constants.items()
    )
    return [
        sys.executable,
        "-c",
        "".join(lines) + "from hpcshard.cli.main import main; exit(main())",
    ]


class Supervised(RunWatcher):
    def __init__(self, folder, arguments, env=None, constants=None):
        self._mark = uuid.uuid4().hex
        super().__init__(folder, folder / f"log-{self._mark}")
        environment = launcher.environment(TEST_JOB=self._mark, **env or {})
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*command_with(constants), "launch", *map(str, arguments)],
                cwd=folder,
                env={k: v for k, v in environment.items() if v and not k.startswith("SLURM_")},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                # Under nohup it would inherit an ignored SIGHUP, and rightly keep to that.
                preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
            )

    def ends_with(self, *statuses):
        self.until(lambda: self.process.poll() is not None)
        assert self.process.returncode in statuses, self.output()
        assert not self.processes(), self.output()
        assert not list(self.folder.glob(".hpcshard-launch-*"))
        return self.output()

    def launches(self):
        return self.output().count("]: launch ")

    def processes(self):
        """All that descend from the supervisor, even if they have lost their parents."""
        return [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get("TEST_JOB") == self._mark
        ]

    def rank(self, number):
        """The process of one of the toy job's ranks."""
        return psutil.Process(int((self.folder / f"pid-{number}").read_text()))

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


def open_ended(folder, *command):
    """The command, with --steps read afresh at each launch, so that a test decides when it ends."""
    set_steps(folder, 1_000_000)
    return "sh", "-c", 'exec "$@" --steps "$(cat steps)"', "sh", *command


def set_steps(folder, steps):
    (folder / "steps.new").write_text(str(steps))
    (folder / "steps.new").replace(folder / "steps")


def uninterrupted(folder, steps, *arguments):
    """The last line of `python ARGUMENTS` on one rank, with no launcher and no stop."""
    done = launcher.run(None, *arguments, "--steps", steps, "--run-dir", folder / "reference")
    return done.stdout.splitlines()[-1]

"""Slurm, through its environment variables and `scontrol`."""

import math
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from hpcshard.core.errors import HpcshardError
from hpcshard.launch.placement import Host
from hpcshard.launch.rank import FIRST_HOSTS_GPUS
from hpcshard.launch.schedulers import base
from hpcshard.launch.schedulers.base import JobState, Scheduler, SchedulerError, number_in, say

_RETRY_SECONDS = (1, 2, 4, 8, 15, 30, *[60] * 9)  # A controller may be away for minutes.
_REQUEUE_RETRIES = 3
# The allocation's first shape, which srun would hold against a step of another.
_STALE = re.compile(
    r"SLURM_(NTASKS(_PER_(NODE|GPU|TRES))?|NPROCS|CPUS_PER_(GPU|TASK)|DISTRIBUTION|HOSTFILE)"
)
_GPU_REQUEST = re.compile(r"SLURM_(GPUS(_PER_(NODE|SOCKET|TASK))?|TRES_PER_TASK)")


@dataclass(frozen=True)
class JobInfo:
    """What `scontrol show job` says."""

    state: str
    reason: str
    nodes: str
    """In Slurm's short form, such as n[1-4]."""
    end_time: float | None
    is_preempted: bool
    is_batch: bool
    may_requeue: bool
    restarts: int
    name_in_array: str | None
    """Such as 12_3. The bare number may stand for the whole array."""
    excluded: str
    """The nodes that it may not be given, in short form."""
    gpus: dict[str, int]
    """On each node of a group, by the group's short form. Only --details shows them."""


class Slurm(Scheduler):
    name, launcher = "Slurm", "srun"

    def __init__(self) -> None:
        self.job_id = os.environ.get("SLURM_JOB_ID", "")
        self.has_allocation = bool(self.job_id) and "SLURM_JOB_NODELIST" in os.environ
        self.restarts = number_in("SLURM_RESTART_COUNT") or 0
        end_time = number_in("SLURM_JOB_END_TIME")
        self.end_time = math.inf if end_time is None else end_time
        self.is_rank_per_gpu = self.lacks_cpus = False
        self.step_gpus: dict[str, int] = {}
        """By host, those that a step must ask for. Empty if it can repeat the job's request."""

    def connect(self, ranks_per_node: int | None) -> None:
        if (tasks := number_in("SLURM_STEP_NUM_TASKS") or 0) > 1:
            raise HpcshardError(
                f"srun started {tasks} copies of this command. Run it once, without srun: "
                "it calls srun itself"
            )
        self._described = self._latest = described = describe(self.job_id, "--details")
        self.is_batch = described.is_batch
        if described.state not in ("RUNNING", "CONFIGURING"):
            raise HpcshardError(
                f"SLURM_JOB_ID names job {self.job_id}, which is {described.state}. Submit a new "
                "job, or unset the variable to run without Slurm"
            )
        names = host_names(os.environ["SLURM_JOB_NODELIST"])
        slots = [ranks_per_node or 1] * len(names)
        # Unless tasks were asked for, SLURM_TASKS_PER_NODE merely counts CPUs.
        asked_for_tasks = {"SLURM_NTASKS", "SLURM_NTASKS_PER_NODE"} & os.environ.keys()
        if asked_for_tasks and not ranks_per_node:
            slots = counts_per_node(os.environ.get("SLURM_TASKS_PER_NODE", "")) or slots
        self._hosts = [Host(*pair) for pair in zip(names, slots, strict=False)]
        self.cpus_per_rank = _cpus_per_rank(self._hosts)
        self._gpus = {name: n for group, n in described.gpus.items() for name in host_names(group)}
        # Requests by node or by task suit a step of any shape. A total does not.
        if {"SLURM_GPUS", "SLURM_NTASKS_PER_GPU"} & os.environ.keys() and not _has_gpus_per_task():
            self.step_gpus = self._gpus
        if self.is_batch and not described.may_requeue:
            say("this job may not be requeued, so it ends at its time limit or when preempted")

    def use_gpus(self) -> None:
        if not self._gpus:
            raise HpcshardError(
                f"job {self.job_id} has no GPU to start a rank on. Ask sbatch for some, with "
                "--gpus-per-node, --gpus or --gres"
            )
        self._hosts = hosts = [Host(it.name, self._gpus.get(it.name, 0)) for it in self._hosts]
        self.is_rank_per_gpu, self.step_gpus = True, self._gpus
        if short := _short_of_cpus(hosts):
            say(f"{short}, so ranks share them. Ask sbatch for more, with --cpus-per-gpu")
        self.lacks_cpus = bool(short)
        self.cpus_per_rank = 1 if short else _cpus_per_rank(hosts)

    def share_cpus(self) -> None:
        """After `connect`: let a step have more ranks than the job has slots, and all its GPUs."""
        self.lacks_cpus, self.step_gpus = True, self._gpus

    def step_environment(self) -> dict[str, str]:
        """For srun: without what it would take for a request that repeats the job's."""
        env = {k: v for k, v in os.environ.items() if not _STALE.fullmatch(k)}
        if others := re.sub(r"cpu[:=]\d+,?", "", env.pop("SLURM_TRES_PER_TASK", "")):
            env["SLURM_TRES_PER_TASK"] = others.strip(",")
        env.pop("SLURM_GPUS", None)
        if self.step_gpus:
            env = {k: v for k, v in env.items() if not _GPU_REQUEST.fullmatch(k)}
            for name in ("SLURM_TRES_BIND", "SLURM_GPU_BIND"):
                if "per_task" in env.get(name, ""):  # It came with --gpus-per-task.
                    del env[name]
        return env

    def daemon_environment(self) -> dict[str, str]:
        """For an mpiexec, whose steps have one task a node, which starts that node's ranks."""
        if _has_gpus_per_task():
            self.step_gpus = self._gpus
        # Open MPI takes these for its slots.
        tasks = ",".join(str(max(host.slots, 1)) for host in self._hosts)
        env = self.step_environment() | {"SLURM_TASKS_PER_NODE": tasks}
        if self._gpus and env.get("CUDA_VISIBLE_DEVICES"):  # MPICH would copy it to other hosts.
            env[FIRST_HOSTS_GPUS] = env.pop("CUDA_VISIBLE_DEVICES")
        return env

    def rank_variables(self) -> dict[str, str]:
        """The deadline: a container may have no scontrol, and older releases do not set this."""
        end = self._latest.end_time
        return {"SLURM_JOB_END_TIME": f"{end:.0f}"} if end else {}

    def hosts(self) -> list[Host]:
        """Those that Slurm has not taken away."""
        left = set(host_names(self._describe().nodes))
        return [host for host in self._hosts if host.name in left and host.slots]

    def state(self) -> JobState:
        job = self._describe()
        if job.restarts > self.restarts:
            return JobState.REQUEUED
        if job.state in ("RUNNING", "SUSPENDED", "CONFIGURING", "RESIZING"):
            return JobState.PREEMPTED if job.is_preempted else JobState.RUNNING
        # Slurm would requeue a cancelled job too, so only a known time limit counts as one.
        is_timeout = job.reason == "TimeLimit" or job.state == "TIMEOUT"
        return JobState.OUT_OF_TIME if is_timeout else JobState.CANCELLED

    def deadline(self) -> float:
        return describe(self.job_id).end_time or math.inf

    def requeue(self) -> None:
        if not self.is_batch:
            raise SchedulerError("only a job from sbatch can be")
        if not self._described.may_requeue:
            raise SchedulerError("the site or --no-requeue forbids it; try `sbatch --requeue`")
        command = ("scontrol", "requeue", self._described.name_in_array or self.job_id)
        for pause in _RETRY_SECONDS[:_REQUEUE_RETRIES]:
            try:
                ask(*command)
                return
            except SchedulerError:  # A busy controller drops requests.
                time.sleep(pause)
                if self.state() in (JobState.REQUEUED, JobState.CANCELLED):
                    raise
        ask(*command)

    def exclude(self, hosts: Sequence[str]) -> None:
        job = self._described
        nodes = ",".join(filter(None, [job.excluded, *hosts]))
        command = "scontrol", "update", f"JobId={job.name_in_array or self.job_id}"
        try:
            ask(*command, f"ExcNodeList={nodes}")
        except SchedulerError:  # The requeue's TERM reaches all of the job's processes, once.
            ask(*command, f"ExcNodeList={nodes}")

    def _describe(self) -> JobInfo:
        for pause in _RETRY_SECONDS:
            try:
                self._latest = describe(self.job_id)
                return self._latest
            except SchedulerError as error:
                say(f"{error}. Asking again in {pause} s")
                time.sleep(pause)
        return describe(self.job_id)


def _has_gpus_per_task() -> bool:
    return "SLURM_GPUS_PER_TASK" in os.environ or "gpu" in os.getenv("SLURM_TRES_PER_TASK", "")


def _with_cpus(hosts: list[Host]) -> list[tuple[Host, int]]:
    """Each of all the job's hosts, and its number of CPUs."""
    cpus = counts_per_node(os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    return list(zip(hosts, cpus, strict=False))


def _short_of_cpus(hosts: list[Host]) -> str | None:
    for host, count in _with_cpus(hosts):
        if count < host.slots:
            need = f"{host.slots} ranks a node need as many CPUs"
            return f"{need}, but the job has {count} on {host.name}"
    return None


def _cpus_per_rank(hosts: list[Host]) -> int:
    if short := _short_of_cpus(hosts):
        raise HpcshardError(f"{short}. Ask sbatch for more, with --cpus-per-task or --exclusive")
    shares = [count // host.slots for host, count in _with_cpus(hosts) if host.slots]
    if (asked := number_in("SLURM_CPUS_PER_TASK")) is not None:
        shares.append(asked)
    return min(shares, default=1)


def ask(*command: str) -> str:
    """What the command prints, with times as seconds since the epoch."""
    # Users' defaults, such as SQUEUE_PARTITION, would hide rows.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SINFO_"))}
    return base.ask(*command, env=env | {"SLURM_TIME_FORMAT": "%s"})


def describe(job: str, *options: str) -> JobInfo:
    return parse_job(ask("scontrol", "show", "job", job, *options), job)


def parse_job(text: str, job: str) -> JobInfo:
    # The last task of an array has the array's own number, for which Slurm lists every task.
    for record in re.split(r"^(?=JobId=)", text, flags=re.MULTILINE):
        if record.startswith(f"JobId={job} "):
            # The first line holds the job's name, and the last ones other text from the user.
            pairs = re.findall(r"(?<!\S)(\w+)=(\S*)", record.partition("\n")[2])
            fields = dict(reversed(pairs))
            task = re.match(r"JobId=\d+ ArrayJobId=(\d+) ArrayTaskId=(\d+)", record)
            end = fields.get("EndTime", "")
            has_limit = fields.get("TimeLimit") != "UNLIMITED"
            return JobInfo(
                state=fields.get("JobState", ""),
                reason=fields.get("Reason", ""),
                nodes=fields.get("NodeList", "").replace("(null)", ""),
                end_time=float(end) if end.isdecimal() and has_limit else None,
                is_preempted=fields.get("PreemptTime", "").isdecimal(),
                is_batch=fields.get("BatchFlag", "0") != "0",
                may_requeue=fields.get("Requeue") == "1",
                restarts=int(fields.get("Restarts", "0")),
                name_in_array=task and f"{task[1]}_{task[2]}",
                excluded=fields.get("ExcNodeList", "").replace("(null)", ""),
                gpus=_gpus_by_group(record),
            )
    raise SchedulerError(f"scontrol does not list job {job}")


def _gpus_by_group(record: str) -> dict[str, int]:
    """From lines such as `Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:2(IDX:0-1),nic:1`."""
    counts = {}
    for group, listed in re.findall(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S*)", record, re.MULTILINE):
        entries = (entry.split(":") for entry in re.sub(r"\(.*?\)", "", listed).split(","))
        gpus = [entry[-1] for entry in entries if entry[0] == "gpu"]
        if count := sum(int(number) for number in gpus if number.isdecimal()):
            counts[group] = count
    return counts


def major_version() -> int:
    found = re.search(r" (\d+)\.", ask("scontrol", "--version"))
    return int(found[1]) if found else 0


def host_names(short_form: str) -> list[str]:
    return ask("scontrol", "show", "hostnames", short_form).split() if short_form else []


def counts_per_node(short_form: str) -> list[int]:
    """'4(x2),3' is 4, 4, 3."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", short_form)
    return [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]

import contextlib
import os
import subprocess
import sys

import pytest

from hpcshard import HpcshardError
from hpcshard.launch import rank
from hpcshard.launch.attempt import telling_part
from hpcshard.launch.launchers import find_launcher, fitting_plugin, unreachable
from hpcshard.launch.placement import Host
from hpcshard.launch.schedulers import slurm
from hpcshard.launch.schedulers.base import FixedHosts

ALL_PLUGINS = "MPI plugin types are...\n\tpmix\n\tnone\n\tcray_shasta\n\tpmi2\n"
OLD_PLUGINS = "srun: MPI types are...\nsrun: none\nsrun: pmi2\n"


@pytest.mark.parametrize(
    ("banner", "listing", "plugin"),
    [
        ("Open MPI v5.0.11, package: x", ALL_PLUGINS, "pmix"),
        ("Open MPI v4.1.4, package: x", OLD_PLUGINS, "pmi2"),
        ("MPICH Version: 5.0.2\nMPICH configure: --with-pm=hydra", ALL_PLUGINS, "pmi2"),
        ("MPICH Version: 4.2.0\nMPICH configure: --with-pmix=/usr", ALL_PLUGINS, "pmix"),
        ("MPICH Version: 4.2.0\nMPICH configure: --with-pmix=no", ALL_PLUGINS, "pmi2"),
        ("MPI VERSION : CRAY MPICH version 8.1.28", ALL_PLUGINS, "cray_shasta"),
    ],
)
def test_the_plugin_fits_the_library(banner, listing, plugin):
    assert fitting_plugin(banner, listing) == plugin


def test_a_missing_plugin_is_named():
    with pytest.raises(HpcshardError, match=r"Open MPI v5.0.11 needs `srun --mpi=pmix`"):
        fitting_plugin("Open MPI v5.0.11, package: x", OLD_PLUGINS)


def test_a_job_is_found_in_its_array_whatever_its_name():
    text = "".join(
        f"JobId={job} ArrayJobId=7 ArrayTaskId={task} JobName=x JobState=FAILED\n"
        f"   JobState={state} Reason=None\n   Requeue=1 Restarts=2 BatchFlag=1\n"
        f"   TimeLimit=UNLIMITED EndTime=1900000000\n   ReqNodeList=n9\n   NodeList=n[1-2]\n"
        f"   Comment=my Requeue=0\n\n"
        for job, task, state in [(78, 0, "PENDING"), (7, 1, "RUNNING")]
    )
    job = slurm.parse_job(text, "7")
    assert (job.state, job.nodes, job.name_in_array) == ("RUNNING", "n[1-2]", "7_1")
    assert job.may_requeue and job.end_time is None


@pytest.mark.parametrize(("state", "requests"), [("RUNNING", 2), ("COMPLETING", 1)])
def test_a_dropped_requeue_is_repeated_unless_the_job_was_cancelled(monkeypatch, state, requests):
    requeues = []

    def scontrol(_, verb, *words):
        if verb == "requeue":
            requeues.append(words)
            if len(requeues) == 1:
                raise slurm.SchedulerError("Socket timed out")
        if words[:2] == ("job", "7"):
            return f"JobId=7 \n JobState={state if requeues else 'RUNNING'} Requeue=1 BatchFlag=1"
        return "n1"

    monkeypatch.setattr(slurm, "ask", scontrol)
    monkeypatch.setattr(slurm, "_RETRY_SECONDS", (0, 0, 0))
    monkeypatch.setenv("SLURM_JOB_NODELIST", "n1")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    scheduler = slurm.Slurm()
    scheduler.connect(None)
    with contextlib.nullcontext() if state == "RUNNING" else pytest.raises(slurm.SchedulerError):
        scheduler.requeue()
    assert requeues == [("7",)] * requests


def test_counts_per_node():
    assert slurm.counts_per_node("72(x2),36,4(x3)") == [72, 72, 36, 4, 4, 4]


class PartlyDeadLauncher:
    def __init__(self, dead):
        self.dead, self.environment, self.launches = dead, {}, 0

    def command(self, hosts, listing):
        self.launches += 1
        return ["/bin/false" if self.dead & {host.name for host in hosts} else "/bin/true"]


@pytest.mark.parametrize("dead", [set(), {"n0"}, {"n77", "n499"}])
def test_dead_hosts_are_found_in_few_launches(tmp_path, dead):
    launcher = PartlyDeadLauncher(dead)
    lost = unreachable([Host(f"n{index}", 4) for index in range(500)], launcher, tmp_path)
    assert {host.name for host in lost} == dead
    assert launcher.launches <= 1 + 24 * len(dead)


def test_a_launcher_that_fails_everywhere_loses_no_host(tmp_path):
    assert unreachable([Host("a", 1), Host("b", 1)], PartlyDeadLauncher({"a", "b"}), tmp_path) == []


def test_the_original_error_survives_the_launchers_own_output():
    frames = [f'  File "{sys.executable}", line {number}' for number in range(100)]
    error = ["hpcshard: rank 3 of 4 ends the job:", "Traceback (most", *frames, "KeyError: 'w'"]
    kept = telling_part("\n".join(["step 1"] * 99 + error + ["srun: Killed"] * 999)).splitlines()
    assert kept[: len(error)] == error and len(kept) < 200


def test_gpus_are_counted_on_each_node_whatever_their_types():
    text = (
        "JobId=7 JobName=x\n   JOB_GRES=gpu:a100:5,gpu:v100:1,nic:3\n"
        "     Nodes=n[1-2] CPU_IDs=0-3,8 Mem=0 GRES=gpu:a100:2(IDX:0,2),nic:1(IDX:0)\n"
        "     Nodes=n3 CPU_IDs=0 Mem=0 GRES=gpu:a100:1(IDX:0),gpu:v100:1(IDX:3),gpumem:9(CNT:9)\n"
        "     Nodes=n4 CPU_IDs=0 Mem=0 GRES=\n"
    )
    assert slurm.parse_job(text, "7").gpus == {"n[1-2]": 2, "n3": 2}


@pytest.fixture
def placed(tmp_path):
    """The options and the file that a launcher with this --version gets, behind a wrapper."""

    def place(version, *slots):
        program, listing = tmp_path / "site-launcher", tmp_path / "hosts"
        program.write_text(f"#!/bin/sh\necho 'Loading modules'; echo '{version}'\n")
        program.chmod(0o755)
        hosts = [Host(name, count) for name, count in zip("abc", slots, strict=False)]
        words = find_launcher(f"X=1 {program}", FixedHosts(hosts)).command(hosts, listing)
        assert words[1:3] == ["X=1", str(program)]
        return " ".join(words[3:]).replace(str(listing), "FILE"), listing.read_text()

    return place


def test_each_mpiexec_gets_its_own_syntax(placed):
    intel = "Intel(R) MPI Library for Linux* OS, Version 2021.19"
    assert placed(intel, 3, 1) == ("-machinefile FILE -n 4", "a:3\nb:1\n")
    assert placed("HYDRA build details:", 3, 1) == ("-f FILE -n 4", "a:3\nb:1\n")
    assert placed("mpiexec (Open MPI) 5.0.11", 3, 1)[1] == "a slots=3\nb slots=1\n"
    pals = "mpiexec version 1.8.0 revision 1"
    options = "--hostfile FILE --ppn 3 --no-transfer --cpu-bind none -n 7"
    assert placed(pals, 3, 3, 1) == (options, "a\nb\nc\n")
    with pytest.raises(HpcshardError, match=r"cannot place 3 \+ 1 \+ 3 ranks"):
        placed(pals, 3, 1, 3)
    with pytest.raises(HpcshardError, match="needs an allocation"):
        placed("slurm-wlm 24.11.5", 1)


def test_an_mpiexec_that_names_srun_in_an_option_is_no_srun(tmp_path):
    program = tmp_path / "mpiexec"
    program.write_text("#!/bin/sh\necho HYDRA\n")
    program.chmod(0o755)
    found = find_launcher(f"{program} -launcher-exec /usr/bin/srun", FixedHosts([]))
    assert found.command([Host("a", 2)], tmp_path / "hosts")[3] == "-f"


def test_a_wrapper_whose_launcher_is_missing_is_refused():
    with pytest.raises(HpcshardError, match=r"cannot run the launcher .*no-such-launcher"):
        find_launcher("env X=1 no-such-launcher", FixedHosts([]))


def test_a_rank_gets_its_words_through_a_wrapper_that_splits_them():
    words = ["a b", "", "*", "\\n", "%s", "\n", "-n", "é\udcff"]
    show = 'f; trap -p PIPE; printf "%s\\0" "$A" "$@"'
    command = rank.wrapped(["bash", "-c", show, "bash", *words], {"A": "'$x y"})
    careless = "f() { echo kept; }; export -f f; trap '' PIPE; exec $*"
    done = subprocess.run(["bash", "-c", careless, "bash", *command], capture_output=True)
    assert os.fsdecode(done.stdout).split("\0") == ["kept\n'$x y", *words, ""]


@pytest.mark.parametrize(("program", "status"), [("no-such-program", 127), ("/dev/null", 126)])
def test_a_rank_that_cannot_start_names_its_host(program, status):
    done = subprocess.run(rank.wrapped([program], {}), capture_output=True, text=True)
    assert done.returncode == status
    assert f"cannot run '{program}' on {os.uname().nodename}" in done.stderr

"""PBS, LSF, Flux and Grid Engine against mock commands, and `--time-limit`."""

import json
import math
import os
import re
import sys
import time

import pytest

import hpcshard as hs
from hpcshard.cli.main import main
from hpcshard.launch.placement import Host
from hpcshard.launch.schedulers import current_scheduler
from hpcshard.launch.schedulers.base import SchedulerError
from hpcshard.launch.schedulers.flux import FluxRun
from support import jobs, launcher

# Each call leaves a folder with its words, input, environment and working folder.
MOCK = """#!/bin/bash
call=$(mktemp -d "{folder}/calls/$(date +%s%N).XXX")
echo "${{0##*/}} $*" > "$call/words"; env > "$call/env"; pwd > "$call/cwd"; cat > "$call/input"
case "${{0##*/}} $*" in
{cases}
*) echo "not known here" >&2; exit 1 ;;
esac
"""
QSTAT = """Job Id: 12.server
    Job_Name = train
    Resource_List.walltime = 01:30:00
    stime = {stime}
    Submit_arguments = {arguments}
"""
RESOURCES = [
    {"rank": "0,2", "children": {"core": "0-3"}},
    {"rank": "1", "children": {"core": "0,4-5"}},
]
JOBSPEC = {
    "tasks": [{"command": ["flux", "broker", "{{tmpdir}}/script", "a b"]}],
    "attributes": {"system": {"files": {"script": {}}, "environment": {"A": "b"}}},
}
STARTED = int(time.time())


class Site:
    """A job's environment, whose scheduler commands are mocks that print the given answers."""

    def __init__(self, folder, monkeypatch):
        self.folder, self._patch, self._answers = folder, monkeypatch, {}
        self.nodes = folder / "nodes"
        for name in ("bin", "calls"):
            (folder / name).mkdir()
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            monkeypatch.delenv(name)
        self.set(PATH=f"{folder / 'bin'}:{launcher.environment()['PATH']}")
        self.answer({})

    def set(self, **variables):
        for name, value in variables.items():
            self._patch.setenv(name, str(value))

    def answer(self, answers):
        """By the start of a command line. None makes it fail."""
        self._answers |= answers
        cases = []
        for number, (start, text) in enumerate(self._answers.items()):
            if text is not None:
                (self.folder / f"answer-{number}").write_text(text)
                cases.append(f"'{start}'*) cat '{self.folder}/answer-{number}' ;;")
        for name in ("qstat", "qsub", "qresub", "qalter", "bjobs", "flux"):
            script = self.folder / "bin" / name
            script.write_text(MOCK.format(folder=self.folder, cases="\n".join(cases)))
            script.chmod(0o755)

    def calls(self, start):
        every = sorted((self.folder / "calls").iterdir())
        parts = ({it.name: it.read_text().strip() for it in call.iterdir()} for call in every)
        return [call for call in parts if call["words"].startswith(start)]

    def pbs(self, nodes="a\na\nB.x\n", arguments="job.sh"):
        self.nodes.write_text(nodes)
        (self.folder / "job.sh").touch()
        self.set(PBS_JOBID="12.server", PBS_NODEFILE=self.nodes, PBS_ENVIRONMENT="PBS_BATCH")
        self.set(PBS_O_WORKDIR=self.folder)
        listing = QSTAT.format(stime=time.ctime(STARTED), arguments=arguments)
        self.answer({"qstat -f 12.server": listing, "qsub": "13.server\n"})

    def lsf(self, nodes="a\nB.x\na\n"):
        self.nodes.write_text(nodes)
        self.set(LSB_JOBID=12, LSB_JOBINDEX=3, LSB_DJOB_HOSTFILE=self.nodes)
        self.answer({"bjobs -noheader -o time_left 12[3]": "1:31 L\n"})

    def grid_engine(self, nodes="a 1 x.q@a UNDEFINED\nB.x 1 x.q@B.x 0,0:0,1\na 1 y.q@a <NULL>\n"):
        self.nodes.write_text(nodes)
        (self.folder / "config").write_text("shell=bash\nforbid_reschedule=0\n")
        self.set(JOB_ID=12, SGE_TASK_ID="undefined", SGE_JOB_SPOOL_DIR=self.folder)
        self.set(PE_HOSTFILE=self.nodes)
        asked = "job_name: h_rt=1\nhard resource_list: mem=1G,h_rt=9000\n"
        self.answer({"qstat -j 12": asked, "qstat -F": "\tqf:s_rt=01:30:00\n\tqf:h_rt=infinity\n"})

    def flux(self, resources=RESOURCES):
        self.set(FLUX_URI=f"local://{self.folder}/none", FLUX_ENCLOSING_ID="ƒ2a")
        self.answer(
            {
                "flux getattr security.owner": f"{os.getuid()}\n",
                "flux hostlist --expand instance": "a B.x c\n",
                "flux resource R": json.dumps({"execution": {"R_lite": resources}}),
                "flux job timeleft": "5400\n",
                "flux --parent job info --original f2a jobspec": json.dumps(JOBSPEC),
                "flux --parent job submit": "ƒ3b\n",
            }
        )


@pytest.fixture
def site(tmp_path, monkeypatch):
    return Site(tmp_path, monkeypatch)


def connected(ranks_per_node=None):
    scheduler = current_scheduler()
    scheduler.connect(ranks_per_node)
    return scheduler


def slots_of(scheduler):
    return {host.name: host.slots for host in scheduler.hosts()}


@pytest.mark.parametrize(
    ("name", "job", "slots"),
    [
        ("pbs", "12.server", {"a": 2, "B.x": 1}),
        ("lsf", "12[3]", {"a": 2, "B.x": 1}),
        ("grid_engine", "12", {"a": 2, "B.x": 1}),
        ("flux", "f2a", {"a": 4, "B.x": 3, "c": 4}),
    ],
)
def test_hosts_id_and_deadline(site, name, job, slots):
    before = STARTED if name == "pbs" else time.time() - 1
    getattr(site, name)()
    scheduler = connected()
    assert scheduler.job_id == job
    assert list(slots_of(scheduler).items()) == list(slots.items())
    assert before <= scheduler.stop_by - 5400 <= (STARTED if name == "pbs" else time.time())


@pytest.mark.parametrize(
    ("name", "answer", "is_unknown"),
    [
        ("pbs", {"qstat -f 12.server": "Job Id: 12.server\n    Job_Name = a\n"}, False),
        ("pbs", {"qstat -f 12.server": None}, True),
        ("lsf", {"bjobs -noheader -o time_left 12[3]": "-\n"}, False),
        ("lsf", {"bjobs -noheader -o time_left 12[3]": "0:10 E\n"}, True),
        ("flux", {"flux job timeleft": "4294967295\n"}, False),
        ("grid_engine", {"qstat -j 12": None}, True),
    ],
)
def test_a_limit_that_cannot_be_learned_is_reported(site, capsys, name, answer, is_unknown):
    getattr(site, name)()
    site.answer(answer)
    assert connected().stop_by == math.inf
    assert ("--time-limit" in capsys.readouterr().err) == is_unknown


@pytest.mark.parametrize(
    ("ranks_per_node", "slots", "threads"),
    [(None, [8, 4], 1), (2, [2, 2], 2), (6, [6, 4], 1), (9, [9, 9], 1)],
)
def test_spare_slots_become_threads(site, ranks_per_node, slots, threads):
    site.grid_engine("a 8 q UNDEFINED\nb 4 q UNDEFINED\n")
    scheduler = connected(ranks_per_node)
    assert ([*slots_of(scheduler).values()], scheduler.cpus_per_rank) == (slots, threads)


@pytest.mark.parametrize("name", ["pbs", "lsf", "grid_engine"])
def test_a_node_file_reads_alike_however_it_was_saved(site, name):
    getattr(site, name)()
    text = site.nodes.read_text()
    for variant in ("\ufeff" + text, text.replace("\n", "\r\n"), text.replace("\n", " \n\n")):
        site.nodes.write_bytes(variant.encode())
        assert slots_of(connected()) == {"a": 2, "B.x": 1}


@pytest.mark.parametrize(
    ("name", "nodes", "message"),
    [
        ("pbs", "", "line 1: PBS_NODEFILE lists no slot"),
        ("pbs", "a\n\nb c\n", "line 3: something other than a host name in 'b c'"),
        ("lsf", "a\n-oProxy\n", "line 2: something other than a host name"),
        ("grid_engine", "\r\n", "line 1: PE_HOSTFILE lists no slot"),
        ("grid_engine", "a 2 q x\nb\n", "line 2: a slot count that"),
        ("grid_engine", "a -1 q x\n", "line 1: a slot count that"),
    ],
)
def test_a_bad_node_file_names_its_line(site, capsys, name, nodes, message):
    getattr(site, name)(nodes)
    assert main(["launch", "true"]) == 1
    assert f"{site.nodes}, {message}" in capsys.readouterr().err


def test_an_allocation_without_its_node_file_is_refused(site, monkeypatch):
    site.pbs()
    site.nodes.unlink()
    with pytest.raises(hs.HpcshardError, match="cannot read PBS_NODEFILE"):
        connected()
    monkeypatch.delenv("PBS_NODEFILE")
    with pytest.raises(hs.HpcshardError, match=r"has no PBS_NODEFILE.* --hostfile"):
        connected()


def test_pbs_runs_the_same_qsub_again(site):
    site.pbs(arguments="-V -W depend=afterok:1 -l select=2:ncp\n\tus=4 -N $(x) job.sh")
    site.set(CUDA_VISIBLE_DEVICES="3")
    scheduler = connected()
    scheduler.requeue()
    (call,) = site.calls("qsub")
    assert call["words"] == "qsub -V -l select=2:ncpus=4 -N $(x) job.sh"
    assert call["cwd"] == str(site.folder)
    assert not re.search("^(CUDA_VISIBLE_DEVICES|PBS_JOBID)=", call["env"], re.M)
    assert scheduler.exit_status(75) == 75


@pytest.mark.parametrize(
    ("arguments", "variables"),
    [
        ("-l walltime=60", {}),
        ("-- /bin/sh job.sh", {}),
        ("job.sh", {"PBS_ENVIRONMENT": "PBS_INTERACTIVE"}),
        ("-J 1-9 job.sh", {"PBS_JOBID": "12[3].server"}),
    ],
)
def test_pbs_submits_nothing_that_it_cannot_repeat(site, arguments, variables):
    site.pbs(arguments=arguments)
    site.set(**variables)
    site.answer({"qstat -f 12[3]": QSTAT.format(stime=time.ctime(), arguments=arguments)})
    with pytest.raises(SchedulerError):
        connected().requeue()
    assert not site.calls("qsub")


@pytest.mark.parametrize("name", ["lsf", "grid_engine"])
def test_only_a_requeue_exits_with_99(site, name):
    getattr(site, name)()  # Grid Engine's qresub fails, as on a host that may not submit.
    scheduler = connected()
    assert [scheduler.exit_status(status) for status in (0, 3, 75, 99)] == [0, 3, 75, 1]
    scheduler.requeue()
    assert scheduler.exit_status(75) == 99


def test_grid_engine_may_forbid_a_requeue(site):
    site.grid_engine("a 2 q UNDEFINED\n")
    (site.folder / "config").write_text("shell=bash\nforbid_reschedule=1\n")
    with pytest.raises(SchedulerError, match="FORBID_RESCHEDULE"):
        connected().requeue()


def test_flux_takes_a_rank_a_gpu_and_submits_its_jobspec_again(site):
    site.flux([{"rank": "0-1", "children": {"core": "0-7", "gpu": "0-1"}}])
    scheduler = connected()
    assert (slots_of(scheduler), scheduler.cpus_per_rank) == ({"a": 2, "B.x": 2}, 4)
    scheduler.requeue()
    (call,) = site.calls("flux --parent job submit")
    copy = json.loads(call["input"])
    assert copy["attributes"]["system"]["environment"].pop("HPCSHARD_FIRST_JOB") == "f2a"
    assert copy == JOBSPEC


def test_flux_needs_an_instance_of_its_own(site):
    site.flux()
    site.answer({"flux getattr security.owner": f"{os.getuid() + 1}\n"})
    with pytest.raises(hs.HpcshardError, match="flux batch"):
        connected()
    site.flux()
    site.set(FLUX_JOB_ID="f9")
    with pytest.raises(hs.HpcshardError, match="flux batch"):
        connected()


def test_flux_run_places_the_ranks_and_cancels_the_launch_before(site):
    assert FluxRun.named_by("mpiexec") is None
    run, listing = FluxRun.named_by("flux run -o pmi=pmix"), site.folder / "hosts"
    words = run.command([Host("a", 2), Host("b", 1)], listing)
    assert listing.read_text() == "a\na\nb\n"
    assert {"--nodes=2", "--ntasks=3", f"--taskmap=hostfile:{listing}", "pmi=pmix"} <= {*words}
    site.answer({f"flux jobs --name={words[-1].partition('=')[2]}": "77\n", "flux cancel": ""})
    run.command([Host("a", 1)], site.folder / "beside")
    assert not site.calls("flux cancel")
    run.command([Host("a", 1)], site.folder / "bin" / "hosts")
    assert [call["words"] for call in site.calls("flux cancel")] == ["flux cancel 77"]


def test_a_job_that_comes_back_under_new_ids_still_gives_up(site, launch):
    site.pbs("localhost\n")
    for number in (1, 2, 3):
        job = launch("--", "sh", "-c", "exit 75")
        job.until(lambda job=job: job.process.poll() is not None)
        assert f"launch {number}: 1 rank" in job.output()
        first = re.search("^HPCSHARD_FIRST_JOB=(.*)", site.calls("qsub")[-1]["env"], re.M)[1]
        site.set(PBS_JOBID=f"12.server{number}", HPCSHARD_FIRST_JOB=first)
    assert "giving up" in job.ends_with(1)
    assert len(site.calls("qsub")) == 2


def test_a_hostfile_stands_in_for_the_node_file(site, launch):
    site.lsf("not a host\n")
    (site.folder / "hosts").write_text("localhost:2\n")
    assert "2 ranks on 1 host" in launch("--hostfile", "hosts", "--", "true").ends_with(0)


def test_np_may_exceed_the_slots_of_a_single_host(site, launch):
    site.pbs("localhost\n")
    output = launch("--np", "2", "--", "true").ends_with(0)
    assert "at most 1 slot a host" in output and "2 ranks on 1 host" in output


def test_an_unknown_scheduler_is_not_passed_over(launch):
    assert "--hostfile" in launch("--", "true", env={"OAR_NODEFILE": "nodes"}).ends_with(0)


def test_the_time_limit_stops_a_job_with_no_scheduler(launch):
    job = launch("--time-limit", "0:00:01", "--", *jobs.TOY)
    assert "stopped (the allocation's time limit is near)" in job.ends_with(75)
    assert job.launches() == 1


def test_the_ranks_get_the_earlier_limit(site, launch):
    site.pbs("localhost\n")
    show = (sys.executable, "-c", "import os; print('by', os.environ['HPCSHARD_STOP_BY'])")
    assert f"by {STARTED + 5400}" in launch("--time-limit", "9:00:00", "--", *show).ends_with(0)
    before = int(time.time())
    by = re.search(r"^by (\d+)", launch("--time-limit", "60", "--", *show).ends_with(0), re.M)
    assert before <= int(by[1]) - 60 <= time.time()


@pytest.mark.parametrize("text", ["0", "1:30", "-5", "1h", "nan", "1:60:00", ""])
def test_a_bad_time_limit_is_refused(capsys, text):
    assert main(["launch", f"--time-limit={text}", "true"]) == 1
    assert "--time-limit must be seconds or H:MM:SS" in capsys.readouterr().err

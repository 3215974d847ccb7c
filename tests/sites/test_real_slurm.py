"""The templates and the supervisor, on a real Slurm cluster."""

import json
import math
import re
import sys

import pytest

from hpcshard.cli.main import main
from hpcshard.planning.cluster_file import read_cluster
from support import jobs, launcher, two_nodes
from support.slurm import BatchJob

pytestmark = pytest.mark.timeout(600)

SHARDING_HOSTS = """
import json, pathlib, socket
from unittest import mock
import hpcshard as hs
from hpcshard.cli.main import main
from mpi4py import MPI
with mock.patch("hpcshard.sharding.tuning.candidates", lambda usual: ([usual], 4096)):
    assert main(["tune"]) == 0
meshes = [hs.Mesh(data=2, comm=MPI.COMM_WORLD), hs.Mesh(data=2)]
meshes.append(hs.auto_mesh(1e8, microbatches=4, cluster="slow-network.json"))
hosts = [mesh.sharding.allgather(socket.gethostname()) for mesh in meshes]
pathlib.Path(f"hosts-{MPI.COMM_WORLD.rank}").write_text(json.dumps(hosts))
"""


@pytest.fixture
def submit(cluster, tmp_path):
    submitted = []

    def start(*arguments, **options):
        submitted.append(BatchJob(cluster, tmp_path, *arguments, **options))
        return submitted[-1]

    yield start
    for job in submitted:
        cluster.run("scancel", job.id, check=False)


@pytest.fixture(scope="module")
def slow_jobs(cluster, tmp_path_factory):
    """Jobs of one minute that need several allocations. They run beside the other tests."""
    options = "--partition=side --nodes=2 --time=1"
    watchful = (*jobs.TOY, "--steps=130", "--pause=0.5")
    only_at_first = ("sh", "-c", '[ -n "$SLURM_RESTART_COUNT" ] || exec "$@"', "sh")
    stuck = (*only_at_first, *jobs.TOY, "--pause=600")
    warned = ("sh", "-c", "scancel --batch --signal=USR1 $SLURM_JOB_ID; exec sleep 600")
    return [
        BatchJob(cluster, tmp_path_factory.mktemp("minute"), options, "elastic", *command)
        for command in (watchful, stuck, ("--np=1", "--", *warned))
    ]


def set_node(cluster, node, state):
    cluster.run("scontrol", "update", f"nodename={node}", f"state={state}", "reason=test")


def node_state(cluster, node):
    return cluster.run("sinfo", "--noheader", "-p", "main", "-n", node, "--format=%T").strip()


@pytest.mark.mpi
@pytest.mark.usefixtures("slow_jobs")
def test_one_submission_lives_through_a_signal_a_dead_node_and_a_preemption(
    cluster, submit, tmp_path
):
    gpt = (sys.executable, jobs.GPT, "--run-dir=run", "--save-every=2", "--auto")
    job = submit("--nodes=2-4", "elastic", *jobs.open_ended(tmp_path, *gpt))
    job.trains_on(4)

    set_node(cluster, "n4", "drain")
    cluster.run("scancel", "--signal=USR1", job.id)
    job.trains_on(3, steps=6)

    cluster.kill("n3")
    job.trains_on(2)
    assert job.facts()["Restarts"] == "1", "the job should have kept its other nodes"

    job.until(lambda: node_state(cluster, "n3").startswith("down"))
    cluster.boot("n3")
    set_node(cluster, "n4", "resume")
    job.until(lambda: node_state(cluster, "n3") == node_state(cluster, "n4") == "idle")
    cluster.run("scontrol", "update", "partitionname=main", "state=down")  # Holds the requeue.
    urgent = ("--partition=urgent", "--nodelist=n1", "--exclusive", "--output=/dev/null")
    cluster.run("sbatch", *urgent, "--wrap=true")
    job.says("(preempted)")
    steps = job.metrics()[-1]["step"] + 5
    jobs.set_steps(tmp_path, steps)
    job.until(lambda: not cluster.run("squeue", "-h", "-p", "main,urgent", "-t", "R,CG"))
    job.until(lambda: not cluster.run("squeue", "-h", "-p", "urgent"))
    cluster.run("scontrol", "update", "partitionname=main", "state=up")

    expected = jobs.uninterrupted(tmp_path, steps, jobs.GPT)
    output = job.ends_as("COMPLETED", requeues=2, status=0)
    assert job.sizes() == [4, 3, 2, 4]
    assert job.digest() == expected
    assert "stopped: SIGUSR1" in output and "lost n3" in output and "stopped: SIGTERM" in output
    launches = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("run/launches/*"))]
    assert [math.prod(one["mesh"].values()) for one in launches if one["auto"]] == [4, 3, 2, 4]
    assert re.findall(r"chose Mesh.* on (\d) nodes", output) == ["4", "3", "2", "4"]


@pytest.mark.mpi
def test_a_cyclic_distribution_is_measured_and_sharding_groups_land_within_nodes(cluster, tmp_path):
    plugin = "pmix" if launcher.is_open_mpi() else "pmi2"
    srun = f"srun --nodelist=n1,n2 -N2 --ntasks-per-node=2 --distribution=cyclic --mpi={plugin}"
    (tmp_path / "slow-network.json").write_text(two_nodes.cluster_file())
    cluster.run(*srun.split(), sys.executable, "-c", SHARDING_HOSTS, cwd=tmp_path)
    for rank, host in enumerate(["n1", "n2"] * 2):
        as_launched, *placed = json.loads((tmp_path / f"hosts-{rank}").read_text())
        assert as_launched == ["n1", "n2"]
        assert placed == [[host, host]] * 2
    machines = read_cluster(tmp_path / "cluster.json").machines
    ranks = {machine.hostname: [d.global_id for d in machine.devices] for machine in machines}
    assert ranks == {"n1": [0, 2], "n2": [1, 3]}
    assert all(machine.interconnect and machine.network for machine in machines)


@pytest.mark.mpi
def test_a_relaunch_stays_in_its_allocation(submit):
    command = (*jobs.TOY, "--steps=4", "--relaunch", '{"1": {"n2": 2}}')
    options = "--nodes=2 --nodelist=n1,n2 --cpus-per-task=2"
    job = submit(options, "elastic", "--ranks-per-node=2", "--np=1:3", "--", *command)
    output = job.ends_as("COMPLETED", requeues=0, status=0)
    assert re.findall(r"launch \d: (\d) ranks on (\d)", output) == [("3", "2"), ("2", "1")]
    last = json.loads(max(job.folder.glob("run/launches/*")).read_text())
    assert [rank["host"] for rank in last["slowest"]] == ["n2", "n2"]


def test_a_cancelled_job_stays_cancelled(cluster, submit):
    job = submit("--nodes=2", "elastic", *jobs.TOY, "--pause=0.05")
    job.trains_on(2)
    cluster.run("scancel", job.id)
    assert "the job was cancelled" in job.ends_as("CANCELLED", requeues=0)


def test_a_job_that_may_not_requeue_saves_and_says_so(cluster, submit, tmp_path):
    job = submit("--nodes=1 --no-requeue", "elastic", *jobs.TOY, "--pause=0.05")
    job.trains_on(1)
    cluster.run("scancel", "--batch", "--signal=USR1", job.id)
    output = job.ends_as("FAILED", requeues=0, status=75)
    assert "not requeued" in output and "Submit it again" in output
    record = json.loads((tmp_path / "run/stop.json").read_text())
    assert record["reason"] == "SIGUSR1 to hpcshard launch"
    assert record["step"] == job.metrics()[-1]["step"]


def test_threads_outlast_a_requeue_onto_more_cpus(cluster, submit):
    script = 'echo "threads $OMP_NUM_THREADS"; [ -n "$SLURM_RESTART_COUNT" ] || exec sleep 600'
    unset = {"OMP_NUM_THREADS": "", "OPENBLAS_NUM_THREADS": ""}
    job = submit("--nodes=1 --cpus-per-task=2", "elastic", "sh", "-c", script, env=unset)
    job.says("\nthreads")
    cluster.run("scontrol", "requeuehold", job.id)
    job.until(lambda: job.facts()["JobState"] == "PENDING")
    cluster.run("scontrol", "update", f"jobid={job.id}", "cpuspertask=4", "mincpusnode=4")
    cluster.run("scontrol", "release", job.id)
    output = job.ends_as("COMPLETED", requeues=1, status=0)
    assert re.findall(r"--cpus-per-task=(\d)", output) == ["2", "4"]
    assert re.findall(r"^threads (\d)", output, re.MULTILINE) == ["2", "2"]


def test_a_failing_job_ends_with_its_error_and_is_not_requeued(submit):
    job = submit("--nodes=1", "elastic", "sh", "-c", "echo no such data >&2; exit 9")
    output = job.ends_as("FAILED", requeues=0, status=9)
    assert "no such data" in output.partition("giving up")[2]


@pytest.mark.parametrize(
    ("options", "template", "launch_options", "expected"),
    [
        ("--nodes=2 --ntasks-per-node=2", "fixed", [], ["n1", "n1", "n2", "n2"]),
        ("--nodes=2 --ntasks=3", "fixed", [], ["n1", "n1", "n2"]),
        ("--nodes=3 --exclusive", "elastic", ["--multiple-of=2"], ["n1", "n2"]),
        ("--nodes=2 --gpus-per-node=2 -c 4", "elastic-gpu", ["--np=1:3"], ["n1", "n1", "n2"]),
    ],
)
def test_templates_place_ranks_and_keep_arguments(
    submit, tmp_path, options, template, launch_options, expected
):
    words = ["two words", 'it\'s "so"', "$HOME", "", "--mpi=none"]
    script = 'printf "%s\\n" "$(hostname)" "$@" > "rank-$SLURM_PROCID"'
    command = ("sh", "-c", script, "sh", *words)
    options += f" --nodelist={','.join(sorted({*expected}))} --exclude=n4"
    submit(options, template, *launch_options, "--", *command).ends_as("COMPLETED", requeues=0)
    seen = [path.read_text().splitlines() for path in sorted(tmp_path.glob("rank-*"))]
    assert seen == [[host, *words] for host in expected]


@pytest.mark.parametrize(
    ("launch_options", "message"),
    [
        (["--np=3:4"], "2 slots, but the job needs at least 3"),
        (["--ranks-per-node=3"], "3 ranks a node need as many CPUs"),
        (["--hostfile=hosts"], "Leave out --hostfile"),
    ],
)
def test_options_that_do_not_fit_the_allocation(submit, launch_options, message):
    job = submit("--nodes=2", "elastic", *launch_options, "--", "true")
    output = job.ends_as("FAILED", requeues=0, status=1)
    assert message in output and "launch 1" not in output


def test_an_interactive_allocation_cannot_requeue(cluster, tmp_path):
    script = f"{jobs.HPCSHARD} launch sh -c 'echo \"<$0>\"; exit 75' :"
    output = cluster.run("salloc", "--nodes=1", "sh", "-c", script, cwd=tmp_path, check=False)
    assert "<:>" in output, "srun would take the colon for the start of another program"
    assert "only a job from sbatch" in output and "launch 2" not in output


def test_launch_refuses_to_be_started_by_srun(cluster, tmp_path):
    output = cluster.run("srun", "-n2", jobs.HPCSHARD, "launch", "true", cwd=tmp_path, check=False)
    assert "Run it once, without srun" in output


@pytest.mark.mpi
def test_the_plugin_fits_the_mpi_and_doctor_finds_a_local_folder(submit):
    doctor = (jobs.HPCSHARD, "doctor", "/dev/shm/run")  # Each node has its own.
    job = submit("--nodes=2 --nodelist=n1,n2", "elastic", "--", *doctor)
    output = job.ends_as("FAILED", requeues=0, status=1)
    assert "launch 2" not in output
    assert f"--mpi={'pmix' if launcher.is_open_mpi() else 'pmi2'}" in output
    assert "2 ranks on 2 nodes" in output and "is right" in output
    assert "on 'n2', /dev/shm/run is not shared" in output


def test_doctor_names_the_plugin_when_srun_has_the_wrong_one(cluster):
    output = cluster.run("srun", "-N2", "--mpi=none", jobs.HPCSHARD, "doctor", check=False)
    assert output.count("world of one") == 1 and "srun --mpi=pmi" in output


def test_a_run_stops_before_a_real_time_limit_and_comes_back(slow_jobs, tmp_path):
    job = slow_jobs[0]
    output = job.ends_as("COMPLETED", requeues=None, status=0)
    assert int(job.facts()["Restarts"]) >= 1
    assert "stopped: the allocation's time limit is near" in output
    assert "DUE TO TIME LIMIT" not in output
    assert job.digest() == jobs.uninterrupted(tmp_path, 130, *jobs.TOY[1:])


def test_a_job_that_is_killed_at_its_time_limit_is_requeued(slow_jobs):
    output = slow_jobs[1].ends_as("COMPLETED", requeues=1, status=0)
    assert "DUE TO TIME LIMIT" in output and "the time limit has passed" in output


def test_a_job_that_is_always_warned_before_it_saves_leaves_the_queue(slow_jobs):
    output = slow_jobs[2].ends_as("FAILED", requeues=2, status=1)
    assert "stopped 3 times without a new checkpoint" in output


@pytest.mark.mpi
@pytest.mark.parametrize(("options", "requeues"), [((), 0), (("--np=3", "--"), 1)])
def test_a_node_that_flips_a_bit_is_dropped(submit, tmp_path, capsys, options, requeues):
    """A job that cannot do with fewer ranks comes back through the queue, on other nodes."""
    script = "-m", "support.audited"
    job = submit("--nodes=3", "elastic", *options, sys.executable, *script, "--faulty=n2")
    expected = jobs.uninterrupted(tmp_path, 20, *script)
    output = job.ends_as("COMPLETED", requeues=requeues, status=0)
    assert "rank 1 on n2 is at fault" in output and "resuming" in output
    assert job.digest() == expected
    assert job.sizes() == ([3] if requeues else [3, 2])
    assert main(["status", str(tmp_path / "run"), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["audits_passed"], facts["hosts_set_aside"]) == (2, ["n2"])


@pytest.mark.mpi
@pytest.mark.parametrize("allocation", ["salloc --nodes=2 --ntasks-per-node=1", "srun --ntasks=1"])
def test_check_runs_inside_an_allocation_of_fewer_tasks(cluster, tmp_path, allocation):
    command = jobs.HPCSHARD, "check", "--steps=2", sys.executable, "-m", "support.flawed"
    assert "PASSED" in cluster.run(*allocation.split(), *command, cwd=tmp_path)
    assert not list(tmp_path.iterdir())

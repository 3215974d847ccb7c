import json
from dataclasses import replace
from functools import partial

import pytest

from hpcshard.cli import doctor as findings
from hpcshard.comm.cuda_aware import Awareness
from hpcshard.comm.diagnostics import GpuTrial, RankFacts, Trial
from hpcshard.device.binding import Binding
from support import gpu, jobs, launcher

HEALTHY = [
    RankFacts(
        host,
        "MPICH 5.0.2",
        frozenset({2 * local, 2 * local + 1}),
        2,
        Awareness(True, "it says so"),
        Binding(local, 2, "H100", f"bus{local}"),
    )
    for host in "ab"
    for local in range(2)
]
gpus = partial(findings.gpu_binding, expects_gpus=False)
CHECKS = (
    findings.same_library,
    findings.ranks_per_node,
    findings.threads,
    findings.cuda_aware_mpi,
    gpus,
)


def test_a_healthy_job_has_nothing_to_fix():
    assert [(check(HEALTHY).level, check(HEALTHY).fix) for check in CHECKS] == [("ok", None)] * 5


@pytest.mark.parametrize(
    ("check", "last_rank", "level", "message"),
    [
        (findings.same_library, {"library": "MPICH 4.0"}, "error", "MPICH 4.0 on b"),
        (findings.ranks_per_node, {"host": "a"}, "warning", "from 1 to 3"),
        (findings.threads, {"threads": 8}, "warning", "10 threads share 4 CPUs on b"),
        (findings.threads, {"threads": 1}, "warning", "the bits depend"),
        (findings.threads, {"host": "c", "cpus": frozenset({0})}, "warning", "share 1 CPU on c"),
        (findings.cuda_aware_mpi, {"awareness": Awareness(False, "off")}, "warning", "memory: off"),
        (gpus, {"gpu": "no driver. Install one"}, "error", "rank 3 on b: no driver"),
        (gpus, {"gpu": Binding(0, 2, "H100", "bus0")}, "warning", "2 ranks share GPU bus0 on b"),
        (gpus, {"gpu": Binding(1, 8, "H100", "bus1")}, "warning", "8 GPUs for 2 ranks"),
        (gpus, {"gpu": Binding(1, 2, "H100", "bus1", {8})}, "warning", "no CPU near its GPU"),
        (gpus, {"gpu": Binding(1, 2, "A100", "bus1")}, "warning", "the GPUs differ"),
    ],
)
def test_each_fault_comes_with_its_fix(check, last_rank, level, message):
    finding = check([*HEALTHY[:-1], replace(HEALTHY[-1], **last_rank)])
    assert finding.level == level and message in finding.message and finding.fix


def test_faults_of_binding():
    pinned = [
        replace(HEALTHY[0], cpus=frozenset({0})),
        replace(HEALTHY[1], cpus=frozenset(range(8))),
    ]
    assert "rank 0 has 2 threads, but is bound to 1 CPU" in findings.threads(pinned).message
    isolated = [replace(facts, gpu=replace(facts.gpu, visible=1)) for facts in HEALTHY]
    assert "CUDA IPC" in gpus(isolated).message


def test_no_gpu_is_a_fault_only_if_the_job_asked_for_one():
    ranks = [replace(facts, gpu="no driver. Install one") for facts in HEALTHY]
    assert gpus(ranks).level == "ok"
    assert gpus(ranks, expects_gpus=True).level == "error"


def test_a_wrong_or_slow_sum_is_flagged():
    trials = [Trial(True, 0.001, 1e-6), Trial(True, 1.0, 1e-6), Trial(False, 0.001, 1e-6)]
    assert [findings.collective(trial, 4).level for trial in trials] == ["ok", "warning", "error"]


@pytest.mark.parametrize(
    ("is_correct", "within", "between", "level", "message"),
    [
        (True, (200, 5), (11, 10), "ok", "200 GB/s direct and 5 GB/s staged; between nodes, 11"),
        (True, (0.5, 5), (11, 10), "warning", "through the host within a node"),
        (True, (6, 5), (), "warning", "through the host within a node"),
        (True, (), (2, 10), "warning", "through the host between nodes"),
        (True, (), (), "ok", "no link to measure; a copy on the GPU moves 1400 GB/s"),
        (False, (200, 5), (), "error", "arrived damaged"),
    ],
)
def test_gpu_messages_are_judged_against_staged_ones(is_correct, within, between, level, message):
    def by_path(rates):
        return {path: 1e9 * rate for path, rate in zip(("direct", "staged"), rates, strict=False)}

    finding = findings.gpu_messages(GpuTrial(is_correct, 1.4e12, by_path(within), by_path(between)))
    assert finding.level == level and message in finding.message
    assert bool(finding.fix) == (level != "ok")


def test_asking_for_cuda_without_a_gpu_is_an_error(mpiexec):
    status, found = examine(mpiexec, 2, "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert (status, found["GPU binding"]["level"]) == (1, "error")


def examine(mpiexec, count, *arguments, **options):
    done = mpiexec(count, jobs.HPCSHARD, "doctor", "--json", *arguments, check=False, **options)
    assert done.stdout, done.stderr
    return done.returncode, {it["check"]: it for it in json.loads(done.stdout)["findings"]}


def test_under_a_launcher(mpiexec, tmp_path):
    status, found = examine(mpiexec, 2, tmp_path / "runs/new")
    assert status == 0
    assert found["ranks per node"]["message"] == "2 ranks on 1 node, 2 on each"
    assert "GB/s" in found["collective"]["message"]
    assert found["run folder"]["level"] == "ok" and not list(tmp_path.iterdir())


def test_a_failing_doctor_is_not_relaunched_but_what_follows_a_healthy_one_is(launch):
    job = launch("--np=2", "--", jobs.HPCSHARD, "doctor", "/dev/null/run")
    assert "`hpcshard doctor` failed" in job.ends_with(1) and job.launches() == 1
    script = '[ -e examined ] || { "$0" doctor && touch examined; exit 9; }'
    job = launch("sh", "-c", script, jobs.HPCSHARD)
    job.ends_with(0)
    assert job.launches() == 2


def test_with_gpus(mpiexec):
    status, found = examine(mpiexec, 2, env=gpu.environment() | {"HPCSHARD_CUDA_AWARE": "0"})
    assert status == 0
    assert "CPU only" not in found["GPU binding"]["message"]
    assert "through host memory" in found["CUDA-aware MPI"]["message"]


def test_alone_with_a_foreign_mpiexec_and_a_bad_folder(mpiexec, tmp_path):
    foreign = tmp_path / "mpiexec"
    foreign.write_text(f"#!/bin/sh\necho {'HYDRA' if launcher.is_open_mpi() else 'Open MPI'}\n")
    foreign.chmod(0o755)
    status, found = examine(mpiexec, None, foreign / "run", env={"PATH": str(tmp_path)})
    assert status == 1
    assert "belongs to another MPI" in found["launcher"]["message"]
    assert "not writable" in found["run folder"]["message"]
    assert all(it["fix"] for it in found.values() if it["level"] != "ok")


@pytest.mark.parametrize(
    ("env", "check"),
    [({"MPI4PY_LIBMPI": "/no/libmpi.so"}, "library"), ({"OMPI_COMM_WORLD_SIZE": "2"}, "launcher")],
)
def test_an_mpi_that_cannot_form_a_job(mpiexec, env, check):
    status, found = examine(mpiexec, None, env=env)
    assert (status, list(found)) == (1, [check])
    assert found[check]["level"] == "error" and found[check]["fix"]

"""The supervisor's decisions, with commands that start in no time."""

import json
import os
import re
import signal
import sys
from unittest import mock

import psutil
import pytest

import hpcshard as hs
from hpcshard.cli.main import main
from hpcshard.core.records import Mailbox
from hpcshard.launch.attempt import Attempt, LauncherProcess
from hpcshard.launch.state import RestartState
from support import jobs, launcher, toy_job

# Reports a checkpoint at the step that its first argument gives for this launch, and fails.
SAVER = """
import os, pathlib, sys
from hpcshard.core.records import Mailbox, Status
folder = pathlib.Path(os.environ["HPCSHARD_MAILBOX"])
Mailbox(folder).post(Status("running", "run", 0, int(sys.argv[1].split()[int(folder.name) - 1])))
sys.exit(f"fault {folder.name}")
"""
NO_PAUSES = {"state._LONGEST_PAUSE_SECONDS": 0.01}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--np 4:2 -- true", "--np must be"),
        ("--np 3 --multiple-of 2 -- true", "no multiple of 2"),
        ("--multiple-of 0 -- true", "--multiple-of must be"),
        ("--threads 0 -- true", "--threads must be"),
        ("--max-restarts -1 -- true", "--max-restarts must be"),
        ("--hang-timeout nan -- true", "--hang-timeout must be"),
        ("--np 2 --ranks-per-node 1 -- true", "too few for 2 ranks"),
        ("--ranks-per-node gpu -- true", "needs a Slurm allocation"),
        ("--np 2", "no command"),
        ("--np 2 --", "no command"),
        ("-- no-such-program", "'no-such-program' is not found"),
        ("-- hosts", "Put its interpreter first"),
        ("--launcher no-such-launcher -- true", "'no-such-launcher' is not on the PATH"),
        ("--launcher ' -- true", "--launcher must be"),
        ("--hostfile none -- true", "cannot read --hostfile none"),
        ("--hostfile hosts --settle 0 -- true", "hosts, line 1"),
        ("--launcher true --state-dir hosts/x -- true", "--state-dir"),
    ],
)
def test_bad_input_is_refused_before_any_launch(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    (tmp_path / "hosts").write_text("localhost slo")
    assert main(["launch", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [tmp_path / "hosts"]


def test_the_command_starts_without_numpy_or_mpi():
    script = "import sys, hpcshard.cli.launch; print({'numpy', 'mpi4py'} & set(sys.modules))"
    assert launcher.run(None, "-c", script).stdout == "set()\n"


def test_arguments_reach_every_rank_unchanged(launch, tmp_path):
    words = [
        "a b",
        "'",
        '"x"',
        "$HOME",
        "`id`",
        ":",
        "",
        "--",
        "-n",
        "--mca",
        "%20+",
        "é\n",
        "\udcff",
    ]
    script = "import json, os, sys; json.dump(sys.argv[1:], open(f'seen-{os.getpid()}', 'w'))"
    launch("--np=3", "--", sys.executable, "-c", script, *words).ends_with(0)
    assert [json.loads(path.read_text()) for path in tmp_path.glob("seen-*")] == [words] * 3


def test_a_commands_options_are_its_own_even_without_the_two_dashes(launch):
    assert "\nwidth --h 512 --np 0\n" in launch("echo", "width", "--h", 512, "--np", 0).ends_with(0)


def test_the_working_folder_may_have_any_name(mpiexec, tmp_path):
    folder = tmp_path / "lr=1,seed=2 [new]"
    folder.mkdir()
    assert mpiexec(None, jobs.HPCSHARD, "launch", "echo", "here", cwd=folder).stdout == "here\n"


@pytest.mark.parametrize(
    ("options", "given", "threads"), [([], "", "1"), ([], "3,1", "3"), (["--threads=2"], "3", "2")]
)
def test_threads(launch, options, given, threads):
    script = 'echo "got $OMP_NUM_THREADS $OPENBLAS_NUM_THREADS $MKL_NUM_THREADS"'
    env = {"OMP_NUM_THREADS": given, "OPENBLAS_NUM_THREADS": ""}
    output = launch(*options, "--", "sh", "-c", script, env=env).ends_with(0)
    assert f"got {threads} {threads} {threads}" in output


def test_failures_without_progress_end_with_the_original_error(launch):
    script = 'n=${HPCSHARD_MAILBOX##*/}; echo "fault $n" >&2; exit $((n + 10))'
    job = launch("sh", "-c", script, constants=NO_PAUSES)
    verdict = job.ends_with(11).partition("giving up")[2]
    assert job.launches() == 3
    assert "fault 1" in verdict and "fault 3" not in verdict


def test_progress_earns_more_restarts_up_to_the_limit(launch):
    job = launch("--max-restarts=4", "--", sys.executable, "-c", SAVER, "1 2 3 4 5 6")
    assert "--max-restarts 4 is used up" in job.ends_with(1)
    assert job.launches() == 5


def test_saving_the_same_step_again_is_no_progress(launch):
    job = launch(sys.executable, "-c", SAVER, "7 7 7 7 7", constants=NO_PAUSES)
    assert "no new checkpoint" in job.ends_with(1)
    assert job.launches() == 3


def test_pauses_double_up_to_a_minute_while_there_is_no_progress():
    pauses = [RestartState(1, restarts=restarts, stalls=2).pause for restarts in (2, 3, 4, 9, 5000)]
    assert pauses == [2, 4, 8, 60, 60]
    assert RestartState(1, restarts=9, stalls=1).pause == 0


def test_a_missing_script_is_not_retried(launch):
    job = launch(sys.executable, "no-such-script.py")
    assert "can't open file" in job.ends_with(2)
    assert job.launches() == 1


def test_a_command_that_has_run_before_is_retried_when_it_goes_missing(launch):
    script = '[ ! -e ran ] || exit 127; touch ran; exec "$@"'
    job = launch("sh", "-c", script, "sh", sys.executable, "-c", SAVER, "1", constants=NO_PAUSES)
    assert "fault 1" in job.ends_with(1).partition("giving up")[2]
    assert job.launches() == 3


def test_a_run_that_was_cut_off_has_not_finished_whatever_its_wrapper_returns(launch):
    job = launch(
        "sh", "-c", '"$@" | cat', "sh", sys.executable, "-c", SAVER, "0 0 0", constants=NO_PAUSES
    )
    assert "its Run was cut off" in job.ends_with(1)
    assert job.launches() == 3


def test_a_run_that_the_script_left_by_an_exception_was_not_cut_off(ranks, tmp_path):
    def leave():
        variables = mock.patch.dict(os.environ, HPCSHARD_MAILBOX=str(tmp_path))
        with variables, pytest.raises(KeyError), hs.Run(tmp_path / "run", toy_job.build()[1]):
            raise KeyError

    ranks(1, leave)
    process = LauncherProcess(["/bin/true"], {})
    attempt = Attempt(process, Mailbox(tmp_path), mock.Mock(received=[]), grace=600)
    outcome = attempt.watch(lambda: None, print)
    assert outcome.status and outcome.is_finished


def test_planned_stops_are_free_but_cannot_loop(launch):
    job = launch("--max-restarts=0", "--", "sh", "-c", "exit 75")
    assert "stopped 3 times without a new checkpoint" in job.ends_with(1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_stop_by_the_user_is_final_and_leaves_no_process(launch, number):
    job = launch("--np=2", "--", "sh", "-c", "echo asleep; exec sleep 600")
    job.says("\nasleep")
    job.process.send_signal(number)
    job.ends_with(128 + number)
    assert job.launches() == 1


def test_what_a_rank_leaves_behind_is_ended(launch):
    script = "from subprocess import *; Popen(['sleep', '600'], stdout=DEVNULL, stderr=DEVNULL, "
    launch(sys.executable, "-c", script + "start_new_session=True)").ends_with(0)


def test_usr1_reaches_a_command_with_its_own_handler(launch):
    script = "trap 'echo caught; exit 75' USR1; echo ready; while :; do sleep 0.1; done"
    job = launch("sh", "-c", script)
    job.says("\nready")
    job.process.send_signal(signal.SIGUSR1)
    assert "\ncaught" in job.ends_with(75)


def test_a_job_that_will_not_stop_is_ended_after_its_grace(launch):
    job = launch("--grace=0.5", "--", "sh", "-c", "trap '' USR1; echo deaf; exec sleep 600")
    job.says("\ndeaf")
    job.process.send_signal(signal.SIGUSR1)
    assert "within --grace 0.5 s" in job.ends_with(75)


def test_ranks_do_not_outlive_a_killed_supervisor(launch):
    job = launch("--np=2", "--", "sh", "-c", "echo asleep; exec sleep 600")
    job.says("\nasleep")
    assert psutil.Process(job.process.pid).num_threads() == 1  # Each would send its own TERM.
    job.process.kill()
    job.until(lambda: not job.processes())


def test_a_launcher_that_speaks_to_a_killed_supervisor_still_cleans_up(launch, tmp_path):
    launcher = tmp_path / "talkative"
    launcher.write_text(
        '#!/bin/sh\n[ "$1" = --version ] && exit\n'
        "trap 'sleep 0.2; echo ending >&2; touch cleaned; exit' TERM\n"
        "echo asleep; while :; do sleep 0.05; done\n"
    )
    launcher.chmod(0o755)
    job = launch("--np=2", f"--launcher={launcher}", "--", "true")
    job.says("\nasleep")
    job.process.kill()
    job.until(lambda: not job.processes())
    assert (tmp_path / "cleaned").exists()


def test_too_few_hosts_hold_the_job_until_there_are_enough(launch, tmp_path):
    hosts = tmp_path / "hosts"
    hosts.write_text("localhost\n")
    job = launch("--hostfile=hosts", "--settle=0.3", "--np=2:9", "--multiple-of=2", "--", "true")
    job.says("Holding for up to")
    hosts.write_text("localhost slots=5\n")
    assert "launch 1: 4 ranks" in job.ends_with(0)


def test_a_hold_has_a_timeout(launch, tmp_path):
    (tmp_path / "hosts").write_text("# all hosts are away\n")
    job = launch("--hostfile=hosts", "--settle=0", "--hold=0.3", "--", "true")
    assert "too few hosts" in job.ends_with(75)
    assert job.launches() == 0


def test_a_dead_host_is_left_out_of_the_relaunch(launch, tmp_path):
    ssh = tmp_path / "ssh"
    ssh.write_text("#!/bin/sh\necho no route to host >&2\nexit 255\n")
    ssh.chmod(0o755)
    names = ("HYDRA_LAUNCHER_EXEC", "PRTE_MCA_plm_ssh_agent", "OMPI_MCA_plm_rsh_agent")
    env = dict.fromkeys(names, str(ssh)) | {"HYDRA_LAUNCHER": "ssh"}
    (tmp_path / "hosts").write_text("localhost:2\n127.0.0.9\n")
    output = launch("--hostfile=hosts", "--settle=0", "--", "true", env=env).ends_with(0)
    assert re.findall(r"launch \d: (\d) ranks", output) == ["3", "2"]
    assert "lost 127.0.0.9" in output

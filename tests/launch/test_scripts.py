import subprocess

from support import jobs, launcher

MPIRUN = launcher.EXAMPLES / "mpirun.sh"


def test_shell_scripts_pass_shellcheck():
    scripts = [*launcher.ROOT.glob("slurm/*"), launcher.ROOT / ".ci/run", MPIRUN]
    scripts.append(launcher.ROOT / "tests/sites/fetch-slurm-24")
    done = subprocess.run(["shellcheck", *scripts], env=launcher.environment(), capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


def test_the_mpirun_example_ends_with_the_digest_of_one_rank(tmp_path):
    done = subprocess.run(
        [MPIRUN],
        cwd=tmp_path,
        env=launcher.environment(),
        capture_output=True,
        text=True,
        timeout=250,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1] == jobs.uninterrupted(tmp_path, 30, jobs.GPT)

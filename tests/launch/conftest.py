import pytest

from support import jobs


@pytest.fixture
def launch(tmp_path, mpiexec):
    """Starts `hpcshard launch ARGUMENTS` in tmp_path. Nothing may outlive a supervisor."""
    started = []

    def start(*arguments, **options):
        started.append(jobs.Supervised(tmp_path, arguments, **options))
        return started[-1]

    yield start
    for job in started:
        job.close()

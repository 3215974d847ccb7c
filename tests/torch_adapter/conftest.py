import pytest

from support.shared_job import SharedJob


@pytest.fixture(scope="session")
def ranks():
    """As everywhere else, but on one job, since importing torch takes each rank seconds."""
    job = SharedJob(torch=True)
    yield job
    job.finish()

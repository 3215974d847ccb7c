"""The template and the supervisor, on a real Grid Engine with two hosts."""

import pytest

from support import grid_engine, jobs
from support.optional import skip_unless_required

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def cell():
    if obstacle := grid_engine.obstacle():
        skip_unless_required("REQUIRE_GRID_ENGINE", f"no real Grid Engine: {obstacle}")
    cell = grid_engine.Cell()
    try:
        cell.wait_until_ready()
        yield cell
    finally:
        cell.stop()


class BatchJob(jobs.RunWatcher):
    """The cell's only job, under whichever id."""

    def __init__(self, cell, folder, seconds):
        super().__init__(folder, folder / "log")
        self._cell = cell
        folder.mkdir()
        (folder / "job.sh").write_text(cell.run(jobs.HPCSHARD, "template", "grid-engine"))
        command = jobs.open_ended(folder, *jobs.TOY, "--pause=0.05")
        options = ("-o", "log", "-pe", "mpi", "2-3", "-l", f"h_rt={seconds}")
        cell.run("qsub", *options, "job.sh", *command, cwd=folder)

    def states(self):
        """By id."""
        rows = map(str.split, self._cell.run("qstat").splitlines()[2:])
        return {row[0]: row[4] for row in rows}

    def waits_until(self, condition):
        jobs.wait_for(
            lambda: condition({*self.states().values()}),
            timeout=300,
            pause=0.3,
            explain=self.output,
        )

    def starts_on(self, queue):
        """It cannot start again until the next call."""
        self._cell.run("qmod", "-e", queue)
        self.waits_until(lambda states: not states & {"qw", "Rq"})
        self._cell.run("qmod", "-d", "all.q")

    def waiting_id(self):
        """Once it has stopped running. None if it has not come back."""
        self.waits_until(lambda states: states <= {"qw", "Rq"})
        return next(iter(self.states()), None)


def test_a_job_uses_its_slots_saves_in_time_and_goes_on_at_another_size(cell, tmp_path):
    for seconds in (16, 60, 200):  # A stalled machine may not even start the job in the first.
        job = BatchJob(cell, tmp_path / str(seconds), seconds)
        job.starts_on("all.q")
        if (copy := job.waiting_id()) and job.metrics():
            break
        if copy:
            cell.run("qdel", copy)
    assert "launch 1: 3 ranks on 2 hosts" in job.output()
    assert "(the allocation's time limit is near)" in job.output()
    assert f"it goes on as job {copy}" in job.output()

    first_steps = len(job.metrics())
    cell.run("qalter", "-l", "h_rt=600", copy)
    job.starts_on("all.q@g2")
    job.trains_on(2)
    cell.run("kill", "-USR1", (job.folder / "pid-1").read_text())
    assert job.waiting_id() == copy, job.output()  # From one host, it keeps its id.

    steps = len(job.metrics()) + 3
    jobs.set_steps(job.folder, steps)
    job.starts_on("all.q@g1")
    assert job.waiting_id() is None
    assert "launch 3: 2 ranks on 1 host" in job.output()
    assert [row["ranks"] for row in job.metrics()] == [3] * first_steps + [2] * (
        steps - first_steps
    )
    assert job.digest() == jobs.uninterrupted(tmp_path, steps, *jobs.TOY[1:])
    assert not list(job.folder.glob(".hpcshard-launch-*"))

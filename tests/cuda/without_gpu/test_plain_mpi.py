"""An MPI that is not CUDA-aware is found out, and never gets GPU memory, which would crash it."""

import pytest

from support import launcher
from support.mock_cuda import job


@pytest.mark.usefixtures("mpiexec")  # Which skips where the mock cannot run.
def test_training_is_staged_and_gives_the_cpus_bits():
    script = """if True:
        from support import gains
        for stages in (None, 3):
            trainers = [gains.Trainer(device, "bfloat16", stages) for device in ("cuda", "cpu")]
            for trainer in trainers:
                trainer.step(0)
            assert len({trainer.opt.digest() for trainer in trainers}) == 1
    """
    done = launcher.run(3, "-c", script, env=job.driver_environment())
    assert done.stderr.count("staged through host memory") == 1
    assert "MPIX_Query_cuda_support returns 0" in done.stderr

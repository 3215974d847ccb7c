"""Whether messages go through Open MPI's UCX layer is read from the real MPI."""

import pytest

from support import launcher


@pytest.mark.mpi
@pytest.mark.parametrize("layer", ["ob1", "ucx"])
def test_whether_open_mpi_sends_through_ucx(layer):
    script = "from hpcshard.comm import cuda_aware as a; m = a.loaded_mpi(); "
    script += "print(m.uses_ucx, *m.loaded)"
    forced = {"OMPI_MCA_pml_ucx_tls": "any", "OMPI_MCA_pml_ucx_devices": "any", "UCX_TLS": "self"}
    job = launcher.run(1, "-c", script, env={"OMPI_MCA_pml": layer, **forced})
    uses_ucx, *loaded = job.stdout.split()
    assert uses_ucx == str(layer == "ucx" and launcher.is_open_mpi())
    assert "libmpi" in loaded

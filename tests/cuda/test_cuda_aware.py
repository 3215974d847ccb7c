"""CUDA-awareness is found as each MPI documents it, and doubt means no."""

import os
from unittest import mock

import numpy as np
import pytest

import hpcshard as hs
from hpcshard.comm import cuda_aware, transport
from hpcshard.comm.cuda_aware import Library, judge
from hpcshard.comm.mesh import comms_of
from support import gpu


def library(vendor, version, *, banner="", query=None, gtl=False):
    return Library(vendor, version, banner, query, False, {"libmpi_gtl_cuda"} if gtl else set())


def over_ucx(*loaded):
    return Library("Open MPI", (5, 0, 3), "", True, True, {"libuct", *loaded})


CRAY = "MPI VERSION    : CRAY MPICH version 8.1.28.29 (ANL base 3.4a2)"
INTEL = {"I_MPI_OFFLOAD": "1", "I_MPI_OFFLOAD_MODE": "cuda"}
CASES = [
    (library("Open MPI", (5, 0, 3), query=True), {}, True, "returns 1"),
    (library("Open MPI", (5, 0, 3), query=False), {}, False, "returns 0"),
    (library("Open MPI", (4, 1, 6), query=True), {}, False, "OMPI_MCA_opal_cuda_support=true"),
    (library("Open MPI", (4, 1, 6), query=True), {"OMPI_MCA_opal_cuda_support": "True"}, True, ""),
    (library("Open MPI", (4, 1, 6), query=False), {"OMPI_MCA_opal_cuda_support": "1"}, False, ""),
    (library("MPICH", (4, 2, 0), query=True), {}, True, "returns 1"),
    (library("MPICH", (3, 3, 2)), {"MPICH_GPU_SUPPORT_ENABLED": "1"}, False, "has no MPIX"),
    (library("MPICH", (3, 4), banner=CRAY, gtl=True), {}, False, "MPICH_GPU_SUPPORT_ENABLED=1"),
    (library("MPICH", (3, 4), banner=CRAY), {"MPICH_GPU_SUPPORT_ENABLED": "1"}, False, "gtl_cuda"),
    (library("MPICH", (3, 4), banner=CRAY, gtl=True), {"MPICH_GPU_SUPPORT_ENABLED": "1"}, True, ""),
    (library("Intel MPI", (2021, 13, 0)), {}, False, "I_MPI_OFFLOAD=1"),
    (library("Intel MPI", (2021, 13, 0)), {"I_MPI_OFFLOAD": "1"}, False, "I_MPI_OFFLOAD_MODE=cuda"),
    (library("Intel MPI", (2021, 11, 0)), INTEL, False, "has no MPIX"),
    (library("Intel MPI", (2021, 13, 0), query=False), INTEL, False, "returns 0"),
    (library("Intel MPI", (2021, 13, 0), query=True), INTEL, True, "returns 1"),
    (over_ucx(), {}, False, "a UCX without libuct_cuda"),
    (over_ucx("libuct_cuda"), {}, True, "returns 1"),
    (over_ucx("libuct_cuda"), {"UCX_TLS": "rc,sm,cuda_ipc"}, False, "UCX_TLS"),
    (over_ucx("libuct_cuda"), {"UCX_TLS": "^cuda"}, False, "UCX_TLS"),
    (over_ucx("libuct_cuda"), {"UCX_TLS": "rc,cuda_copy"}, True, "returns 1"),
    (over_ucx("libuct_cuda"), {"UCX_TLS": "^tcp,cuda_ipc"}, True, "returns 1"),
    (over_ucx("libuct_cuda"), {"UCX_TLS": "all"}, True, "returns 1"),
    (library("MVAPICH", (2, 3, 7), query=True), {"MV2_USE_CUDA": "true"}, False, "MV2_USE_CUDA=1"),
    (library("MVAPICH", (2, 3, 7), query=True), {}, False, "MV2_USE_CUDA=1"),
    (library("MVAPICH", (2, 3, 7), query=True), {"MV2_USE_CUDA": "1"}, True, "returns 1"),
    (library("MVAPICH", (2, 3, 1)), {"MV2_USE_CUDA": "1"}, False, "has no MPIX"),
    (library("MVAPICH", (2, 3), banner="--enable-cuda"), {"MV2_USE_CUDA": "1"}, True, "built"),
    (library("MVAPICH", (4, 0, 0), query=True), {"MV2_USE_CUDA": "1"}, False, "MVP_ENABLE_GPU=1"),
    (library("MVAPICH", (4, 0, 0), query=True), {"MVP_ENABLE_GPU": "1"}, True, "returns 1"),
    (library("unknown", (0, 0, 0)), {"HPCSHARD_CUDA_AWARE": " Yes\r"}, True, "HPCSHARD_CUDA_AWARE"),
    (library("MPICH", (4, 2, 0), query=True), {"HPCSHARD_CUDA_AWARE": "0"}, False, "is 0"),
    (library("MPICH", (4, 2, 0), query=True), {"HPCSHARD_CUDA_AWARE": ""}, True, "returns 1"),
]


@pytest.mark.parametrize(("found", "environ", "aware", "reason"), CASES)
def test_each_mpi(found, environ, aware, reason):
    verdict = judge(found, environ)
    assert verdict.aware is aware
    assert reason in verdict.reason


def test_the_loaded_mpi_is_asked(ranks):
    def ask():
        with mock.patch.dict(os.environ, HPCSHARD_CUDA_AWARE=""):
            return cuda_aware.cuda_awareness().reason

    (reason,) = ranks(1, ask)
    assert "MPIX_Query_cuda_support returns" in reason or gpu.ON_HARDWARE


def test_one_rank_in_doubt_makes_all_stage_and_say_so_once(ranks):
    def agree():
        mesh = hs.Mesh(device="cuda")
        comms = comms_of(mesh)
        transport._warn_once.cache_clear()
        with mock.patch.object(transport, "log") as log:
            with mock.patch.dict(os.environ, HPCSHARD_CUDA_AWARE="10"[mesh.rank]):
                links = [transport.transport_for(comms.device, comms.world) for _ in range(2)]
            with (
                mock.patch.dict(os.environ, HPCSHARD_CUDA_AWARE=["1", "maybe"][mesh.rank]),
                pytest.raises(hs.HpcshardError, match="must be 0 or 1, not 'maybe'"),
            ):
                hs.ShardedOptimizer({"w": np.ones(1)}, hs.SGD(), mesh)
        assert all(link.path == "staged" for link in links)
        return [call.args[1] for call in log.warning.call_args_list]

    (warning,), others = ranks(2, agree)
    assert "since on rank 1, HPCSHARD_CUDA_AWARE is 0. " in warning and not others

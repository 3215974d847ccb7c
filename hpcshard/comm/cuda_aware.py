"""Finds out whether MPI takes GPU memory. A wrong yes is a segfault, so doubt means no."""

import ctypes
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from hpcshard.comm.consensus import Group
from hpcshard.comm.runtime import gpu_at_start, mpi
from hpcshard.core.errors import HpcshardError
from hpcshard.device.binding import current_gpu

OVERRIDE = "HPCSHARD_CUDA_AWARE"
_QUERY = "MPIX_Query_cuda_support"
_CRAY_GTL = "libmpi_gtl_cuda"
_UCX_CUDA = "libuct_cuda"
_OPEN_MPI_IPC = "mca_btl_smcuda"  # Unloaded at start-up if there is no CUDA context.
_COMPONENT_HEAD_BYTES = 148  # Open MPI's mca_base_component_t, up to the end of its name.
_YES, _NO = ("1", "true", "yes", "on", "enable"), ("0", "false", "no", "off", "disable")
_START_CUDA_FIRST = (
    'Create hpcshard.Mesh(device="cuda") before any other mesh and before anything imports '
    "mpi4py.MPI. To use `comm=`, create one without it first"
)


@dataclass(frozen=True)
class Awareness:
    aware: bool
    reason: str
    remedy: str = f"Load a CUDA-aware MPI and switch its support on. If it is, set {OVERRIDE}=1"


@dataclass(frozen=True)
class Library:
    """What the loaded MPI says of itself."""

    vendor: str
    version: tuple[int, ...]
    banner: str
    query: bool | None
    """The answer of MPIX_Query_cuda_support, if there is such a function."""
    uses_ucx: bool
    loaded: frozenset[str]
    """The shared libraries in this process, without their suffixes."""
    uses_ob1: bool = False
    started_after_cuda: bool = True


def loaded_mpi() -> Library:
    vendor, version = mpi().get_vendor()
    # A handle on mpi4py's module also finds the symbols of the MPI that it is linked to.
    symbols, banner = ctypes.CDLL(mpi().__file__), mpi().Get_library_version()
    query = getattr(symbols, _QUERY, None)
    answer = None if query is None else query() == 1
    uses_ucx, uses_ob1 = (_open_mpi_uses(layer, symbols) for layer in (b"ucx", b"ob1"))
    loaded = _loaded_libraries()
    in_time = gpu_at_start() is not None or _OPEN_MPI_IPC in loaded
    return Library(vendor, version, banner, answer, uses_ucx, loaded, uses_ob1, in_time)


def late_start() -> str | None:
    """A warning, unless this rank's GPU is known to have had its context when MPI started."""
    if gpu_at_start() not in (None, current_gpu()):
        return (
            f"MPI was started on GPU {gpu_at_start()}, but this rank now uses GPU {current_gpu()}, "
            "so its messages may pass through the host or fail. Keep each rank on one GPU: give "
            "meshes with `comm=` theirs through CUDA_VISIBLE_DEVICES"
        )
    if loaded_mpi().started_after_cuda:
        return None
    return (
        "MPI was started before hpcshard had bound the GPU. An MPI that finds no CUDA context as "
        f"it starts may pass GPU messages through the host, many times slower. {_START_CUDA_FIRST}"
    )


def cuda_awareness() -> Awareness:
    """This rank's own finding."""
    return judge(loaded_mpi(), os.environ)


def agreed_awareness(world: Group) -> Awareness:
    """Aware only if every rank is. Collective."""
    with world.failing_together():
        mine = cuda_awareness()
    doubter = world.first_rank_with(not mine.aware)
    if doubter is None:
        return mine
    rank, doubt = world.broadcast((world.job_rank, mine), doubter)
    return replace(doubt, reason=f"on rank {rank}, {doubt.reason}") if rank else doubt


def judge(library: Library, environ: Mapping[str, str]) -> Awareness:
    def setting(name: str) -> str:
        return environ.get(name, "").strip().lower()

    if override := setting(OVERRIDE):
        if override not in _YES + _NO:
            raise HpcshardError(f"{OVERRIDE} must be 0 or 1, not {environ[OVERRIDE]!r}")
        return Awareness(override in _YES, f"{OVERRIDE} is {override}")

    if "CRAY MPICH" in library.banner.upper():
        if setting("MPICH_GPU_SUPPORT_ENABLED") != "1":
            return Awareness(False, "Cray MPICH needs MPICH_GPU_SUPPORT_ENABLED=1")
        is_linked = _CRAY_GTL in library.loaded
        linked = "is linked" if is_linked else "needs mpi4py to be linked"
        return Awareness(is_linked, f"Cray MPICH {linked} to {_CRAY_GTL}")

    if library.vendor == "Intel MPI":
        # The settings prove nothing: a release without the query runs on if libcuda fails to load.
        if setting("I_MPI_OFFLOAD") not in (*_YES, "2"):
            return Awareness(False, "Intel MPI needs I_MPI_OFFLOAD=1")
        if not library.query and setting("I_MPI_OFFLOAD_MODE") != "cuda":
            return Awareness(False, "Intel MPI needs I_MPI_OFFLOAD_MODE=cuda")

    if library.vendor.startswith("MVAPICH"):
        switch = "MV2_USE_CUDA" if library.version < (3,) else "MVP_ENABLE_GPU"
        if setting(switch) != "1":  # It is read as a number, so "true" means off.
            return Awareness(False, f"MVAPICH needs {switch}=1")
        if library.query is None and "--enable-cuda" in library.banner:
            return Awareness(True, f"MVAPICH was built with CUDA, and {switch} is on")

    if library.query is None:
        return Awareness(False, f"{library.vendor} has no {_QUERY} to ask")
    if library.query and library.vendor == "Open MPI" and library.version < (5,):
        # There the function reports how the library was built, and not whether support is on.
        switches = ("OMPI_MCA_opal_cuda_support", "OMPI_MCA_mpi_cuda_support")
        if not any(setting(name) in ("1", "true", "yes") for name in switches):
            return Awareness(False, f"Open MPI before 5.0 needs {switches[0]}=true")
    has_lost_ipc = library.uses_ob1 and library.version >= (5,) and not library.started_after_cuda
    if library.query and has_lost_ipc:
        # It would take GPU memory, but stage it in small pieces, far more slowly than we do.
        reason = "MPI was started before CUDA, so that Open MPI has dropped CUDA IPC"
        return Awareness(False, reason, _START_CUDA_FIRST)
    if library.query and library.uses_ucx:
        # Open MPI answers for itself, but leaves it to UCX to tell GPU memory from the host's.
        if _UCX_CUDA not in library.loaded:
            return Awareness(False, f"Open MPI sends through a UCX without {_UCX_CUDA}")
        if not _allows_cuda(setting("UCX_TLS")):
            return Awareness(False, "UCX_TLS needs to include cuda")
    return Awareness(library.query, f"{library.vendor}'s {_QUERY} returns {int(library.query)}")


def _allows_cuda(transports: str) -> bool:
    """UCX_TLS lists the transports to use or, after a caret, those to avoid."""
    listed = {name.strip("\\ ") for name in transports.removeprefix("^").split(",")}
    is_listed = not listed.isdisjoint(("all", "cuda", "cuda_copy"))
    return not transports or is_listed != transports.startswith("^")


def _open_mpi_uses(layer: bytes, symbols: ctypes.CDLL) -> bool:
    """It chooses at start-up, and no MPI call tells what it chose."""
    chosen = getattr(symbols, "mca_pml_base_selected_component", None)
    head = b"" if chosen is None else ctypes.string_at(chosen, _COMPONENT_HEAD_BYTES)
    return b"\0%b\0" % layer in head


def _loaded_libraries() -> frozenset[str]:
    maps = Path("/proc/self/maps")
    text = maps.read_text(errors="replace") if maps.exists() else ""
    return frozenset(re.findall(r"/((?:lib|mca_)\w+)[^/\n]*$", text, re.MULTILINE))

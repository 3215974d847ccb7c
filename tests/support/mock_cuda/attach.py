"""Puts a process on the mock driver, before it loads CuPy or MPI.

Open MPI and CuPy open libcuda.so.1 by name, and get the mock because it is loaded already. The
CUDA runtime is linked into CuPy's wheel, where no library can interpose and where it would ask the
driver for undocumented tables. So each of its functions is overwritten, in this process's memory,
with a jump to the mock's.
"""

import ctypes
import importlib.machinery
import mmap
import re
import struct
import sys

from support.mock_cuda import build, library

_NEED_NO_DRIVER = ("cudaGetErrorName", "cudaGetErrorString")
_JUMP = b"\xff\x25\0\0\0\0"  # On x86-64: to the address that follows.


def attach():
    library()
    sys.meta_path.insert(0, _WhenCupyLoads())


class _WhenCupyLoads:
    """An import hook, so that scripts still decide when CuPy is imported."""

    def find_spec(self, name, path, target=None):
        if name != "cupy":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def on_the_mock(module):
            _redirect_runtime()
            _redirect_libraries()
            execute(module)
            # Left to itself, CuPy would first search the disk for NVIDIA's cuBLAS.
            importlib.import_module("cupy_backends.cuda.libs.cublas")
            importlib.import_module("support.mock_cuda.strict_cupy").install()

        spec.loader.exec_module = on_the_mock
        return spec


def _redirect_runtime():
    mock = library()
    for name, address in _functions_in("cupy_backends/cuda/api/runtime.*.so").items():
        if name.startswith("cuda") and name not in _NEED_NO_DRIVER:
            _redirect(address, getattr(mock, name, mock.mock_unsupported))


def _redirect_libraries():
    mock = library()
    ctypes.CDLL(build.cublas(lambda name: hasattr(mock, name)))
    functions = _functions_in("cupy/random/_generator_api.*.so")
    _redirect(functions["_Z21init_curand_generatorilmll"], mock.mock_seed)
    _redirect(functions["_Z20random_uniform_floatilllll"], mock.mock_uniform)
    for name in ("cudaLaunchKernel", "__cudaLaunchKernel", "__cudaPushCallConfiguration"):
        _redirect(functions[name], mock.mock_cannot_launch)


def _functions_in(pattern):
    """Loads one of CuPy's modules without running it, and finds its functions, private or not."""
    path = build.cupy_file(pattern)
    rows = re.findall(r"^(\w+) [tT] (\w+)$", build.symbols(path, "--no-sort"), re.MULTILINE)
    offsets = {name: int(offset, 16) for offset, name in rows}
    public = f"PyInit_{path.name.partition('.')[0]}"
    base = _address(ctypes.CDLL(path)[public]) - offsets[public]
    return {name: base + offset for name, offset in offsets.items()}


def _redirect(address, function):
    code = _JUMP + struct.pack("P", _address(function))
    start = address - address % mmap.PAGESIZE
    pages = ctypes.c_void_p(start), ctypes.c_size_t(address + len(code) - start)
    protect = ctypes.CDLL(None).mprotect
    assert protect(*pages, mmap.PROT_READ | mmap.PROT_WRITE) == 0
    ctypes.memmove(address, code, len(code))
    assert protect(*pages, mmap.PROT_READ | mmap.PROT_EXEC) == 0


def _address(function):
    return ctypes.cast(function, ctypes.c_void_p).value

"""What changes in CuPy itself: the compiler, and checks for mistakes that a card may let pass."""

import ctypes
import os

import cupy
import numpy as np

from support.mock_cuda import build, library

_POISON = 0xFF  # NaN in every floating-point type.


def install():
    cupy.cuda.compiler._NVRTCProgram.compile = _compile_for_the_host
    cupy.cuda.Module = _CheckedModule
    cupy.cuda.set_pinned_memory_allocator(_pinned)
    _PoisonFreedBlocks().__enter__()


def _compile_for_the_host(program, options=(), log_stream=None):
    try:
        return os.fsencode(build.kernels(program.src, options)), None
    except build.BuildError as error:
        failure = cupy.cuda.compiler.CompileException
        raise failure(str(error), program.src, program.name, options) from None


class _CheckedModule(cupy.cuda.Module):
    def get_function(self, name):
        return _CheckedFunction(self, name)


class _CheckedFunction(cupy.cuda.Function):
    """A kernel that checks its arguments' sizes, which no driver is told."""

    def __init__(self, module, name):
        super().__init__(module, name)
        sizes = (ctypes.c_uint * 64)()
        count = library().mock_parameter_sizes(ctypes.c_void_p(self.ptr), sizes)
        self._name, self._sizes = name, sizes[:count]

    def __call__(self, grid, block, args, *others, **options):
        sizes = [self._size_of(argument) for argument in args]
        assert sizes == self._sizes, f"{self._name} takes {self._sizes} bytes, not {sizes}"
        assert min(*grid, *block) > 0, "CuPy would launch one block or thread instead of none"
        super().__call__(grid, block, args, *others, **options)

    @staticmethod
    def _size_of(argument):
        if isinstance(argument, cupy.ndarray):
            assert argument.flags.c_contiguous
            assert argument.data.device_id == cupy.cuda.runtime.getDevice()
        elif isinstance(argument, np.ndarray | np.generic | int | float):
            return np.asarray(argument).nbytes
        return ctypes.sizeof(ctypes.c_void_p)


class PeakMemory(cupy.cuda.MemoryHook):
    """Within a `with`, follows how much more this thread holds of CuPy's pool than at the start."""

    held = most = 0

    def __init__(self):
        self.name = f"peak {id(self)}"  # Hooks can nest only under different names.

    def malloc_postprocess(self, mem_size, **_):
        self.held += mem_size
        self.most = max(self.most, self.held)

    def free_postprocess(self, mem_size, **_):
        self.held -= mem_size


class _PoisonFreedBlocks(cupy.cuda.MemoryHook):
    """Overwrites a freed block on the stream that it was made on, as its next owner might."""

    name = "poison"

    def __init__(self):
        self._streams, self._poison = {}, library().mock_poison

    def malloc_postprocess(self, mem_ptr, **_):
        self._streams[mem_ptr] = cupy.cuda.get_current_stream().ptr

    def free_preprocess(self, mem_ptr, mem_size, **_):
        if mem_ptr in self._streams:  # Hooks see only their own thread.
            self._poison(mem_ptr, mem_size, self._streams.pop(mem_ptr))


class _PoisonedWhenFreed(cupy.cuda.PinnedMemory):
    """A block of the pinned pool, overwritten as it goes back, whatever copies are queued."""

    def __init__(self, size):
        self._block = cupy.get_default_pinned_memory_pool().malloc(size)
        self.ptr, self.size = self._block.ptr, self._block.size()

    def __del__(self, memset=ctypes.memset, poison=_POISON):
        memset(self.ptr, poison, self.size)
        self.ptr = 0  # The pool owns it.


def _pinned(size):
    return cupy.cuda.PinnedMemoryPointer(_PoisonedWhenFreed(size), 0)

"""Compiles the mock driver, and CUDA source for the host. Ranks and runs share the results."""

import fcntl
import functools
import hashlib
import importlib.util
import re
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = HERE / "__pycache__" / "built"

_COMPILE = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
_LINK = ["-shared", "-Wl,--no-undefined"]
# Guarded jumps may not change stacks. MPI brings a libstdc++ of its own, so none is loaded.
_DRIVER = ["-O2", "-fopenmp-simd", "-fcf-protection=none", "-static-libstdc++"]
_DRIVER += ["-Wl,--exclude-libs,ALL,-soname,libcuda.so.1"]
# A misaligned access faults on a GPU, so it must here.
_KERNELS = ["-O1", "-w", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
_KERNELS += ["-ffp-contract=off", "-fno-exceptions", f"-I{HERE / 'include'}"]


class BuildError(Exception):
    pass


def cupy_file(pattern):
    """A file of the installed CuPy, which is not imported for this."""
    (path,) = Path(importlib.util.find_spec("cupy").origin).parents[1].glob(pattern)
    return path


@functools.cache
def driver():
    """The path of the mock libcuda."""
    sources = sorted((HERE / "driver").glob("*.cpp"))
    text = "".join(f'#include "{source}"\n' for source in sources)
    flags = [*_COMPILE, *_LINK, *_DRIVER]
    key = _contents("driver", "include"), flags
    return _cached("libcuda-{}.so", key, lambda path: _compile(text, [*flags, "-o", path]))


def cublas(is_mocked):
    """The path of a libcublas that CuPy can link to. What the driver lacks is "not supported"."""

    def make(path):
        listing = symbols(cupy_file("cupy_backends/cuda/libs/cublas.*.so"), "--dynamic")
        names = [name for name in re.findall(r" (cublas\w+)@", listing) if not is_mocked(name)]
        text = "".join(f'extern "C" int {name}() {{ return 15; }}\n' for name in names)
        linking = "-Wl,-soname,libcublas.so.13,--default-symver,--no-as-needed"
        _compile(text, [*_LINK, "-fPIC", linking, driver(), "-o", path])

    return _cached("libcublas-{}.so", (driver(), _cupy_version()), make)


def kernels(source, options):
    """The path of a library with the kernels in `source`, given NVRTC's options."""
    flags = [*_COMPILE, *_KERNELS, *(it for it in options if it.startswith(("-D", "-I")))]
    setting = flags, _contents("include"), _cupy_version()

    def make(path):
        exports = "".join(f"EXPORT_KERNEL({name})\n" for name in _kernel_names(source, flags))
        opening = re.match(r"(#include <.*>\n)*", source)[0]
        header = _precompiled(opening, flags, setting) if opening else "cuda_runtime.h"
        linking = [*_LINK, "-nodefaultlibs", driver(), "-lm", "-lc", "-lgcc"]
        text = source.removeprefix(opening) + f"\n{exports}"
        _compile(text, [*flags, "-include", header, *linking, "-o", path])

    return _cached("kernels-{}.so", (source, setting), make)


def symbols(path, *options):
    return subprocess.run(["nm", *options, path], capture_output=True, text=True, check=True).stdout


def _precompiled(includes, flags, setting):
    """CuPy's kernels all open with the same headers, which take most of the time."""

    def make(path):
        header = path.with_suffix("")
        header.write_text(f"#include <cuda_runtime.h>\n{includes}")
        _run([*flags, header, "-o", path])

    return _cached("opening-{}.hpp.gch", (includes, setting), make).with_suffix("")


def _kernel_names(source, flags):
    """Macros may declare kernels, so they are expanded first."""
    own = re.sub(r"^\s*#\s*include.*", "", source, flags=re.MULTILINE)
    expanded = _compile(own, ["-E", "-P", "-D__launch_bounds__(...)=", *flags])
    return re.findall(r'extern\s+"C"\s+__global__\s+void\s+(\w+)', expanded)


@functools.cache
def _contents(*folders):
    return [path.read_text() for folder in folders for path in sorted((HERE / folder).iterdir())]


@functools.cache
def _cupy_version():
    return cupy_file("cupy/_version.py").read_text()


def _cached(pattern, key, make):
    path = CACHE / pattern.format(hashlib.sha256(repr(key).encode()).hexdigest()[:20])
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # All ranks ask at once, and one compiles.
            if not path.exists():
                make(draft := path.with_suffix(".draft"))
                draft.replace(path)
    return path


def _compile(text, flags):
    return _run(["-x", "c++", "-", "-x", "none", *flags], text)


def _run(arguments, text=""):
    done = subprocess.run(["g++", "-pipe", *arguments], input=text, capture_output=True, text=True)
    if done.returncode:
        raise BuildError(f"g++ could not build this for the mock GPU:\n{done.stderr}")
    return done.stdout

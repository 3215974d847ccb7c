"""The real NVRTC compiles every kernel, and the code that it makes is what the source intends."""

import functools
import io
import re
from unittest import mock

import pytest

from hpcshard.core.dtypes import DTYPES

every_dtype = pytest.mark.parametrize("dtype", list(DTYPES))


@functools.cache
def compiled(dtype, target):
    """The binary, the PTX and the log, by way of `build`. Only what asks the driver is replaced."""
    import cupy

    from hpcshard.device import cuda_kernels

    compiler, log = cupy.cuda.compiler, io.StringIO()
    real, get_binary, ptx = compiler.compile_using_nvrtc, compiler.nvrtc.getCUBIN, []

    def with_ptx(program):
        ptx.append(compiler.nvrtc.getPTX(program).decode())
        return get_binary(program)

    def verbosely(source, options):
        return real(source, (*options, "--ptxas-options=--verbose"), log_stream=log)

    choice = f"-arch={target}", "cubin"
    with (
        mock.patch.object(compiler, "_get_arch_for_options_for_nvrtc", return_value=choice),
        mock.patch.object(compiler, "compile_using_nvrtc", verbosely),
        mock.patch.object(compiler.nvrtc, "getCUBIN", with_ptx),
        mock.patch.object(cupy.cuda, "Module") as module,
    ):
        names = list(cuda_kernels.build(dtype))
    return names, module().load.call_args.args[0], *ptx, log.getvalue()


@every_dtype
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_every_kernel_compiles_without_spills_or_warnings(dtype, target):
    names, binary, _, log = compiled(dtype, target)
    assert binary.startswith(b"\x7fELF")
    assert sorted(re.findall(rf"entry function '(\w+)' for '{target}'", log)) == sorted(names)
    assert re.findall(r"(\d+) bytes stack frame", log) == ["0"] * len(names)
    assert "warning" not in log


@every_dtype
def test_the_code_rounds_as_the_cpu_does_and_moves_16_bytes_at_a_time(dtype):
    names, _, ptx, _ = compiled(dtype, "sm_80")
    kernels = dict(re.findall(r"\.entry (\w+)\((.*?)\n}\n", ptx, re.S))
    assert sorted(kernels) == sorted(names)
    wide_access = r"[.\w]*\.(v4\.[bfu]32|v2\.[bfu]64)\s"
    for name, code in kernels.items():
        assert not re.search(r"\bfma\.|\bmad\.(rn\.)?f|\.ftz|\.approx|div\.full", code), name
        # Without a rounding mode of its own, an operation may still be fused by the assembler.
        assert not re.search(r"\b(add|sub|mul)\.f(32|64)", code), name
        assert re.search(r"\bld" + wide_access, code), name
        assert name in ("add_squares", "checksum") or re.search(r"\bst" + wide_access, code), name
        # The block's number is widened to 64 bits before anything is computed from it.
        block = "|".join(re.findall(r"mov\.[bu]32\s+(%r\d+), %ctaid\.x", code))
        uses = set(re.findall(rf"(\S+)\s+%\w+, [^;]*(?:{block})\b", code))
        assert uses and uses <= {"mul.wide.u32", "mad.wide.u32", "cvt.u64.u32"}, name

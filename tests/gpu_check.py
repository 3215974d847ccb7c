"""Runs the GPU tests and the benchmark, and writes one small file that you can send us.

It needs neither make nor a network, and uses this Python and the mpiexec on the PATH. Each part
is stopped before 8 minutes have passed, so a short allocation can take a few at a time. The results
of all calls add up in the file, which names hosts, hardware and versions.

examples:
  python tests/gpu_check.py
  python tests/gpu_check.py doctor torch bench-step
  python tests/gpu_check.py tests -- -k "not direct"

What follows `--` goes to pytest, or to benchmarks/gpu.py.
"""

import argparse
import contextlib
import fcntl
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
LIMIT_SECONDS, GRACE_SECONDS = 420, 15
MOST_FAILURES, MOST_CHARACTERS = 10, 600

TESTS = {
    "kernels": ["test_kernels.py"],
    "training": ["test_training.py", "test_gpt.py"],
    "pipeline": ["test_pipeline.py"],
    "others": ["test_*.py"],
    "torch-memory": ["torch/test_full_memory.py"],
    "torch-jobs": ["torch/test_fresh_jobs.py"],
    "torch": ["torch/test_*.py"],
}
"""Files in tests/cuda. Each belongs to the first part that matches it."""
BENCHMARKS = ["bench-update", "bench-offload", "bench-step", "bench-ddp"]
GROUPS = {"tests": [*TESTS], "bench": BENCHMARKS, "all": ["doctor", *TESTS, *BENCHMARKS]}

TEST_PACKAGES = ["pytest", "pytest_timeout", "hypothesis", "cloudpickle", "psutil"]
RECORDED_PACKAGES = re.compile(r"cupy.*|h5py|ml.dtypes|mpi4py|numba|numpy|torch|transformers")
FIND_GPU = """
import sys, hpcshard.device.binding as binding
try:
    print(binding.bind_gpu(0).name)
except binding.HpcshardError as error:
    sys.exit(f"this check needs a GPU: {error}")
"""
HPCSHARD = "import sys, hpcshard.cli.main as cli; sys.exit(cli.main())"
NO_TESTS_SELECTED = 5  # pytest's exit status.


def environment():
    from support import launcher

    # The tests' choice of transports would leave out the one for GPUs.
    found = {key: value for key, value in launcher.environment().items() if key != "OMPI_MCA_btl"}
    path = os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")]))
    ours = {"PATH": found["PATH"], "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    return found | os.environ | ours | {"HPCSHARD_TEST_GPU": "1"}


def answer(*command):
    """The lines that a program prints, or none if it fails."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        options = {"capture_output": True, "text": True, "timeout": 10, "check": True}
        return subprocess.run(command, cwd=ROOT, env=environment(), **options).stdout.splitlines()
    return []


def find_gpu():
    """Its name. In another process, so that this one takes none of its memory."""
    options = {"env": environment(), "stdout": subprocess.PIPE, "text": True, "timeout": 120}
    done = subprocess.run([sys.executable, "-c", FIND_GPU], **options)
    if done.returncode:
        sys.exit(1)
    return done.stdout.strip()


def describe_setup(gpu):
    from hpcshard.core.version import VERSION

    names = {str(found.name).lower() for found in importlib.metadata.distributions()}
    query = "--query-gpu=name,memory.total,driver_version,compute_mode"
    return {
        "gpu": gpu,
        "nvidia_smi": answer("nvidia-smi", query, "--format=csv,noheader"),
        "mpiexec": [" ".join(line.split()) for line in answer("mpiexec", "--version")[:2] if line],
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "hpcshard": " ".join([VERSION, *answer("git", "describe", "--always", "--dirty")]),
        "packages": {
            name: importlib.metadata.version(name)
            for name in sorted(filter(RECORDED_PACKAGES.fullmatch, names))
        },
    }


def run_within_limit(command, **options):
    """The exit status, or None if it had to be stopped."""
    # A shell's background jobs ignore SIGINT, and would pass that on.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    process = subprocess.Popen(
        list(map(str, command)), cwd=ROOT, env=environment(), stdin=subprocess.DEVNULL, **options
    )
    try:
        return process.wait(LIMIT_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    finally:
        if process.poll() is None:
            stop(process)


def stop(process):
    """Interrupt it, so that pytest reports what it has, and then end all that it started."""
    import psutil

    def descendants():
        with contextlib.suppress(psutil.NoSuchProcess):
            return psutil.Process(process.pid).children(recursive=True)
        return []

    started = descendants()
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    started += descendants() if process.poll() is None else []
    process.kill()
    for child in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    process.wait()


def run_keeping_errors(command, folder, **options):
    """A result that has the end of the standard error, unless the command passed."""
    with (folder / "errors").open("w+", errors="replace") as errors:
        status = run_within_limit(command, stderr=errors, **options)
        errors.seek(0)
        print(text := errors.read(), end="", file=sys.stderr, flush=True)
    return {"outcome": outcome(status)} | ({} if status == 0 else {"error": excerpt(text)})


def outcome(status):
    return {0: "passed", None: "timed out"}.get(status, "failed")


def excerpt(text):
    """Around the last exception, or else the end, and without the user's folders."""
    for folder, name in ((ROOT, "."), (Path.home(), "~")):
        text = text.replace(f"{folder}/", f"{name}/")
    exceptions = [found.start() for found in re.finditer(r"(?m)^.*(Error|Exception)\b", text)]
    start = exceptions[-1] - MOST_CHARACTERS // 2 if exceptions else len(text)
    return text[max(0, min(start, len(text) - MOST_CHARACTERS)) :][:MOST_CHARACTERS].strip()


def files_of(part):
    owners = {}
    for name, patterns in TESTS.items():
        for path in (path for one in patterns for path in sorted(ROOT.glob(f"tests/cuda/{one}"))):
            owners.setdefault(path, name)
    return [path for path, owner in owners.items() if owner == part]


def has_torch_for_cuda():
    code = "import sys, torch; sys.exit(not torch.backends.cuda.is_built())"
    with contextlib.suppress(subprocess.TimeoutExpired):
        return not subprocess.run(
            [sys.executable, "-c", code], capture_output=True, timeout=30
        ).returncode
    return True  # It is there, but slow to load. The tests will tell.


def cause_of(fault):
    """The exception alone. pytest may cut its message short, and its traceback shows arguments."""
    lines = re.findall(r"(?m)^E +(.*)", fault.text or "")
    return "\n".join(lines) or fault.get("message", "")


def run_tests(part, arguments, folder):
    if part.startswith("torch") and not has_torch_for_cuda():
        return {"outcome": "skipped", "reason": "no PyTorch with CUDA is installed"}
    results = folder / "results.xml"
    pytest = [sys.executable, "-m", "pytest", "-q", f"--junitxml={results}"]
    status = run_within_limit([*pytest, *files_of(part), *arguments])
    if status == NO_TESTS_SELECTED:
        return {"outcome": "skipped", "reason": "no test was selected"}
    counts, failures, reasons = Counter(), {}, set()
    with contextlib.suppress(OSError, ElementTree.ParseError):
        for case in ElementTree.parse(results).iterfind(".//testcase[@name]"):
            fault = next((one for one in case if one.tag in ("failure", "error")), None)
            if fault is not None:
                counts["failed"] += 1
                name = f"{case.get('classname')}::{case.get('name')}"
                if len(failures) < MOST_FAILURES:
                    failures[name] = excerpt(cause_of(fault))
            elif (skip := case.find("skipped")) is not None:
                counts["skipped"] += 1
                reasons.add(excerpt(skip.get("message", "")))
            else:
                counts["passed"] += 1
    details = {"failures": failures, "reasons_to_skip": sorted(reasons)[:MOST_FAILURES]}
    return {"outcome": outcome(status), "counts": dict(counts)} | {
        key: value for key, value in details.items() if value
    }


def run_benchmark(part, arguments, folder):
    figures, script = folder / "figures", ROOT / "benchmarks" / "gpu.py"
    options = ["--part", part.removeprefix("bench-"), "--figures", figures]
    result = run_keeping_errors([sys.executable, script, *options, *arguments], folder)
    if not figures.exists():
        return result | ({"outcome": "failed"} if result["outcome"] == "passed" else {})
    last = figures.read_text().splitlines()[-1]
    found = json.loads(last, parse_float=lambda text: round(float(text), 3))
    if "skipped" in found:
        return {"outcome": "skipped", "reason": found["skipped"]}
    return result | {"figures": found}


def run_doctor(folder):
    doctor = [sys.executable, "-c", HPCSHARD, "doctor", "--device", "cuda", "--json"]
    with (folder / "findings").open("w+", errors="replace") as output:
        result = run_keeping_errors(["mpiexec", "-n", 2, *doctor], folder, stdout=output)
        output.seek(0)
        print(text := output.read(), end="", flush=True)
    with contextlib.suppress(ValueError):  # MPI may print warnings of its own around it.
        return result | json.JSONDecoder().raw_decode(text, text.index('{\n  "findings"'))[0]
    return result | ({"outcome": "failed"} if result["outcome"] == "passed" else {})


def run_part(part, arguments):
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as name:
        try:
            if part == "doctor":
                result = run_doctor(Path(name))
            else:
                run = run_tests if part in TESTS else run_benchmark
                result = run(part, arguments, Path(name))
        except OSError as error:
            result = {"outcome": "failed", "error": excerpt(str(error))}
    result |= {"seconds": round(time.monotonic() - start), "date": time.strftime("%Y-%m-%d")}
    return result | ({"arguments": arguments} if arguments and part != "doctor" else {})


@contextlib.contextmanager
def editing(path, setup):
    """Gives the results that the file has for this setup, by part, and then writes them back."""
    with path.open("a+", encoding="utf-8") as file:
        with contextlib.suppress(OSError):  # Some parallel file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        try:
            report = json.loads(file.read() or '{"setups": []}')
            entry = next((one for one in report["setups"] if one["setup"] == setup), None)
        except (ValueError, KeyError, TypeError):
            sys.exit(f"{path} is not a report of this check. Move it, or pass another --report")
        if entry is None:
            report["setups"].append(entry := {"setup": setup, "parts": {}})
        yield entry["parts"]
        text = json.dumps(report, indent=1)
        file.truncate(0)
        print(text, file=file)


def parse(words):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    known = [*GROUPS["all"], *GROUPS]
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(known)} (default)")
    default = Path("gpu-check.json")
    parser.add_argument("--report", type=Path, default=default, help=f"default: {default}")
    cut = words.index("--") if "--" in words else len(words)
    args = parser.parse_args(words[:cut])
    if unknown := [part for part in args.parts if part not in known]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from {', '.join(known)}")
    parts = (part for name in args.parts or ["all"] for part in GROUPS.get(name, [name]))
    args.parts, args.arguments = [*dict.fromkeys(parts)], words[cut + 1 :]
    if args.arguments and {*args.parts} & {*TESTS} and {*args.parts} & {*BENCHMARKS}:
        parser.error("what follows `--` is for the tests or for the benchmark. Choose one kind")
    return args


def main(words):
    args = parse(words)
    needed = TEST_PACKAGES if {*args.parts} & {*TESTS} else ["psutil"]
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        sys.exit(f"this check needs more packages: pip install {' '.join(missing)}")
    setup, outcomes = describe_setup(find_gpu()), []
    try:
        with editing(args.report, setup):  # Before any time is spent.
            pass
    except OSError as error:
        sys.exit(f"cannot write {args.report}: {error.strerror}. Pass another --report")
    for part in args.parts:
        print(f"== {part}", flush=True)
        result = run_part(part, args.arguments)
        outcomes.append(result["outcome"])
        with editing(args.report, setup) as results:
            results[part] = result
    print(f"== {args.report}")
    for part in GROUPS["all"]:
        result = results.get(part, {"outcome": "not run"})
        seconds = f"{result['seconds']:4} s" if "seconds" in result else ""
        print(f"{part:14} {result['outcome']:10} {seconds}  {result.get('reason', '')}".rstrip())
    return int(not {*outcomes} <= {"passed", "skipped"} or "passed" not in outcomes)


if __name__ == "__main__":
    sys.path.insert(1, str(ROOT))
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Ends the ranks too.
    sys.exit(main(sys.argv[1:]))

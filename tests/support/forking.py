"""Ranks that are forked from a process which has done their slow imports.

Numba costs a fresh rank a second, and torch with transformers seven. So the launcher starts this
file in the rank's place. That stand-in hands its descriptors, environment and network namespace
to a server, whose fork takes up the command. Either ends with the other.

hpcshard and MPI are never preloaded, so they start as in any job. Tests of a process's own life
(signals, exits, its place in the tree) need real ones: see `launcher.run`.
"""

import contextlib
import marshal
import os
import socket
import sys
from pathlib import Path

_RANK_VARIABLES = ("RANK", "PMI_RANK", "OMPI_COMM_WORLD_RANK")
_MOST_BYTES = 1 << 18
_PLAIN = """
import cloudpickle, h5py, ml_dtypes, numpy.random, pytest
from numba.core.registry import cpu_target
cpu_target.target_context.refresh()
"""
_TORCH = """
import torch._dynamo, torch.distributed.checkpoint, torch.distributed.fsdp
import importlib.util
if importlib.util.find_spec("transformers"):  # `make test-lowest` has none.
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel
    from transformers import ByT5Tokenizer, LlamaForCausalLM, Trainer
    import peft
"""
_commands = {}


def python(*, torch=False):
    """The words to put in place of `python`, before a script or `-m`. Servers start on demand."""
    import atexit
    import subprocess
    import tempfile

    from support import launcher

    if torch not in _commands:
        folder = tempfile.TemporaryDirectory(prefix="forks-")
        atexit.register(folder.cleanup)
        # Two, so that neighbouring ranks differ in their hashes and addresses, as real ones do.
        for parity in (0, 1):
            with _socket() as door:
                door.bind(f"{folder.name}/{parity}")
                door.listen()
                fd, imports = door.fileno(), _PLAIN + _TORCH * torch
                command = [sys.executable, __file__, "--serve", str(fd), imports]
                options = {"env": launcher.environment(), "stdin": subprocess.PIPE}
                server = subprocess.Popen(command, pass_fds=[fd], **options)
            atexit.register(server.communicate)
        _commands[torch] = (sys.executable, "-I", "-S", __file__, folder.name)
    return _commands[torch]


def _socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _stand_in(folder, *arguments):
    """Returns the rank's status."""
    rank = next((int(os.environ[name]) for name in _RANK_VARIABLES if name in os.environ), 0)
    fds = [0, 1, 2, *([int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else [])]
    request = marshal.dumps((arguments, dict(os.environ), str(Path.cwd()), fds))
    with _socket() as link:
        link.connect(f"{folder}/{rank % 2}")
        socket.send_fds(link, [request], [os.open("/proc/self/ns/net", os.O_RDONLY), *fds])
        return int(link.recv(16) or 1)


def _serve(door):
    """Until its input closes. Returns only in a fork, with what its stand-in sent."""
    from multiprocessing.connection import wait

    pids = {}
    while sys.stdin not in (ready := wait([sys.stdin, door, *pids], 0.1 if pids else None)):
        for link, pid in list(pids.items()):
            if link in ready:  # The stand-in is gone.
                os.kill(pid, 9)
            ended, status = os.waitpid(pid, 0 if link in ready else os.WNOHANG)
            if ended:
                del pids[link]
                with link, contextlib.suppress(OSError):
                    link.send(b"%d" % (os.waitstatus_to_exitcode(status) % 256))
        if door in ready:
            link = door.accept()[0]
            request, fds, *_ = socket.recv_fds(link, _MOST_BYTES, 8)
            if not (pid := os.fork()):
                for other in (door, link, *pids):
                    other.close()
                return fds, *marshal.loads(request)
            pids[link] = pid
            for fd in fds:
                os.close(fd)
    for pid in pids.values():
        os.kill(pid, 9)
    os._exit(0)


def _become(fds, arguments, environment, folder, places):
    import ctypes
    import fcntl
    import runpy

    import numpy as np

    # Out of the way first, since one may have arrived in another's place.
    network, *moved = [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, max(places) + 1) for fd in fds]
    for fd in fds:
        os.close(fd)
    if not os.path.samestat(os.fstat(network), Path("/proc/self/ns/net").stat()):
        assert ctypes.CDLL(None).setns(network, 0) == 0
    for fd, place in zip(moved, places, strict=True):
        os.dup2(fd, place)
        os.close(fd)
    os.close(network)
    # The server's remembers whether its own file could seek.
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    np.random.seed()  # Unseeded ranks must not agree by descent.
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    is_module = arguments[0] == "-m"
    sys.argv = list(arguments[is_module:])
    sys.path.insert(0, folder if is_module else str(Path(sys.argv[0]).parent))
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] != "--serve":
        sys.exit(_stand_in(*sys.argv[1:]))
    import gc

    del sys.path[0]  # This folder's modules would hide others.
    gc.disable()
    exec(sys.argv[3], {})
    gc.freeze()  # Spares every fork's collections, and its exit, the walk through all that.
    gc.enable()
    _become(*_serve(socket.socket(fileno=int(sys.argv[2]))))

"""Long-lived MPI jobs that run the functions which tests send them.

Starting ranks costs seconds and most tests milliseconds, so one job serves many tests.
Between tests its ranks block on a socket and use no processor time.
"""

import faulthandler
import signal
import socket
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import Client, Connection, wait
from pathlib import Path

import cloudpickle

from support import forking, launcher


class RankPool:
    def __init__(self, count, env, device, python):
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        self._log = Path(self._folder.name, "output").open("a+")  # noqa: SIM115
        address = f"{self._folder.name}/socket"
        with socket.create_server(address, family=socket.AF_UNIX) as server:
            server.settimeout(120)
            command = "-m", "support.pool", address, device
            output = {"stdout": self._log, "stderr": self._log}
            self._job = launcher.start(count, *command, env=env, python=python, **output)
            try:
                links = [Connection(server.accept()[0].detach()) for _ in range(count)]
            except BaseException:
                self.close()
                raise
        self._links = sorted(links, key=lambda link: link.recv())

    def call(self, function, arguments, timeout):
        """Each rank's result. Any rank's exception fails the test."""
        printed_from = self._log.seek(0, 2)
        try:
            return self._call(cloudpickle.dumps((function, arguments)), timeout)
        finally:
            self._log.seek(printed_from)
            print(self._log.read(), end="")

    def _call(self, request, timeout):
        for link in self._links:
            link.send_bytes(request)
        deadline = time.monotonic() + timeout
        results = {}
        while len(results) < len(self._links):
            waiting = [link for link in self._links if link not in results]
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            stuck = [self._links.index(link) for link in waiting]
            assert ready, f"ranks {stuck} were still running after {timeout} s"
            for link in ready:
                failure, results[link] = cloudpickle.loads(link.recv_bytes())
                assert not failure, f"rank {self._links.index(link)} failed:\n{failure}"
        return [results[link] for link in self._links]

    def finish(self):
        """Let idle ranks finalize MPI, so that they leave nothing in /dev/shm."""
        for link in self._links:
            link.close()
        try:
            self._job.wait(30)
        finally:
            self.close()

    def close(self):
        if self._job.poll() is None:
            launcher.kill(self._job)
        self._log.close()
        self._folder.cleanup()


class Ranks:
    """`ranks(3, function, *arguments)` runs the function on 3 ranks and returns their results.

    With `torch`, they come with torch and transformers imported.
    """

    def __init__(self, env=None, device="cpu", *, torch=False):
        self._env, self._device, self._torch = env, device, torch
        self._pools = {}

    def __call__(self, count, function, *arguments, timeout=120):
        if count not in self._pools:
            # A fork would come too late for variables that act as Python starts.
            python = (sys.executable,) if self._env else forking.python(torch=self._torch)
            self._pools[count] = RankPool(count, self._env, self._device, python)
        module = sys.modules.get(function.__module__)
        if module and module.__name__.rpartition(".")[2].startswith("test_"):
            cloudpickle.register_pickle_by_value(module)  # Ranks do not import test modules.
        try:
            return self._pools[count].call(function, arguments, timeout)
        except BaseException:
            self._pools.pop(count).close()
            raise

    def finish(self):
        while self._pools:
            self._pools.popitem()[1].finish()


def serve(address, device):
    if device == "cuda":
        import hpcshard as hs

        hs.Mesh(device=device)  # Open MPI needs the GPU's context to exist when it starts.
    from mpi4py import MPI

    faulthandler.enable()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with Client(address) as link:
        link.send(MPI.COMM_WORLD.rank)
        while True:
            try:
                request = link.recv_bytes()
            except EOFError:
                return
            try:
                function, arguments = cloudpickle.loads(request)
                reply = cloudpickle.dumps((None, function(*arguments)))
            except BaseException:
                reply = cloudpickle.dumps((traceback.format_exc(), None))
            sys.stdout.flush()
            link.send_bytes(reply)


if __name__ == "__main__":
    serve(*sys.argv[1:])

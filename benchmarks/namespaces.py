"""Two private network namespaces and a veth pair: two nodes, whose ranks talk through TCP.

The host's own interfaces are left alone. This needs root, iproute2 and util-linux.

example: python benchmarks/namespaces.py --gbit 10 python train.py
"""

import argparse
import contextlib
import os
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from harness import ENVIRONMENT, Unavailable
from jobs import Site, mpiexec_command, wheel

INTERFACE = "wire"
ADDRESSES = ("10.77.0.1/30", "10.77.0.2/30")
OVER_TCP = {
    "GLOO_SOCKET_IFNAME": INTERFACE,
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": INTERFACE,
}
# How MPICH is told which ranks are not on one node, and so share no memory.
EACH_RANK_A_NODE = {"MPIR_CVAR_NOLOCAL": "1"}
EACH_HALF_A_NODE = {"MPIR_CVAR_NUM_CLIQUES": "2", "MPIR_CVAR_CLIQUES_BY_BLOCK": "1"}


@dataclass(frozen=True)
class Link:
    holders: tuple
    """The processes that keep the namespaces alive."""

    def site(self, ranks_a_node=1):
        nodes = EACH_RANK_A_NODE if ranks_a_node == 1 else EACH_HALF_A_NODE
        wrappers = tuple(_inside(pid) for pid in self.holders for _ in range(ranks_a_node))
        return Site(wheel("MPICH") | OVER_TCP | nodes, wrappers)

    def bytes_sent(self):
        """By both ends together, as their interfaces count them."""
        return sum(map(bytes_sent_in, self.holders))

    def limit(self, gbit):
        """From now on each direction carries at most so many gigabits a second, if any given."""
        for pid in self.holders if gbit else ():
            bucket = f"tbf rate {gbit}gbit burst 1mb latency 20ms"
            _run(pid, f"tc qdisc replace dev {INTERFACE} root {bucket}")


def bytes_sent_in(pid):
    """By the end of the link that is in this process's namespace."""
    lines = Path(f"/proc/{pid}/net/dev").read_text().splitlines()
    rows = (line.replace(":", " ").split() for line in lines)
    return next(int(row[9]) for row in rows if row[0] == INTERFACE)


@contextlib.contextmanager
def linked_namespaces(gbit=None):
    with contextlib.ExitStack() as stack:
        first, second = holders = tuple(stack.enter_context(_namespace()) for _ in ADDRESSES)
        _run(first, f"ip link add {INTERFACE} type veth peer name {INTERFACE} netns {second}")
        for pid, address in zip(holders, ADDRESSES, strict=True):
            _run(pid, "ip link set lo up")
            _run(pid, f"ip link set {INTERFACE} addrgenmode none")
            _run(pid, f"ip address add {address} dev {INTERFACE}")
            _run(pid, f"ip link set {INTERFACE} up")
        for pid in holders:
            _await_carrier(pid)
        link = Link(holders)
        link.limit(gbit)
        yield link


@contextlib.contextmanager
def _namespace():
    """It ends when its holder's input closes, so also if this process is killed."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["sh", "-c", "exec unshare --net sh -c 'echo; exec cat'"], **pipes) as sh:
        if not sh.stdout.readline():
            raise Unavailable(f"no network namespace: {sh.stderr.read().decode().strip()}")
        yield sh.pid


def _await_carrier(pid):
    """The kernel can take a second to report it, and until then libfabric sees no interface."""
    give_up = time.monotonic() + 10
    while "state UP" not in _run(pid, f"ip link show {INTERFACE}"):
        if time.monotonic() > give_up:
            raise Unavailable("the veth pair did not come up")
        time.sleep(0.05)


def _inside(pid):
    return "nsenter", f"--net=/proc/{pid}/ns/net"


def _run(pid, command):
    done = subprocess.run([*_inside(pid), *command.split()], capture_output=True, text=True)
    if done.returncode:
        raise Unavailable(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gbit", type=float, help="limit the link to this rate")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what both MPICH ranks run")
    args = parser.parse_args()
    try:
        with linked_namespaces(args.gbit) as link:
            site = link.site()
            command = mpiexec_command(site.wrappers, args.command)
            status = subprocess.call(command, env=ENVIRONMENT | os.environ | site.env)
            print(f"{link.bytes_sent():,} bytes crossed the link")
            return status
    except Unavailable as error:
        return str(error)


if __name__ == "__main__":
    raise SystemExit(main())

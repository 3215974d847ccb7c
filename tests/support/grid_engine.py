"""A real Grid Engine on this machine, whose daemons see no network but their own.

Debian's packages are unpacked, not installed: installing them would start daemons and a mailer.
The hosts g1 and g2 have two slots each. `python -m support.grid_engine` fetches the packages.
"""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from support import launcher
from support.slurm import CONTAINED, SYSTEM_PATH
from support.waiting import wait_for

PACKAGES = [f"gridengine-{part}" for part in ("master", "exec", "client", "common")]
PACKAGES += ["libjemalloc2", "libdb5.3", "libtirpc3", "libhwloc15", "libmunge2"]
UNPACKED = Path(os.environ.get("GRID_ENGINE_FILES") or Path(sys.prefix, "grid-engine"))

PARALLEL_ENVIRONMENT = """\
pe_name mpi
slots 4
user_lists NONE
xuser_lists NONE
start_proc_args NONE
stop_proc_args NONE
allocation_rule $fill_up
control_slaves TRUE
job_is_first_task TRUE
urgency_slots min
accounting_summary FALSE
qsort_args NONE
"""

# The shell stays as the namespace's first process, which must reap the others.
CELL = r"""
ip link set lo up
hostname g1
mount --bind hosts /etc/hosts
mount -t overlay overlay -o "ro,lowerdir=$1/usr:/usr" /usr
touch g2.net
unshare --net=g2.net true
ip link add eth0 type veth peer name eth0 netns "$PWD/g2.net"
ip address add 10.0.0.1/24 dev eth0
ip link set eth0 up
share=/usr/share/gridengine tools=/usr/lib/gridengine
mkdir -p default/common spooldb qmaster execd
cp -a "$1"/var/lib/gridengine/* .
echo g1 > default/common/act_qmaster
here="s#/var/spool/gridengine#$PWD#"
sed "$here; s/sgeadmin/root/" $share/default-bootstrap > default/common/bootstrap
sed -E "$here; s/^(min_.id).*/\1 0/; s/^(mailer).*/\1 \/bin\/true/; s/00:00:40/00:00:01/" \
    $share/default-configuration > configuration
$tools/spoolinit berkeleydb libspoolb "$PWD/spooldb" init
$tools/spooldefaults configuration configuration
$tools/spooldefaults complexes $share/util/resources/centry
$tools/spooldefaults usersets $share/util/resources/usersets
$tools/spooldefaults managers root
$tools/sge_qmaster
until qconf -sh; do sleep 0.2; done
qconf -as g1,g2
qconf -ah g2
qconf -ssconf | sed -E 's/^(schedule_interval).*/\1 0:0:1/' > scheduler
qconf -Msconf scheduler
qconf -Ap parallel
qconf -sq | sed -E 's/^(qname).*/\1 all.q/; s/^(hostlist).*/\1 g1 g2/; s/^(pe_list).*/\1 mpi/
    s/^(slots).*/\1 2/; s/^(load_thresholds).*/\1 NONE/' > queue
qconf -Aq queue
$tools/sge_execd
nsenter --net=g2.net unshare --uts --mount sh -ec "
    hostname g2
    mount -t tmpfs none /dev/shm
    ip link set lo up
    ip address add 10.0.0.2/24 dev eth0
    ip link set eth0 up
    $tools/sge_execd"
until [ "$(qselect -qs u 2>/dev/null | wc -l)" = 0 ]; do sleep 0.2; done
touch ready
while :; do sleep 600 & wait; done
"""


def fetch():
    """Needs apt's package lists, and a mirror."""
    UNPACKED.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=UNPACKED.parent) as folder:
        subprocess.run(["apt-get", "-qq", "download", *PACKAGES], cwd=folder, check=True)
        for package in Path(folder).glob("*.deb"):
            subprocess.run(["dpkg-deb", "--extract", package, "files"], cwd=folder, check=True)
        Path(folder, "files").rename(UNPACKED)


@functools.cache
def obstacle():
    """Why no cell can start here, or None."""
    if not UNPACKED.is_dir():
        return f"{UNPACKED} is missing (`make schedulers` fetches it)"
    if missing := [it for it in ("nsenter", "ip") if not shutil.which(it, path=SYSTEM_PATH)]:
        return f"{', '.join(missing)} not installed"
    trial = subprocess.run([*CONTAINED, "--net", "--uts", "true"], capture_output=True, text=True)
    return f"namespaces are refused: {trial.stderr.strip()}" if trial.returncode else None


class Cell:
    def __init__(self):
        self.root = Path(tempfile.mkdtemp(prefix="grid-engine-"))
        ports = {"SGE_QMASTER_PORT": "6444", "SGE_EXECD_PORT": "6445"}
        cell = {"SGE_ROOT": str(self.root), "SGE_CELL": "default"}
        # The hosts share no memory, so both MPIs must use TCP between them.
        tcp = {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "OMPI_MCA_btl": "self,tcp"}
        self._env = launcher.environment(PATH=SYSTEM_PATH, **ports, **cell, **tcp)
        (self.root / "hosts").write_text("127.0.0.1 localhost\n10.0.0.1 g1\n10.0.0.2 g2\n")
        (self.root / "parallel").write_text(PARALLEL_ENVIRONMENT)
        with (self.root / "log").open("w") as log:
            self._process = subprocess.Popen(
                [*CONTAINED, "--net", "--uts", "sh", "-ec", CELL, "sh", UNPACKED],
                cwd=self.root,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def wait_until_ready(self):
        is_ready = (self.root / "ready").exists
        wait_for(lambda: is_ready() or self._process.poll() is not None, explain=self.logs)
        assert is_ready(), self.logs()

    def run(self, *command, cwd="/"):
        """What a command prints inside the cell."""
        (first,) = psutil.Process(self._process.pid).children()
        enter = ("nsenter", f"--target={first.pid}", "--net", "--uts", "--mount", "--pid")
        done = subprocess.run(
            [*enter, "env", f"--chdir={cwd}", *map(str, command)],
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        assert not done.returncode, done.stdout + self.logs()
        return done.stdout

    def logs(self):
        logs = [self.root / "log", *self.root.glob("**/messages")]
        return "".join(f"\n{log}:\n{log.read_text()[-3000:]}" for log in logs)

    def stop(self):
        if self._process.poll() is None:
            # The end of a namespace's first process is the end of all the others.
            for first in psutil.Process(self._process.pid).children() or [self._process]:
                first.kill()
        self._process.wait()
        shutil.rmtree(self.root)


if __name__ == "__main__":
    fetch()

"""A real Slurm cluster on this machine, whose daemons see no network but their own loopback.

Each node has its own host name and process namespace. Killing a node therefore takes its slurmd,
its steps and its ranks at once, as a power cut would.
"""

import functools
import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil

from support import jobs, launcher
from support.waiting import wait_for

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "mungekey", "unshare", "nsenter", "ip")
SYSTEM_PATH = os.pathsep.join([launcher.environment()["PATH"], "/usr/sbin", "/sbin"])
CONTAINED = ("unshare", "--pid", "--kill-child", "--mount-proc")

SETTINGS = """\
ClusterName=hpcshard
SlurmctldHost={controller}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=5
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={root}/state
SlurmctldPidFile={root}/controller.pid
SlurmdPidFile={root}/%n.pid
SlurmdSpoolDir={root}/spool-%n
TmpFS={root}/tmp-%n
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
GresTypes=gpu
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
SlurmdTimeout=15
KillWait=15
{nodes}
PartitionName=main Nodes=n[1-4] Default=YES PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=n[1-4] PriorityTier=2 PreemptMode=OFF
PartitionName=side Nodes=n[5-8] PreemptMode=OFF
"""
NODES = [f"n{number}" for number in range(1, 9)]
PRETEND_GPUS = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random")
OVERLAY = 'mount -t overlay overlay -o "ro,lowerdir=$0/usr:/usr" /usr; exec "$@"'

# The shell stays as the namespace's first process, which must reap the others.
CONTROLLER = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # getaddrinfo wants an address besides 127.0.0.1.
mount --bind hosts /etc/hosts
mungekey --create --keyfile "$PWD/munge.key"
munged --force --socket "$PWD/munge.socket" --key-file "$PWD/munge.key" \
    --pid-file "$PWD/munge.pid" --log-file "$PWD/munge.log" --seed-file "$PWD/munge.seed"
slurmctld -D -c -i &
touch ready
wait
"""
NODE = """
echo "$1" > /proc/sys/kernel/hostname
mount --bind hosts /etc/hosts
mount -t tmpfs none /dev/shm
slurmd -D -N "$1" &
wait
"""


@functools.cache
def obstacle():
    """Why no cluster can start here, or None."""
    missing = [name for name in PROGRAMS if not shutil.which(name, path=SYSTEM_PATH)]
    if missing:
        return f"{', '.join(missing)} not installed (.ci/run lists the Debian packages)"
    if os.geteuid() != 0:
        return "starting Slurm in its own namespaces needs root"
    trial = subprocess.run([*CONTAINED, "--net", "--uts", "true"], capture_output=True, text=True)
    return f"namespaces are refused: {trial.stderr.strip()}" if trial.returncode else None


class Cluster:
    """n1 to n4 make up the partitions `main` and `urgent`, and n5 to n8 `side`.

    Each has four CPUs, and two pretend GPUs unless `gpus` gives it another number. With `release`,
    a folder of unpacked Debian packages, their Slurm runs in place of the installed one.
    """

    def __init__(self, release=None, gpus=None):
        self._overlay = ("unshare", "--mount", "sh", "-ec", OVERLAY, release) if release else ()
        self._gpus = dict.fromkeys(NODES, 2) | (gpus or {})
        self.root = Path(tempfile.mkdtemp(prefix="slurm-"))  # Short, since it holds sockets.
        self._daemons = {}
        outside = launcher.environment(PATH=SYSTEM_PATH)
        self._env = {k: v for k, v in outside.items() if not k.startswith(("SLURM", "SBATCH"))} | {
            "SLURM_CONF": str(self.root / "slurm.conf"),
            # Nodes share no memory, so both MPIs must use TCP between them.
            "MPIR_CVAR_CH4_NETMOD": "ofi",
            "FI_PROVIDER": "tcp",
            "OMPI_MCA_btl": "self,tcp",
            "OMPI_MCA_btl_tcp_if_include": "lo",
        }

    def start(self):
        controller = socket.gethostname().partition(".")[0]
        nodes = "\n".join(
            f"NodeName={name} NodeAddr=127.0.0.1 Port={7000 + index} CPUs=4 Gres=gpu:a100:{gpus}"
            for index, (name, gpus) in enumerate(self._gpus.items())
        )
        settings = SETTINGS.format(root=self.root, controller=controller, nodes=nodes)
        cards = (
            f"NodeName={name} Name=gpu Type=a100 File={file}\n"
            for name, gpus in self._gpus.items()
            for file in PRETEND_GPUS[:gpus]
        )
        (self.root / "slurm.conf").write_text(settings)
        (self.root / "gres.conf").write_text("".join(cards))
        (self.root / "hosts").write_text(f"127.0.0.1 localhost {controller} {' '.join(NODES)}\n")
        (self.root / "state").mkdir()
        self._spawn("controller", *self._overlay, *CONTAINED, "--net", "sh", "-ec", CONTROLLER)
        wait_for((self.root / "ready").exists, explain=self.logs)
        for name in NODES:
            self.boot(name)
        idle = ("sinfo", "--noheader", "--states=idle", "--responding", "--Node", "--format=%N")
        wait_for(lambda: {*self.run(*idle, check=False).split()} == {*NODES}, explain=self.logs)

    def boot(self, node):
        (self.root / f"{node}.pid").unlink(missing_ok=True)
        for folder in ("spool", "tmp"):
            (self.root / f"{folder}-{node}").mkdir(exist_ok=True)
        self._spawn(node, *self._entry(), *CONTAINED, "--uts", "sh", "-ec", NODE, "sh", node)

    def kill(self, name):
        daemon = self._daemons.pop(name)
        # The end of a namespace's first process is the end of all the others.
        for first in psutil.Process(daemon.pid).children() or [daemon]:
            first.kill()
        daemon.wait()

    def run(self, *command, check=True, cwd=None, env=None):
        """What a command prints on the cluster's login node."""
        done = subprocess.run(
            [*self._entry(), *map(str, command)],
            env=self._env | (env or {}),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=120,
        )
        assert not (check and done.returncode), done.stdout
        return done.stdout

    def logs(self):
        return "".join(
            f"\n{log.name}:\n{log.read_text()[-3000:]}" for log in self.root.glob("*.log")
        )

    def stop(self):
        for name in reversed(list(self._daemons)):
            self.kill(name)
        shutil.rmtree(self.root)

    def _entry(self):
        return "nsenter", f"--net=/proc/{self._daemons['controller'].pid}/ns/net", *self._overlay

    def _spawn(self, name, *command):
        with (self.root / f"{name}.log").open("a") as log:
            self._daemons[name] = subprocess.Popen(
                command,
                cwd=self.root,
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )


class BatchJob(jobs.RunWatcher):
    def __init__(self, cluster, folder, options, template, *arguments, env=None):
        super().__init__(folder, folder / "log")
        self._cluster = cluster
        script = launcher.ROOT / "slurm" / f"{template}.sbatch"
        words = ("sbatch", "--parsable", "--output=log", *options.split(), script, *arguments)
        self.id = cluster.run(*words, cwd=folder, env=env).split()[-1]

    def facts(self):
        listing = self._cluster.run("scontrol", "show", "job", self.id)
        return dict(re.findall(r"(\w+)=(\S*)", listing))

    def ends_as(self, state, *, requeues, status=None):
        active = ("PENDING", "RUNNING", "COMPLETING", "CONFIGURING")
        jobs.wait_for(
            lambda: self.facts()["JobState"] not in active,
            timeout=400,
            pause=0.3,
            explain=self.output,
        )
        facts = self.facts()
        assert facts["JobState"] == state, self.output()
        assert requeues is None or int(facts["Restarts"]) == requeues, self.output()
        assert status is None or facts["ExitCode"] == f"{status}:0", self.output()
        assert not list(self.folder.glob(".hpcshard-launch-*"))
        return self.output()

"""A real Slurm of three nodes, on loopback, with keys, ports and folders of its own."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.launch import environment

PACKAGES = "slurmctld slurmd slurm-client munge"
NODES = ("n1", "n2", "n3")

CONFIGURATION = """
ClusterName=test
FirstJobId={first_job}
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
PlugStackConfig={folder}/plugstack.conf
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MailProg=/bin/true
ReturnToService=1
KillWait=5
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=DEFAULT CPUs=8 RealMemory=16000
{nodes}
PartitionName=main Nodes=ALL Default=YES MaxTime=60
PartitionName=urgent Nodes=ALL PriorityTier=2 MaxTime=60
"""


def wait_for(condition, what, seconds=240):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, f"waited in vain for {what}"
        time.sleep(0.1)
    return result


def free_ports(count):
    with ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


class Slurm:
    wait_for = staticmethod(wait_for)

    def __init__(self, folder):
        self.folder, self.daemons = folder, {}
        self.env = {k: v for k, v in environment().items() if not k.startswith(("SLURM", "SBATCH", "SQUEUE"))}
        self.env |= {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": self.env["PATH"] + ":/usr/sbin"}
        self.env |= {"MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}

    def __call__(self, *words, cwd=None):
        done = subprocess.run(words, env=self.env, cwd=cwd, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def field(self, job, name):
        return self("squeue", "--noheader", "--states=all", f"--jobs={job}", f"--Format={name}:200")

    def start_daemon(self, name, *words):
        with (self.folder / f"{name}.log").open("a") as log:
            process = subprocess.Popen(words, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self.daemons[name] = process

    def stop_daemons(self):
        for process in reversed(self.daemons.values()):
            process.terminate()
            process.wait(30)

    def start_nodes(self):
        """Also those that a test has killed or set down."""
        for node in NODES:
            if node not in self.daemons or self.daemons[node].poll() is not None:
                (self.folder / f"spool-{node}").mkdir(exist_ok=True)
                self.start_daemon(node, "slurmd", "-D", "-c", "-N", node)
        if down := self("sinfo", "--noheader", "--states=down", "--format=%N"):
            self("scontrol", "update", f"NodeName={down}", "State=RESUME")

    def wait_until_idle(self):
        wait_for(lambda: self("sinfo", "--noheader", "--format=%T") == "idle", "the nodes", 60)

    def start(self, stack):
        folder, host = self.folder, socket.gethostname().split(".")[0]
        port, *ports = free_ports(1 + len(NODES))
        nodes = "\n".join(
            f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={own}"
            for node, own in zip(NODES, ports, strict=True)
        )
        values = {"host": host, "user": getpass.getuser(), "port": port, "nodes": nodes}
        # MPICH names its shared memory after the job, so an id that an earlier test run had is not safe.
        values["first_job"] = 1 + int(time.time()) % 1_000_000 * 30
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, **values))
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
        stack.callback(self.stop_daemons)
        self.start_daemon(
            "munged", "munged", "--foreground", *(f"--{o}={folder}/munge.{f}" for o, f in files.items())
        )
        wait_for((folder / "munge.socket").exists, "munged", 20)
        (folder / "state").mkdir()
        self.start_daemon("slurmctld", "slurmctld", "-D", "-c")
        self.start_nodes()
        self.wait_until_idle()
        stack.callback(self.cancel_jobs)

    def logs(self):
        return "\n".join(log.read_text() for log in self.folder.glob("*.log"))

    def cancel_jobs(self):
        self("scancel", f"--user={getpass.getuser()}")
        wait_for(lambda: not self("squeue", "--noheader"), "the jobs to end")


@pytest.fixture(scope="session")
def slurm():
    with ExitStack() as stack:
        # A short path, for the sockets; munged wants everybody to be able to enter it.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o711)
        instance = Slurm(folder)
        if not all(
            shutil.which(name, path=instance.env["PATH"])
            for name in ("munged", "slurmctld", "slurmd", "sbatch")
        ):
            pytest.exit(
                f"Slurm is not installed. On Debian: apt-get install --no-install-recommends {PACKAGES}", 2
            )
        try:
            instance.start(stack)
        except AssertionError as error:
            pytest.fail(f"{error}\n{instance.logs()}")
        yield instance


@pytest.fixture(autouse=True)
def empty_queue(slurm):
    slurm.start_nodes()
    slurm.wait_until_idle()
    yield
    slurm.cancel_jobs()
    print(slurm.logs())  # Shown if the test has failed.

"""A real one-node SLURM on loopback, with a key, sockets, ports and folders of its own."""

import contextlib
import getpass
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
from helpers import require_program, until

CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={home}/munge.socket
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
JobAcctGatherType=jobacct_gather/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
ReturnToService=2
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=4000
PartitionName=low Nodes=n1 Default=YES PriorityTier=1
PartitionName=grace Nodes=n1 PriorityTier=1 PreemptMode=CANCEL GraceTime=100
PartitionName=high Nodes=n1 PriorityTier=2
"""


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def ask(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@contextlib.contextmanager
def running_slurm():
    path = f"{os.environ['PATH']}:/usr/sbin"
    require_program("sbatch")
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:
        home, daemons = Path(folder), []
        (home / "state").mkdir(), (home / "spool").mkdir()
        (home / "key").write_bytes(os.urandom(128))
        (home / "key").chmod(0o600)
        host = socket.gethostname().split(".")[0]
        (home / "slurm.conf").write_text(CONF.format(host=host, home=home, user=getpass.getuser(), ports=free_ports(2)))
        os.environ["SLURM_CONF"] = str(home / "slurm.conf")

        def start(*command):
            with (home / f"{command[0]}.log").open("w") as log:
                daemons.append(subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, "PATH": path}))

        def ready(condition):
            for daemon in daemons:
                assert daemon.poll() is None, (home / f"{daemon.args[0]}.log").read_text()
            return condition

        files = {"socket": "munge.socket", "key-file": "key", "pid-file": "munged.pid", "seed-file": "seed"}
        try:
            start("munged", "-F", "-f", *(f"--{flag}={home / name}" for flag, name in files.items()))
            until(lambda: ready((home / "munge.socket").exists()))
            start("slurmctld", "-D")
            start("slurmd", "-D", "-N", "n1")
            until(lambda: ready(ask("sinfo", "-h", "-p", "low", "-o", "%T") == "idle"))
            yield
        finally:
            if len(daemons) == 3 and all(daemon.poll() is None for daemon in daemons):
                clear()
            for daemon in reversed(daemons):
                with contextlib.suppress(psutil.NoSuchProcess):
                    for process in [*psutil.Process(daemon.pid).children(recursive=True), daemon]:
                        process.kill()
                daemon.wait()
            del os.environ["SLURM_CONF"]


def clear():
    ask("scancel", "--user", getpass.getuser())
    until(lambda: not ask("squeue", "-h"))
